import json
import signal
import tempfile
import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pytest
from supervision import Detections

import eyolox
from eyolox.cli.main import main
from eyolox.data.fingerprints import SplitFingerprints
from eyolox.data.load import load_dataset
from eyolox.imaging.images import read_image, write_image
from eyolox.inference.metadata import ModelInfo
from eyolox.inference.results import Result
from eyolox.prediction import selection
from eyolox.sources.frame import Frame, Source
from tests.inference.support import make_blob_image, make_scene
from tests.prediction.test_predict import decode_video, list_files, write_video

NO_FINGERPRINTS = SplitFingerprints()
BOXES = (4, 4, 34, 34), (90, 4, 120, 34), (50, 60, 80, 90)


def make_result(index, pixels, scores=(), class_ids=None):
    frame = Frame(Source("video", "a.mp4", Path("a.mp4")), pixels, index)
    class_ids = np.array(class_ids or [0] * len(scores), int)
    return Result(frame, Detections(np.ones((len(scores), 4)), None, np.array(scores), class_ids))


def select(results, count, fingerprints=NO_FINGERPRINTS):
    info = ModelInfo(("a", "b"), (64, 64), 0, 0, trained_on=fingerprints.trained_on)
    return selection.select_results((result for result in results), count, 0.25, info)


def test_command_keeps_one_frame_of_each_scene_with_its_draft(color_export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video("a.mp4", [make_scene((96, 128), box) for box in BOXES for _ in range(10)])
    command = ["predict", "-c", str(color_export), "a.mp4", "--select", "3"]
    assert main([*command, "--out", "drafts"]) == 0
    split = load_dataset("drafts/labelme").split("train")
    assert split.is_model_labelled and split.boxes_xyxy == pytest.approx(np.array(BOXES), abs=2)
    frames = decode_video("a.mp4")
    for path in map(Path, split.paths):
        pixels = frames[int(path.stem.removeprefix("a_"))][1]
        assert np.abs(read_image(path) - pixels.astype(int)).mean() < 3

    assert main([*command, "--stride", "5", "--save", "pictures,jsonl", "--out", "out"]) == 0
    lines = Path("out/detections.jsonl").read_text().splitlines()
    indices = [json.loads(line)["frame"] for line in lines]
    assert [index // 10 for index in indices] == [0, 1, 2] and not any(i % 5 for i in indices)
    assert list_files("out") == [*(f"a_{index:06}.jpg" for index in indices), "detections.jsonl"]


def test_copies_are_selected_once_and_unreadable_files_are_counted(color_export, tmp_path, log):
    for name, box in zip("abc", (BOXES[0], *BOXES[:2]), strict=True):
        write_image(tmp_path / f"photos/{name}.png", make_scene((96, 128), box))
    (tmp_path / "photos/d.png").write_bytes(b"damaged")
    summary = eyolox.predict(tmp_path / "photos", color_export, select=5, out=tmp_path / "out")
    assert (summary.frames, summary.unreadable) == (2, 1)
    assert any("Selected 2 of 3" in line and "copies" in line for line in log)
    assert (tmp_path / "out/labelme/train/c.png").read_bytes() == (
        tmp_path / "photos/c.png"
    ).read_bytes()


@pytest.mark.parametrize("flags", [["0"], ["-1"], ["2", "--track"]])
def test_invalid_selection_writes_nothing(flags, color_export, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_image("a.png", make_scene((96, 128)))
    assert main(["predict", "-c", str(color_export), "a.png", "--select", *flags]) == 1
    assert "select" in capsys.readouterr().err and list_files() == ["a.png"]


def test_uncertain_images_come_first_and_drafts_are_filtered_by_conf():
    scores = [0.99], [0.5, 0.2], []
    results = [make_result(i, make_blob_image((48, 64), i), scores[i]) for i in range(3)]
    (result,) = select(results, 1)
    assert result.frame == 1 and result.detections.confidence.tolist() == [0.5]


def test_recompressed_training_images_are_not_selected(shapes):
    train, val = map(load_dataset(shapes).split, ("train", "val"))
    images = [*map(read_image, (*train.paths, *val.paths))]
    images = [cv2.imdecode(cv2.imencode(".jpg", image, [1, 80])[1], 1) for image in images]
    results = [make_result(i, image, [0.5] * (i < len(train))) for i, image in enumerate(images)]
    selected_results = select(results, len(results), SplitFingerprints().with_images(train, val))
    assert [result.frame for result in selected_results] == [*range(len(train), len(results))]


def test_rare_class_outweighs_more_boxes_of_a_common_one():
    results = [make_result(i, make_blob_image((48, 64), i), [0.5] * 4) for i in range(5)]
    results.insert(2, make_result(9, make_blob_image((48, 64), 9), [0.5], [1]))
    assert [result.frame for result in select(results, 1)] == [9]


def test_similar_frames_of_a_rare_class_do_not_fill_the_selection():
    results = [make_result(i, make_blob_image((48, 64), i), [0.5]) for i in range(1, 60)]
    for index in range(100, 103):
        pixels = make_blob_image((48, 64), 0)
        pixels[20:28, 8 * (index - 100) :][:, :8] = 255
        results.append(make_result(index, pixels, [0.5], [1]))
    assert sum(result.frame >= 100 for result in select(results, 4)) == 1


def test_file_that_vanishes_during_the_scan_loses_no_other(color_export, tmp_path, monkeypatch):
    for name, box in zip("abc", BOXES, strict=True):
        write_image(tmp_path / f"photos/{name}.png", make_scene((96, 128), box))
    monkeypatch.setattr(
        selection, "_log_selection", lambda *_: (tmp_path / "photos/a.png").unlink()
    )
    summary = eyolox.predict(tmp_path / "photos", color_export, select=3, out=tmp_path / "out")
    assert (summary.frames, summary.unreadable) == (2, 1)


def test_signal_during_the_output_waits_for_the_last_result():
    indices, results = [], (make_result(i, make_blob_image((48, 64), i)) for i in range(3))
    with pytest.raises(KeyboardInterrupt):
        for result in select(results, 3):
            indices.append(result.frame)
            if len(indices) == 1:
                signal.raise_signal(signal.SIGINT)
    assert indices == [0, 1, 2]


def test_interrupt_delivers_the_selection_so_far():
    def iter_results():
        yield from (make_result(i, make_blob_image((48, 64), i)) for i in range(4))
        raise KeyboardInterrupt

    results = []
    with pytest.raises(KeyboardInterrupt):
        results.extend(select(iter_results(), 2))
    assert len(results) == 2


def test_long_stream_is_selected_in_bounded_memory_and_disk_space(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "SPARE_CANDIDATE_COUNT", 7)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    rare_seeds, file_counts = {3: 1, 200: 2}, []

    def iter_results():
        for index in range(300):
            file_counts.append(len(list_files(tmp_path)))
            pixels = make_blob_image((240, 320), rare_seeds.get(index, 0))
            pixels[index % 200 : index % 200 + 5, :9] = index % 251
            yield make_result(index, pixels)

    tracemalloc.start()
    indices = {result.frame for result in select(iter_results(), 3)}
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert indices > rare_seeds.keys() and peak_bytes < 10 * 240 * 320 * 3
    assert 0 < max(file_counts) <= 20 and not list_files(tmp_path)
