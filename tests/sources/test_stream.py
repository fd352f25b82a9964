import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

from eyolox import Detector, EyoloxError
from eyolox.imaging.images import read_image, write_image
from tests.inference.support import make_scene
from tests.prediction.test_predict import RED_BOX, make_moving_scene, write_photo, write_video


@pytest.fixture
def detector(color_export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Detector(color_export)


def test_results_are_ordered_and_have_source_frame_and_time(detector):
    write_image("in/a.jpg", make_scene((960, 1280), np.multiply(RED_BOX, 10)))
    write_video("in/b.mp4", [make_moving_scene(index) for index in range(3)])
    write_photo("c.png")
    results = list(detector.stream([Path("in"), "*.png"], classes="red"))
    assert [(Path(result.source).as_posix(), result.frame, result.time) for result in results] == [
        ("in/a.jpg", None, None),
        *(("in/b.mp4", index, pytest.approx(index / 10)) for index in range(3)),
        ("c.png", None, None),
    ]
    left_edges = [result.detections.xyxy[:, 0].tolist() for result in results]
    assert left_edges == [[pytest.approx(left, abs=1)] for left in (200, 5, 8, 11, 20)]
    assert np.array_equal(results[0].image, read_image("in/a.jpg"))
    assert (results[4].plot() != results[4].image).any(2)[70, 20:60].all()
    assert np.array_equal(results[4].image, read_image("c.png"))


def test_unreadable_source_raises_in_order_unless_on_error_is_set(detector):
    write_photo("in/a.png")
    Path("in/b.mp4").write_text("no video")
    write_photo("in/c.png")
    stream = detector.stream("in")
    assert Path(next(stream).source) == Path("in/a.png")
    with pytest.raises(EyoloxError, match=r"b\.mp4"):
        next(stream)
    errors = []
    assert len(list(detector.stream(["in", "absent"], on_error=errors.append))) == len(errors) == 2
    for invalid_source, message in (
        ("absent", "matches no file"),
        (make_scene((9, 9)), "source of type ndarray"),
    ):
        with pytest.raises(EyoloxError, match=message):
            detector.stream(invalid_source)


def test_break_closes_the_file_and_stops_the_threads(detector):
    def is_video_open():
        return any(file.path.endswith("a.mp4") for file in psutil.Process().open_files())

    write_video("a.mp4", [make_moving_scene(index) for index in range(30)])
    initial_threads = set(threading.enumerate())
    for _ in detector.stream("a.mp4"):
        assert is_video_open() and set(threading.enumerate()) > initial_threads
        break
    assert not is_video_open() and set(threading.enumerate()) == initial_threads


def test_concurrent_streams_have_independent_track_ids(detector):
    write_video(
        "a.mp4",
        [make_scene((96, 128), RED_BOX, (70, 10, 100, 40) if i > 4 else None) for i in range(9)],
    )
    first_stream = detector.stream("a.mp4", track=True)
    ids = [next(first_stream).detections.tracker_id.tolist() for _ in range(3)]
    assert next(detector.stream("a.mp4", track=True)).detections.tracker_id.tolist() == [-1]
    ids += [result.detections.tracker_id.tolist() for result in first_stream]
    assert ids == [[-1], *[[0]] * 4, [0, -1], *[[0, 1]] * 3]
