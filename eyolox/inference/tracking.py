"""Multi-object tracking: ByteTrack's association (arXiv:2110.06864), timed in seconds."""

from collections import deque
from typing import TYPE_CHECKING, Any

import numpy as np
from loguru import logger
from numpy.typing import NDArray

from eyolox.inference.overlaps import Boxes, Indices, find_overlaps, suppress_boxes
from eyolox.sources.frame import Frame

if TYPE_CHECKING:
    from supervision import Detections

MIN_TRACKING_CONF = 0.1  # a box below `conf` starts no track, but continues one through occlusion
NO_ID = -1
TRACK_TIMEOUT_SECONDS = 1.0
_MIN_TIMEOUT_FRAMES = 1.5  # so that a track reaches the next frame at any frame rate
_INTERVAL_COUNT = 32  # the recent intervals between frames that estimate their rate
_DUPLICATE_IOU, _MIN_MATCH_IOU = 0.7, 0.1
_POSITION_GAIN, _VELOCITY_GAIN = 0.6, 0.2  # of the alpha-beta filter, a steady-state Kalman filter
# Boxes that never get an id are reported from this count, if they are common or frames are sparse.
_UNTRACKED_COUNT_THRESHOLD, _UNTRACKED_FRACTION_THRESHOLD, _LONG_INTERVAL_SECONDS = 3, 0.25, 0.3

_TRACK_TYPE = np.dtype(
    [("box", float, 4), ("velocity", float, 4), ("time", float), ("hit_count", int), ("id", int)]
)


class Tracker:
    """Takes the detections above `MIN_TRACKING_CONF`, and returns those above `conf`, with ids."""

    def __init__(self, conf: float) -> None:
        self._conf, self._should_warn = conf, True
        self._start_sequence(None)

    def _start_sequence(self, sequence: object) -> None:
        self._sequence, self._tracks = sequence, np.zeros(0, _TRACK_TYPE)
        self._time, self._intervals = 0.0, deque[float](maxlen=_INTERVAL_COUNT)
        self._frame_count = self._id_count = self._box_count = self._untracked_count = 0

    def __call__(self, frame: Frame, detections: Detections) -> Detections:
        """An object has `NO_ID` until its second frame. Each video or directory is a sequence."""
        source = frame.source
        sequence = source.output_name.parent if source.type == "image" else source
        if sequence != self._sequence:
            self._start_sequence(sequence)
        nominal_interval = 1 / frame.frame_rate
        time = self._frame_count * nominal_interval if frame.index is None else frame.time_seconds
        self._intervals.append(time - self._time if self._frame_count else nominal_interval)
        self._time, self._frame_count = time, self._frame_count + 1
        # The longest interval may be an outage, and not the rate at which frames are read.
        interval = sorted(self._intervals)[-2 if self._frame_count > 2 else -1]
        timeout = max(TRACK_TIMEOUT_SECONDS, _MIN_TIMEOUT_FRAMES * interval)
        self._tracks = self._tracks[time - self._tracks["time"] <= timeout]

        # An object that is detected as two classes would get two tracks, which then swap ids.
        objects: Any = detections
        rows, columns, ious, _ = find_overlaps(objects.xyxy, objects.xyxy)
        pairs = rows[ious > _DUPLICATE_IOU], columns[ious > _DUPLICATE_IOU]
        objects = objects[suppress_boxes(objects.confidence, *pairs, np.ones(len(objects), bool))]
        is_confident = objects.confidence > self._conf
        objects.tracker_id = self._update_tracks(objects.xyxy, is_confident, nominal_interval)
        if self._should_warn and self._has_many_untracked_boxes(interval):
            self._should_warn = False
            logger.warning(
                f"{self._untracked_count:,} boxes in {source.location} got no track id, because no "
                "box overlaps them in the next frame. Fast objects need a higher frame rate."
            )
        self._box_count += is_confident.sum()
        return objects[is_confident]

    def _has_many_untracked_boxes(self, interval: float) -> bool:
        min_fraction = _UNTRACKED_FRACTION_THRESHOLD * (interval < _LONG_INTERVAL_SECONDS)
        min_count = max(_UNTRACKED_COUNT_THRESHOLD, min_fraction * self._box_count)
        return self._untracked_count >= min_count

    def _update_tracks(
        self, boxes: Boxes, is_confident: NDArray[np.bool_], min_interval: float
    ) -> NDArray[np.int_]:
        """Match, correct, start and end tracks. Return the id of each box."""
        tracks = self._tracks
        elapsed_seconds = (self._time - tracks["time"])[:, None]
        predictions = tracks["box"] + tracks["velocity"] * elapsed_seconds
        box_indices = np.full(len(tracks), -1)  # of each track's match
        for candidates in np.flatnonzero(is_confident), np.flatnonzero(~is_confident):
            unmatched_indices = np.flatnonzero(box_indices < 0)
            rows, columns = _match_boxes(predictions[unmatched_indices], boxes[candidates])
            box_indices[unmatched_indices[rows]] = candidates[columns]
        is_matched = box_indices >= 0
        matches, box_indices = tracks[is_matched], box_indices[is_matched]

        matches["hit_count"] += 1
        gains = 1 / matches["hit_count"][:, None]  # a new track relies more on its measurements
        residuals = boxes[box_indices] - predictions[is_matched]
        matches["box"] = predictions[is_matched] + residuals * (2 * gains).clip(_POSITION_GAIN)
        intervals = elapsed_seconds[is_matched].clip(min_interval)  # frames may arrive in bursts
        matches["velocity"] += residuals * gains.clip(_VELOCITY_GAIN) / intervals
        confirmed_indices = np.flatnonzero(matches["id"] == NO_ID)
        matches["id"][confirmed_indices] = self._id_count + np.arange(len(confirmed_indices))
        self._id_count += len(confirmed_indices)
        ids = np.full(len(boxes), NO_ID)
        ids[box_indices] = matches["id"]

        new_boxes = boxes[is_confident & (ids == NO_ID)]
        new_tracks = np.zeros(len(new_boxes), _TRACK_TYPE)
        new_tracks["box"], new_tracks["hit_count"], new_tracks["id"] = new_boxes, 1, NO_ID
        matches["time"] = new_tracks["time"] = self._time
        lost_tracks = tracks[~is_matched & (tracks["id"] != NO_ID)]
        self._untracked_count += len(tracks) - len(matches) - len(lost_tracks)
        self._tracks = np.concatenate([matches, lost_tracks, new_tracks])
        return ids


def _match_boxes(row_boxes: Boxes, column_boxes: Boxes) -> tuple[Indices, Indices]:
    """Return the pairs with the highest total IoU, among those above `_MIN_MATCH_IOU`."""
    from scipy import sparse  # slow to import

    rows, columns, ious, _ = find_overlaps(row_boxes, column_boxes)
    mask, shape = ious >= _MIN_MATCH_IOU, (len(row_boxes), len(column_boxes))
    weights = 1 + np.rint(1000 * ious[mask])  # integers, on which the solver converges quickly
    graph = sparse.coo_array((weights, (rows[mask], columns[mask])), shape)
    # The solver matches every row, so each has a dummy column that stands for no match.
    graph = sparse.hstack([graph, sparse.eye_array(shape[0])], "csr")
    rows, columns = sparse.csgraph.min_weight_full_bipartite_matching(graph, maximize=True)
    return rows[columns < shape[1]], columns[columns < shape[1]]
