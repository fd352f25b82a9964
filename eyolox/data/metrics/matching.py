"""Matching of detections to labels, for every metric that is computed here."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask

from eyolox.data.dataset import Split
from eyolox.data.metrics.predictions import CLASS_COLUMN, SCORE_COLUMN, Predictions

FALSE_POSITIVE, IGNORED = -1, -2


class Matches(NamedTuple):
    """All detections of a split, by descending score."""

    detections: NDArray[np.float64]  # rows as in `Predictions`
    image_indices: NDArray[np.int64]
    # (IoU threshold, detection): an index into the split's boxes, or one of the constants above.
    label_indices: NDArray[np.int64]

    @property
    def class_ids(self) -> NDArray[np.int64]:
        return self.detections[:, CLASS_COLUMN].astype(np.int64)

    @property
    def scores(self) -> NDArray[np.float64]:
        return self.detections[:, SCORE_COLUMN]

    def select_subset(self, keep_mask: NDArray[np.bool_]) -> Matches:
        rows = np.flatnonzero(keep_mask)
        return Matches(self.detections[rows], self.image_indices[rows], self.label_indices[:, rows])

    def list_image_rows(self, image_count: int) -> list[NDArray[np.int64]]:
        """Return the indices of each image's detections."""
        end_offsets = np.bincount(self.image_indices, minlength=image_count).cumsum()
        return np.split(np.argsort(self.image_indices, kind="stable"), end_offsets[:-1])


def compute_box_iou(
    a_xyxy: NDArray[np.float64], b_xyxy: NDArray[np.float64], b_crowd: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """Return a (len(a), len(b)) matrix. For a crowd, the denominator is the area of `a`."""
    a, b = (np.hstack([box[:, :2], box[:, 2:4] - box[:, :2]]) for box in (a_xyxy, b_xyxy))
    return np.reshape(mask.iou(a, b, b_crowd.astype(np.uint8)), (len(a), len(b)))


def get_target_mask(split: Split) -> NDArray[np.bool_]:
    """Return a mask of the labels that count towards recall."""
    return ~(split.crowd | split.difficult)


def count_targets(split: Split) -> NDArray[np.int64]:
    return np.bincount(split.class_ids[get_target_mask(split)], minlength=len(split.classes))


def find_missed_labels(split: Split, matches: Matches) -> NDArray[np.bool_]:
    """Return a mask of the targets that have no match at the first IoU threshold."""
    is_missed, label_indices = get_target_mask(split), matches.label_indices[0]
    is_missed[label_indices[label_indices >= 0]] = False
    return is_missed


def match_detections(
    split: Split,
    predictions: Predictions,
    iou_thresholds: Sequence[float] = (0.5,),
    *,
    use_voc_rules: bool = False,
) -> Matches:
    """As in COCO, each detection in turn takes the free label of its class with the highest IoU.

    A crowd or a difficult label comes last, and makes the detection `IGNORED`. Under VOC's rules,
    boxes include their last pixel, and a detection has no second choice. They take one threshold.
    """
    detections, is_target = np.concatenate(predictions), get_target_mask(split)
    image_indices = np.repeat(np.arange(len(split)), [*map(len, predictions)])
    order = np.argsort(-detections[:, SCORE_COLUMN], kind="stable")
    label_indices = np.full((len(iou_thresholds), len(order)), FALSE_POSITIVE)
    matches = Matches(detections[order], image_indices[order], label_indices)
    rows, labels, ious = _find_pairs(split, matches, min(iou_thresholds), use_voc_rules)
    pair_order = np.lexsort((-labels, -ious, ~is_target[labels], rows))
    is_reusable = (split.crowd | split.difficult & use_voc_rules).tolist()
    for threshold, matched_labels in zip(iou_thresholds, label_indices, strict=True):
        pairs = pair_order[ious[pair_order] >= threshold]
        label_by_row, used_labels = {}, set()
        for row, label in zip(rows[pairs].tolist(), labels[pairs].tolist(), strict=True):
            if row not in label_by_row and (label not in used_labels or is_reusable[label]):
                label_by_row[row] = label
                used_labels.add(label)
        row_labels = np.array([*label_by_row.values()], np.int64)
        matched_labels[[*label_by_row]] = np.where(is_target[row_labels], row_labels, IGNORED)
    return matches


def _find_pairs(
    split: Split, matches: Matches, min_iou: float, use_voc_rules: bool
) -> list[NDArray[Any]]:
    """Return the detection, the label and the IoU of each overlapping pair of one class."""
    pairs, padding = [], np.array([0, 0, 1, 1]) * use_voc_rules
    for image_index, rows in enumerate(matches.list_image_rows(len(split))):
        labels, boxes = split.get_box_slice(image_index), matches.detections[rows]
        crowd = split.crowd[labels]
        iou = compute_box_iou(boxes[:, :4] + padding, split.boxes_xyxy[labels] + padding, crowd)
        is_pair = (iou >= min_iou) & (boxes[:, CLASS_COLUMN, None] == split.class_ids[labels])
        if use_voc_rules and is_pair.any():
            is_pair &= iou > min_iou
            is_pair &= (is_pair * (iou + ~crowd)).argmax(1)[:, None] == np.arange(len(crowd))
        row_indices, columns = is_pair.nonzero()
        pairs.append((rows[row_indices], labels.start + columns, iou[is_pair]))
    return [np.concatenate(arrays) for arrays in zip(*pairs, strict=True)]
