"""Precision and recall at IoU 0.5 as `predict` would have them, by confidence threshold."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from eyolox.data.dataset import Split
from eyolox.data.metrics.matching import IGNORED, Matches, count_targets, match_detections
from eyolox.data.metrics.predictions import CLASS_COLUMN, SCORE_COLUMN, Predictions
from eyolox.errors import OptionError

DEFAULT_CONF, DEFAULT_NMS = 0.01, 0.65  # YOLOX's thresholds for evaluation
_THRESHOLDS = np.arange(1000) / 1000  # so that a printed value gives the printed result


@dataclass(frozen=True)
class ThresholdOptions:
    conf: float = 0  # that of the detections
    nms: float = 0.45  # these two are `predict`'s
    default_conf: float = 0.25
    min_recall: float | None = None
    min_precision: float | None = None

    @property
    def has_minimum(self) -> bool:
        return self.min_recall is not None or self.min_precision is not None

    def __post_init__(self) -> None:
        for name in ("min_recall", "min_precision"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and 0 <= float(value) <= 1):
                raise OptionError(f"{name} must be a number from 0 to 1; got {value!r}.")


@dataclass(frozen=True)
class OperatingPoint:
    """The fields are floats or, for a curve, arrays. Precision is 0 without detections."""

    confidence: Any
    f1: Any
    precision: Any
    recall: Any
    false_positives_per_image: Any

    def select_point(self, index: int) -> OperatingPoint:
        return replace(self, **{name: float(curve[index]) for name, curve in vars(self).items()})


def match_as_deployed(split: Split, predictions: Predictions, nms: float) -> Matches:
    """Apply a stricter NMS, and omit ignored detections and undeclared classes."""
    matches = match_detections(split, [_suppress_overlaps(rows, nms) for rows in predictions])
    is_counted = matches.label_indices[0] != IGNORED
    return matches.select_subset(is_counted & split.declared_class_mask[matches.class_ids])


def compute_curves(split: Split, matches: Matches, min_conf: float = 0) -> OperatingPoint:
    """The first point is at `min_conf`."""
    thresholds = np.append(min_conf, _THRESHOLDS[min_conf < _THRESHOLDS])
    detection_counts = np.searchsorted(-matches.scores, -thresholds)
    true_counts = np.append(0, matches.label_indices[0] >= 0).cumsum()[detection_counts]
    target_count = count_targets(split).sum()
    return OperatingPoint(
        thresholds,
        2 * true_counts / np.maximum(detection_counts + target_count, 1),
        true_counts / np.maximum(detection_counts, 1),
        true_counts / max(target_count, 1),
        (detection_counts - true_counts) / len(split),
    )


def select_best_f1(curves: OperatingPoint) -> OperatingPoint:
    return select_threshold(curves, None, None) or curves.select_point(0)


def select_threshold(
    curves: OperatingPoint, min_recall: float | None, min_precision: float | None
) -> OperatingPoint | None:
    """Return the point that meets the minima, and is best by the other metric or else by F1."""
    is_feasible = (curves.recall >= (min_recall or 0)) & (curves.precision >= (min_precision or 0))
    if not is_feasible.any():
        return None
    objective = curves.f1
    if (min_recall is None) != (min_precision is None):
        objective = curves.precision if min_recall is not None else curves.recall
    for curve in (objective, curves.f1):
        is_feasible &= curve == curve[is_feasible].max()
    indices = np.flatnonzero(is_feasible)
    return curves.select_point(indices[len(indices) // 2])  # far from the scores on either side


def _suppress_overlaps(rows: NDArray[np.float64], nms: float) -> NDArray[np.float64]:
    boxes_xywh = np.hstack([rows[:, :2], rows[:, 2:4] - rows[:, :2]])
    scores, class_ids = rows[:, SCORE_COLUMN].tolist(), rows[:, CLASS_COLUMN].astype(int).tolist()
    return rows[list(cv2.dnn.NMSBoxesBatched(boxes_xywh.tolist(), scores, class_ids, 0, nms))]
