"""No command loses a file: beside another process, after a signal, or on a full disk."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import av
import pytest

import eyolox
from eyolox.checkpoints.run_directory import claim_run_directory
from eyolox.cli.main import main
from eyolox.data.load import load_dataset
from eyolox.errors import EyoloxError
from eyolox.filesystem import remove_partial_files, write_atomically
from eyolox.outputs import claim_named_file, claim_new_path
from tests.prediction.test_predict import make_moving_scene, write_photo, write_video

KILLED_WRITER = """
import os, pathlib
from eyolox.filesystem import write_atomically
from eyolox.outputs import claim_new_path
with claim_new_path(pathlib.Path("out")) as out, write_atomically(out / "deep/a.mp4") as path:
    path.write_text("half")
    os._exit(9)
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start_prediction(model, *arguments, **options):
    command = [sys.executable, "-m", "eyolox", "predict", "-c", model, *arguments]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def count_frames(directory):
    """Return the frame count of each kind of output."""
    with av.open(str(directory / "clip.mp4")) as video:
        counts = [sum(1 for _ in video.decode(video=0))]
    counts.append(
        len([*map(json.loads, (directory / "detections.jsonl").read_text().splitlines())])
    )
    return counts + [len(load_dataset(directory / name).split()) for name in ("coco", "yolo")]


def write_numbered_files(directory, text):
    for _ in range(40):
        with claim_new_path(directory / "a.txt") as path, write_atomically(path) as temporary_path:
            temporary_path.write_text(text)
        remove_partial_files(directory)


def test_concurrent_writers_never_share_a_name(tmp_path):
    with ProcessPoolExecutor(3, get_context("spawn")) as pool:
        list(pool.map(write_numbered_files, [tmp_path] * 3, "xyz"))
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == sorted("xyz" * 40)


@pytest.mark.parametrize("flags", [[], ["--out", "out"]])
def test_concurrent_predictions_keep_both_results(color_export, flags):
    for name, count in ("a", 20), ("b", 30):
        Path(name).mkdir()
        write_video(f"{name}/clip.mp4", [*map(make_moving_scene, range(count))])
    arguments = "--save", "pictures,jsonl,coco", *flags
    processes = [start_prediction(color_export, name, *arguments) for name in "ab"]
    assert [process.wait() for process in processes] == [0, 0]
    root = Path("out" if flags else "YOLOX_outputs")
    assert sorted(len(load_dataset(path).split()) for path in root.rglob("coco*")) == [20, 30]
    assert sorted(path.read_text().count("\n") for path in root.rglob("*.jsonl")) == [20, 30]
    assert len([*root.rglob("*.mp4")]) == 2 and not [*root.rglob(".*")]


@pytest.mark.posix
def test_outputs_are_complete_after_sigterm(color_export):
    write_video("clip.mp4", [*map(make_moving_scene, range(2000))])
    arguments = "clip.mp4", "--out", "out", "--save", "pictures,jsonl,coco,yolo"
    process = start_prediction(color_export, *arguments)
    while process.poll() is None and not Path("out/yolo/labels/train/clip_000005.txt").exists():
        time.sleep(0.01)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 130
    (frame_count,) = set(count_frames(Path("out")))
    assert 5 < frame_count < 2000 and not [*Path("out").rglob(".*")]


def test_outputs_are_completed_before_the_disk_is_full(color_export, monkeypatch):
    write_video("clip.mp4", [*map(make_moving_scene, range(30))])
    free_bytes = iter(range(10**7, -(10**7), -(10**6)))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=next(free_bytes)))
    with pytest.raises(EyoloxError, match="nearly full"):
        eyolox.predict("clip.mp4", color_export, out="out", save="pictures,jsonl,coco,yolo")
    assert count_frames(Path("out")) == [11] * 4


