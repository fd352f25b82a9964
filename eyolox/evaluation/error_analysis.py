"""Each image's false positives and negatives at IoU 0.5, and the classes that are confused."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from eyolox.data.dataset import Split
from eyolox.data.metrics.matching import (
    Matches,
    compute_box_iou,
    count_targets,
    find_missed_labels,
)
from eyolox.data.metrics.predictions import CLASS_COLUMN, SCORE_COLUMN


@dataclass(frozen=True)
class ImageErrors:
    index: int
    true_positives: NDArray[np.float64]  # rows as in `Predictions`
    false_positives: NDArray[np.float64]
    false_negatives: NDArray[np.int64]  # indices into the split's box arrays

    @property
    def error_count(self) -> int:
        return len(self.false_positives) + len(self.false_negatives)


def find_errors(split: Split, matches: Matches) -> list[ImageErrors]:
    """`matches` holds the detections above the confidence threshold that are not ignored."""
    is_true, is_missed = matches.label_indices[0] >= 0, find_missed_labels(split, matches)
    images = []
    for index, rows in enumerate(matches.list_image_rows(len(split))):
        boxes, labels = matches.detections[rows], split.get_box_slice(index)
        missed_indices = labels.start + np.flatnonzero(is_missed[labels])
        images.append(
            ImageErrors(index, boxes[is_true[rows]], boxes[~is_true[rows]], missed_indices)
        )
    return images


def compute_class_metrics(split: Split, matches: Matches) -> dict[str, dict[str, float]]:
    """Return the counts, precision and recall of each class that has labels or detections."""
    true_ids = matches.class_ids[matches.label_indices[0] >= 0]
    counts = [
        np.bincount(ids, minlength=len(split.classes)) for ids in (matches.class_ids, true_ids)
    ]
    rows = zip(split.classes, *np.array([count_targets(split), *counts]).tolist(), strict=True)
    return {
        name: {
            "boxes": box_count,
            "detections": detection_count,
            "precision": true_count / max(detection_count, 1),
            "recall": true_count / max(box_count, 1),
        }
        for name, box_count, detection_count, true_count in rows
        if box_count or detection_count
    }


def compute_confusion_matrix(split: Split, images: list[ImageErrors]) -> NDArray[np.int64]:
    """Count by [labelled class, detected class]. The last row and column are the background."""
    background_id = len(split.classes)
    matrix = np.zeros((background_id + 1, background_id + 1), np.int64)
    for image in images:
        np.add.at(matrix, (image.true_positives[:, CLASS_COLUMN].astype(int),) * 2, 1)
        boxes, label_indices = image.false_positives, image.false_negatives
        true_ids, detected_ids = split.class_ids[label_indices], boxes[:, CLASS_COLUMN].astype(int)
        iou = compute_box_iou(boxes, split.boxes_xyxy[label_indices], split.crowd[label_indices])
        iou *= detected_ids[:, None] != true_ids
        is_unmatched = np.ones(len(true_ids), bool)
        for index in np.argsort(-boxes[:, SCORE_COLUMN]):
            overlaps, true_id = iou[index] * is_unmatched, background_id
            if (overlaps > 0.5).any():  # it overlaps a false negative, so it is a misclassification
                is_unmatched[overlaps.argmax()] = False
                true_id = true_ids[overlaps.argmax()]
            matrix[true_id, detected_ids[index]] += 1
        np.add.at(matrix[:, background_id], true_ids[is_unmatched], 1)
    return matrix
