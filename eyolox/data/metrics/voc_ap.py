"""PASCAL VOC's AP, which ignores `difficult` boxes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eyolox.data.dataset import Split
from eyolox.data.metrics.coco_ap import IOU_THRESHOLDS
from eyolox.data.metrics.matching import IGNORED, count_targets, match_detections
from eyolox.data.metrics.predictions import CLASS_COLUMN, Predictions


class VocAP(NamedTuple):
    all_points: float
    eleven_points: float  # as in VOC 2007


def compute_voc_ap(split: Split, predictions: Predictions, min_iou: float = 0.5) -> VocAP:
    """Return the mean AP of the labelled classes."""
    matches = match_detections(split, predictions, [min_iou], use_voc_rules=True)
    matches = matches.select_subset(matches.label_indices[0] != IGNORED)
    is_match, class_ids = matches.label_indices[0] >= 0, matches.class_ids
    per_class = [
        _integrate_precision(is_match[class_ids == class_id], label_count)
        for class_id, label_count in enumerate(count_targets(split))
        if label_count
    ]
    return VocAP(*np.mean(per_class or [VocAP(0, 0)], 0).tolist())


def compute_voc_map(
    split: Split, all_boxes: Sequence[Sequence[NDArray[np.float32]]], use_11_points: bool
) -> tuple[float, float]:
    """Return AP over IoU 0.5 to 0.95, and AP50, from YOLOX's `all_boxes[class][image]`."""
    predictions = [
        np.vstack(
            [
                np.insert(boxes, CLASS_COLUMN, class_id, axis=1)
                for class_id, boxes in enumerate(classes)
            ],
            dtype=np.float64,
        )
        for classes in zip(*all_boxes, strict=True)
    ]
    results = [compute_voc_ap(split, predictions, iou) for iou in IOU_THRESHOLDS]
    aps = [ap.eleven_points if use_11_points else ap.all_points for ap in results]
    return float(np.mean(aps)), aps[0]


def _integrate_precision(is_match: NDArray[np.bool_], label_count: int) -> VocAP:
    precision = is_match.cumsum() / np.arange(1, len(is_match) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    indices = np.searchsorted(is_match.cumsum() / label_count, np.arange(11) * 0.1)
    return VocAP(envelope[is_match].sum() / label_count, np.append(envelope, 0)[indices].mean())
