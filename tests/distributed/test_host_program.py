"""The library inside a user's program."""

import multiprocessing
import os
import pickle
import random
import shutil
import subprocess
import sys
import sysconfig
from functools import partial
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from loguru import logger

import eyolox
from eyolox import Detector, EyoloxError, upstream
from tests.distributed.support import run_in_subprocess
from tests.inference.support import make_scene
from tests.training.support import YOLOX_BASE, train_small_model, write_exp


def get_global_state():
    cudnn = torch.backends.cudnn
    generators = random.getstate(), torch.get_rng_state().tolist()
    return cudnn.benchmark, cudnn.deterministic, cv2.getNumThreads(), generators


def get_detection_error(detector):
    with pytest.raises(EyoloxError) as error_info:
        detector(np.zeros((9, 9, 3), np.uint8))
    return str(error_info.value)


def run_host_program(exp_file, export_path):
    expected_state = get_global_state()
    eyolox.train(model=exp_file, epochs=1, batch_size=6)
    assert get_global_state() == expected_state
    detector = Detector(export_path)
    detector(np.zeros((9, 9, 3), np.uint8))
    logger.remove(0)  # raises if the host's handler has been removed
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.apply_async(get_detection_error, [detector]).get(60))


@pytest.mark.posix
def test_global_state_is_preserved_and_detection_after_fork_fails(shapes, color_export, tmp_path):
    program = partial(run_host_program, write_exp(tmp_path, shapes), color_export)
    _, stdout, stderr = run_in_subprocess(tmp_path, program)
    assert stdout.startswith("This process was forked"), stderr
    assert "Average Precision" in (tmp_path / "small/train_log.txt").read_text("utf-8")
    assert "Average Precision" not in stderr


def test_thresholds_are_settable_and_preserved_by_pickling(color_export):
    detector = Detector(color_export)
    image = make_scene((128, 128), (5, 5, 40, 40), (60, 60, 99, 99))
    assert len(detector(image)) == 2
    detector.conf = 0.7
    assert (len(detector(image)), len(pickle.loads(pickle.dumps(detector))(image))) == (1, 1)
    with pytest.raises(EyoloxError, match="from 0 to 1"):
        detector.conf = 7
    assert detector.conf == 0.7


def test_exp_file_loads_under_the_users_yolox(random_checkpoint, tmp_path):
    shutil.copytree(upstream.ROOT / "yolox", tmp_path / "yolox")
    code = "import eyolox, sys; eyolox.load_model(*sys.argv[1:]); print(sys.modules['yolox'])"
    command = [sys.executable, "-c", code, random_checkpoint, write_exp(tmp_path, "unused")]
    stdout = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert repr(str(tmp_path / "yolox" / "__init__.py")) in stdout


def test_checkout_without_bundled_yolox_is_rejected(random_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(upstream, "ROOT", tmp_path / "eyolox/_upstream")
    with pytest.raises(EyoloxError, match="Install again"):
        Detector(random_checkpoint, device="cpu")


def test_exp_imports_the_exps_package_of_the_working_directory(tmp_path):
    write_exp(tmp_path / "exps/default", "unused", base_class=YOLOX_BASE, name="yolox_s.py")
    (tmp_path / "exps/default/__init__.py").touch()
    (tmp_path / "exps/child.py").write_text("from exps.default.yolox_s import Exp")
    program = shutil.which("eyolox", path=sysconfig.get_path("scripts"))
    command = [program, "info", "-f", "exps/child.py"]
    assert "Classes     3" in subprocess.check_output(command, cwd=tmp_path, text=True)


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs a directory root can't write")
def test_training_works_with_a_read_only_image_cache(shapes, tmp_path, monkeypatch):
    (tmp_path / "images").symlink_to("/proc")
    monkeypatch.setenv("EYOLOX_CACHE", str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e12))
    assert train_small_model(shapes, tmp_path / "run", epochs=1).latest.is_file()
