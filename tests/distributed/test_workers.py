"""Loader workers, under forkserver as on Linux and under spawn as on Windows and macOS."""

import multiprocessing
import os
import runpy
import shutil
import sys
import time
from functools import partial
from pathlib import Path

import cv2
import psutil
import pytest
from torch.utils.data import DataLoader

from eyolox import EyoloxError, upstream
from eyolox.distributed import workers
from eyolox.distributed.launch import resolve_launch, run_in_processes
from eyolox.distributed.options import LaunchOptions
from eyolox.imaging.images import read_image
from tests.distributed.support import run_in_subprocess
from tests.training.support import (
    YOLOX_BASE,
    assert_same_weights,
    train,
    train_small_model,
    write_exp,
)

UNGUARDED_SCRIPT = """
import eyolox
eyolox.train(model={exp_file!r}, batch_size=6, **{options!r})
"""
SKIP_EVALUATION = """
    def eval(self, *args, **kwargs):
        return 0.0, 0.0, ""
"""
CUSTOM_DATASET = """
    def get_dataset(self, cache=False, cache_type="ram"):
        from yolox.data import TrainTransform
        return Custom(self.data_dir, img_size=self.input_size, preproc=TrainTransform())

from yolox.data import COCODataset
class Custom(COCODataset):
    pass
"""
ONE_WORKER = {"data_num_workers": 1}


@pytest.fixture
def start_method(request):
    if request.param not in multiprocessing.get_all_start_methods():
        pytest.skip(f"This system has no {request.param}.")
    previous_method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(request.param, force=True)
    workers.verify_worker_startup.cache_clear()
    yield
    multiprocessing.set_start_method(previous_method, force=True)


def use_start_method(name):
    return lambda test: pytest.mark.usefixtures("start_method")(
        pytest.mark.parametrize("start_method", [name], indirect=True)(test)
    )


@pytest.mark.parametrize(
    ("start_method", "options"),
    [
        ("spawn", {"overrides": ONE_WORKER}),
        ("forkserver", {"overrides": ONE_WORKER}),
        ("spawn", {"devices": 2, "device": "cpu"}),
    ],
    ids=["spawn", "forkserver", "two devices"],
    indirect=["start_method"],
)
def test_script_without_main_guard_fails_and_starts_no_second_run(
    start_method, options, shapes, tmp_path
):
    script = tmp_path / "job.py"
    exp_file = write_exp(tmp_path, shapes)
    script.write_text(UNGUARDED_SCRIPT.format(exp_file=str(exp_file), options=options))
    with pytest.raises(EyoloxError, match='if __name__ == "__main__":'):
        runpy.run_path(str(script), run_name="__main__")
    assert [directory.name for directory in tmp_path.glob("small*/")] == ["small"]


def check_preloaded_modules():
    shutil.copytree(upstream.ROOT / "yolox", "yolox")
    sys.path.insert(0, os.getcwd())
    workers.verify_worker_startup()  # starts a new server
    code = (
        f"import sys; assert sys.modules.keys() >= {{*{workers._PRELOADED_MODULES}}}\n"
        "print(sys.modules['yolox'].__file__)"
    )
    worker = multiprocessing.Process(target=exec, args=(code, {}))
    worker.start()
    worker.join()
    return worker.exitcode


@use_start_method("forkserver")
def test_forkserver_preloads_the_bundled_yolox(tmp_path):
    status, stdout, stderr = run_in_subprocess(tmp_path, check_preloaded_modules)
    assert status == 0, stderr
    assert Path(stdout.strip()) == upstream.ROOT / "yolox/__init__.py"


def initialize_after_four_threads(initialize, worker_id):
    cv2.setNumThreads(4)
    initialize(worker_id)


def get_opencv_thread_count(_):
    return cv2.getNumThreads()


@pytest.mark.parametrize(
    "initialize", [workers.initialize_loader_worker, workers.defer_stop_signals]
)
def test_loader_worker_uses_one_opencv_thread(initialize):
    workers.configure_forkserver()
    loader = DataLoader(
        [0],
        num_workers=1,
        collate_fn=get_opencv_thread_count,
        worker_init_fn=partial(initialize_after_four_threads, initialize),
    )
    assert list(loader) == [1]


def test_error_in_loader_worker_is_reported_without_its_traceback(tmp_path):
    (path := tmp_path / "broken.jpg").write_bytes(b"not an image")
    with pytest.raises(EyoloxError) as expected:
        read_image(path)
    loader = DataLoader([path], batch_size=None, num_workers=1, collate_fn=read_image)
    with pytest.raises(EyoloxError) as actual:
        run_in_processes(lambda: list(loader), resolve_launch(LaunchOptions(device="cpu")))
    assert str(actual.value) == str(expected.value)


def train_until_killed(exp_file):
    def kill_trainer(_):
        print(*(worker.pid for worker in multiprocessing.active_children()), flush=True)
        psutil.Process().kill()

    train(exp_file, batch_size=6, overrides=ONE_WORKER, callbacks=[kill_trainer])


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@use_start_method("forkserver")
def test_loader_workers_exit_when_the_trainer_is_killed(shapes, tmp_path):
    exp_file = write_exp(tmp_path, shapes, SKIP_EVALUATION)
    result = run_in_subprocess(tmp_path, partial(train_until_killed, exp_file))
    worker_pids = [*map(int, result.stdout.split())]
    assert result.status == -9 and worker_pids, result.stderr
    deadline = time.monotonic() + 20
    while any(map(is_running, worker_pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@use_start_method("spawn")
def test_spawned_worker_imports_a_custom_dataset_and_defers_sigterm(shapes, tmp_path, monkeypatch):
    exit_codes, other_processes = [], set(multiprocessing.active_children())

    def terminate_workers(_):
        for worker in set(multiprocessing.active_children()) - other_processes:
            if os.name == "posix":  # Windows has no SIGTERM to defer
                worker.terminate()
            worker.join(0.5)
            exit_codes.append(worker.exitcode)
        return True

    exp_file = write_exp(
        tmp_path, shapes, SKIP_EVALUATION + CUSTOM_DATASET, YOLOX_BASE, name="my-exp.v2.py"
    )
    expected = train(exp_file, callbacks=[lambda _: True])
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # a library's thread may then receive the signal
    actual = train(exp_file, overrides=ONE_WORKER, callbacks=[terminate_workers])
    assert exit_codes == [None] and other_processes.issuperset(multiprocessing.active_children())
    assert_same_weights(actual.latest, expected.latest)


def test_worker_count_does_not_change_the_batches_of_cached_tiles(shapes, tmp_path):
    expected, actual = (
        train_small_model(
            shapes,
            tmp_path / str(count),
            epochs=1,
            tile=True,
            overrides={"data_num_workers": count},
        )
        for count in (0, 1)
    )
    assert_same_weights(actual.latest, expected.latest)