@pytest.mark.posix
def test_failed_write_leaves_whole_json_lines(color_export):
    import resource

    write_video("clip.mp4", [*map(make_moving_scene, range(30))])
    process = start_prediction(
        color_export,
        *("clip.mp4", "--out", "out", "--save", "jsonl"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert "Cannot write out/detections.jsonl" in process.communicate()[1]
    lines = Path("out/detections.jsonl").read_text().splitlines()
    assert 0 < len([*map(json.loads, lines)]) < 30 and process.returncode == 1


def test_next_run_removes_only_the_partial_files_of_a_killed_one(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER]).returncode == 9
    assert [*Path("out/deep").glob(".partial-*")]
    Path(".partial-notes.txt").touch()
    with write_atomically(Path("out/living.txt")) as living_path:
        living_path.touch()
        with claim_new_path(tmp_path / "out") as path:
            assert path.name == "out_2" and living_path.exists()
    assert {*filter(Path.is_file, Path().rglob("*"))} == {
        Path(".partial-notes.txt"),
        Path("out/living.txt"),
    }


@pytest.mark.posix
def test_pipe_is_not_replaced():
    os.mkfifo("pipe")
    with pytest.raises(EyoloxError, match="pipe"):
        eyolox.evaluate("a.onnx", "data", save_json="pipe")


def test_named_file_has_one_writer():
    with claim_named_file(Path("m.onnx")), pytest.raises(EyoloxError, match="Another process"):
        eyolox.export("a.pth", "m.onnx")


@pytest.mark.parametrize("name", ["results.csv", "batch.jpg", "teacher/curves.png"])
def test_run_avoids_a_directory_with_one_of_its_file_names(tmp_path, name):
    (tmp_path / "run/teacher").mkdir(parents=True)
    (tmp_path / "run" / name).touch()
    with claim_run_directory(tmp_path / "run") as directory:
        assert directory.name == "run_2"


def test_evaluation_replaces_only_earlier_detections(color_export):
    write_photo("in/a.png")
    eyolox.predict("in", color_export, out="drafts", save="coco")
    labels, user_file = (
        Path("drafts/coco/annotations/instances_train.json"),
        Path("d/thresholds.png"),
    )
    user_file.parent.mkdir()
    user_file.write_text("the user's")
    original_contents = [path.read_bytes() for path in (labels, color_export, user_file)]
    command = ["eval", "-c", str(color_export), "--data", "drafts/coco", "--out", "d"]
    for path, status in (labels, 1), (color_export, 1), ("r.json", 0), ("r.json", 0):
        assert main([*command, "--save-json", str(path)]) == status
    assert [path.read_bytes() for path in (labels, color_export, user_file)] == original_contents
    assert [path.parent.name for path in sorted(Path().glob("*/metrics.json"))] == ["d_2", "d_3"]
    for _ in range(2):
        eyolox.evaluate(color_export, "drafts/coco", out=".")
    assert Path("metrics.json").exists() and Path("eval/metrics.json").exists()


def test_comparison_does_not_replace_a_foreign_file(color_export):
    Path("report.csv").write_text("the user's")
    with pytest.raises(EyoloxError, match=r"report\.csv would be replaced"):
        eyolox.compare([color_export], out=".")


def test_images_in_the_output_directory_are_counted_as_skipped(color_export, log):
    for name in ("day1/a.png", "day2/a.png", "day2/b.png"):
        write_photo(f"photos/{name}")
    assert eyolox.predict("photos", color_export, out="photos/day2").frames == 1
    assert any("Skipped 2 file(s) in photos" in line for line in log)


@pytest.mark.posix
@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_saved_dataset_has_portable_names_and_only_the_selected_classes(color_export, format):
    names = ["a\\ba.png", "a\ba.png", ".hidden.png", " a.png"]
    for name in names:
        write_photo(name, green=(70, 2, 120, 40))
    eyolox.predict(names, color_export, out="out", save=format, classes=[1])
    split = load_dataset(f"out/{format}").split()
    assert len(split.classes) == 1 and split.class_ids.tolist() == [0] * len(names)


@pytest.mark.posix
def test_names_stay_text_on_a_terminal(capsys):
    write_photo("set/\x1b[2J.png")
    Path("set/\x1b[2J.txt").write_text("0 .5 .5 .2 .2\n1 .5 .5 9")
    Path("set/classes.txt").write_text("\x1b]0;title\x07\nother")
    assert main(["check", "set"]) == main(["info", "-c", "\x1b[2J.pth"]) == 1
    output = "".join(capsys.readouterr())
    assert "\x1b" not in output and output.count("\\x1b[2J") >= 2
