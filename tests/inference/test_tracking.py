import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from loguru import logger
from supervision import Detections

from eyolox.inference.tracking import Tracker
from eyolox.sources.frame import Frame, Source

SOURCE = Source("video", "a.mp4", Path("a.mp4"))
BOX = np.array([10.0, 10, 50, 40])


def track_boxes(boxes_by_time, frame_rate=30.0, scores_by_time=None):
    """Return the ids in each frame."""
    tracker, ids = Tracker(0.25), []
    for index, (time, boxes) in enumerate(boxes_by_time.items()):
        scores = np.full(len(boxes), (scores_by_time or {}).get(time, 0.9))
        detections = Detections(np.reshape(boxes, (-1, 4)), confidence=scores)
        frame = Frame(SOURCE, None, index, time, frame_rate)
        ids.append(tracker(frame, detections).tracker_id.tolist())
    return ids


@pytest.mark.parametrize("interval", [1 / 30, 2, 600])
@pytest.mark.parametrize("is_stated", [True, False])
def test_still_object_has_one_id_at_any_frame_rate(interval, is_stated):
    boxes_by_time = {index * interval: [BOX] for index in range(5)}
    assert track_boxes(boxes_by_time, 1 / interval if is_stated else 30) == [[-1], *[[0]] * 4]


@pytest.mark.parametrize("read_rate", [5, 50])
@pytest.mark.parametrize(("gap_seconds", "expected_id"), [(0.6, 0), (4, 1)])
@pytest.mark.parametrize("is_outage", [False, True])
def test_tracks_age_by_the_clock(read_rate, gap_seconds, expected_id, is_outage):
    times = np.arange(0, 2 + gap_seconds, 1 / read_rate)
    boxes_by_time = {time: [BOX] * int(not 1 < time < 1 + gap_seconds) for time in times}
    frames = {time: boxes for time, boxes in boxes_by_time.items() if boxes or not is_outage}
    assert track_boxes(frames)[-1] == [expected_id]


def test_motion_is_extrapolated_over_dropped_frames():
    times = np.array([*range(10), 25, 26, 40]) / 30
    ids = track_boxes({time: [BOX + time * np.array([300, 0] * 2)] for time in times})
    assert ids[1:] == [[0]] * 12


def test_low_scores_continue_a_track_and_start_none():
    frames = {time / 2: [BOX] for time in range(10)}
    scores = dict.fromkeys([0, 0.5, 2, 2.5, 3, 3.5, 4], 0.15)
    assert track_boxes(frames, 2, scores) == [[], [], [-1], [0], *[[]] * 5, [0]]


@pytest.mark.parametrize(("step_px", "warning_count"), [(10, 0), (100, 1)])
def test_objects_too_fast_to_track_are_reported_once(step_px, warning_count):
    messages = []
    handler_id = logger.add(messages.append, level="WARNING")
    track_boxes({i / 2: [BOX + i * np.array([step_px, 0] * 2)] for i in range(8)}, 2)
    logger.remove(handler_id)
    assert sum("got no track id" in message for message in messages) == warning_count


def test_thousands_of_boxes_need_no_dense_matrix():
    boxes = BOX + np.tile(35 * np.array(list(np.ndindex(60, 50))), 2)
    track_boxes({0: [BOX]})  # imports scipy
    tracemalloc.start()
    ids = track_boxes({0: boxes, 0.04: boxes + 2, 0.08: boxes[::-1] + 4})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ids[1] == ids[2][::-1] == list(range(3000)) and peak_bytes < 3000**2


def test_still_object_has_one_id_at_an_uneven_frame_rate():
    assert track_boxes({time: [BOX] for time in (0, 2, 4, 5, 7, 9, 10, 12)}) == [[-1], *[[0]] * 7]
