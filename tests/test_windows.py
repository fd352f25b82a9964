"""Windows' rules for files, drives and pipes, simulated on any system."""

import ntpath
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import eyolox
from eyolox import filesystem
from eyolox.checkpoints.checkpoint import make_checkpoint_metadata
from eyolox.cli.main import main
from eyolox.upstream.checkpoints import write_checkpoint
from tests.data.samples import YOLO_CAT, write_file, write_noise_image
from tests.exporters import sensitive_model
from tests.exporters.test_int8 import write_cells
from tests.training.support import read_result_rows, train_small_model

EYOLOX_COMMAND = [sys.executable, "-m", "eyolox"]


@pytest.fixture
def lock_open_files(monkeypatch):
    """No file that is open or mapped may be renamed or replaced. Returns the renamed names."""
    original_replace, renamed_paths, process = os.replace, [], psutil.Process()

    def replace(source, target):
        open_files = [*process.open_files(), *getattr(process, "memory_maps", list)()]
        if {os.path.realpath(source), os.path.realpath(target)} & {
            file.path for file in open_files
        }:
            raise PermissionError(13, "The file is being used by another process")
        original_replace(source, target)
        renamed_paths.append(Path(target).name)

    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(filesystem, "time", SimpleNamespace(sleep=lambda _: None))
    return renamed_paths


@pytest.mark.parametrize("name", ["model.xml", "model.onnx"])
def test_export_replaces_a_loaded_export(lock_open_files, random_checkpoint, tmp_path, name):
    detector = eyolox.Detector(eyolox.export(random_checkpoint, tmp_path / name))
    eyolox.export(random_checkpoint, tmp_path / name, size=64)
    assert lock_open_files.count(name) == 2
    assert eyolox.Detector(tmp_path / name).input_size == (64, 64) != detector.input_size


def test_int8_export_renames_no_mapped_file(lock_open_files, tmp_path):
    write_checkpoint(
        {
            "model": sensitive_model.QuantizationSensitiveModel().state_dict(),
            "eyolox": make_checkpoint_metadata(None, ["red"], sensitive_model.Exp.test_size),
        },
        [checkpoint := tmp_path / "fragile.pth"],
    )
    options = {"data": write_cells(tmp_path / "data", train=3, val=3), "max_drop": 1}
    eyolox.export(checkpoint, tmp_path / "a.xml", model=sensitive_model.Exp(), int8=True, **options)
    assert {"float.bin", "0.bin", "a.bin"} <= set(lock_open_files)


def test_locked_results_file_does_not_stop_training(
    lock_open_files, shapes, tmp_path, monkeypatch, log
):
    # In the shared cache, another worker could evict a mapped file, which Windows would prevent.
    monkeypatch.setenv("EYOLOX_CACHE", str(tmp_path / "cache"))
    open_files = []

    def open_results(epoch):
        if epoch.number == 2:
            open_files.append((epoch.folder / "results.csv").open())

    run = train_small_model(shapes, tmp_path, epochs=3, callbacks=[open_results])
    open_files[0].close()
    assert len(read_result_rows(run.folder)) == 1 and "results_2.csv" in "".join(log)
    assert len((run.folder / "results_2.csv").read_text().splitlines()) == 1 + 3


def test_paths_on_two_drives(monkeypatch):
    monkeypatch.setattr(filesystem, "os", SimpleNamespace(path=ntpath))
    assert filesystem.find_common_directory([r"C:\a\b\1.jpg", r"C:\a\c\1.jpg"]) == r"C:\a"
    assert filesystem.find_common_directory([r"C:\a\1.jpg", r"D:\a\1.jpg"]) == ""
    assert filesystem.get_relative_path(r"C:\a\1.jpg", r"C:\b") == r"..\a\1.jpg"
    assert filesystem.get_relative_path(r"D:\a\1.jpg", r"C:\a") == r"D\a\1.jpg"
    assert filesystem.get_relative_path(r"\\nas\share\1.jpg", "") == r"nas\share\1.jpg"


def test_training_and_prediction_accept_images_on_two_drives(
    random_checkpoint, tmp_path, monkeypatch
):
    def require_one_drive(paths):
        drives = [{"drive_c", "drive_d"} & set(Path(path).parts) for path in paths]
        if len(set().union(*drives)) > 1:
            raise ValueError("Paths don't have the same drive")
        return paths

    commonpath, relpath = os.path.commonpath, os.path.relpath
    monkeypatch.setattr(os.path, "commonpath", lambda paths: commonpath(require_one_drive(paths)))
    monkeypatch.setattr(os.path, "relpath", lambda *paths: relpath(*require_one_drive(paths)))
    directories = [tmp_path / "drive_c/set/images", tmp_path / "drive_d/more/images"]
    for index in range(8):
        directory = directories[index % 2]
        write_noise_image(directory / f"cat{'abcd'[index // 2]}.jpg")
        write_file(directory.parent / f"labels/cat{'abcd'[index // 2]}.txt", YOLO_CAT)
    data = directories[0].parent
    write_file(
        data / "data.yaml", f"names: [cat]\ntrain:\n- {directories[0]}\n- {directories[1]}\n"
    )

    assert main(["check", str(data), "--out", str(tmp_path / "checked")]) == 0
    run = train_small_model(data, tmp_path / "run", epochs=1)
    held_out = (run.folder / "validation_images.txt").read_text().splitlines()
    assert eyolox.evaluate(run.best, data)["images"] == len(held_out) > 0
    eyolox.predict(directories, random_checkpoint, out=tmp_path / "out")
    assert len(list((tmp_path / "out").rglob("cat?.jpg"))) == 8


def test_names_outside_the_code_page_are_escaped_in_a_pipe(color_export):
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    stdout = subprocess.check_output([*EYOLOX_COMMAND, "info", "-c", color_export], env=env)
    assert 'grün <"&> \\u7dd1'.encode("cp1252") in stdout


@pytest.mark.parametrize("is_unbuffered", ["", "1"])
def test_closed_stdout_pipe_exits_silently(color_export, is_unbuffered):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    env = os.environ | {"PYTHONUNBUFFERED": is_unbuffered}
    with subprocess.Popen(
        [*EYOLOX_COMMAND, "info", "-c", color_export], env=env, **pipes
    ) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
