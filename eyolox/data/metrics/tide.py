"""The AP50 that each type of error costs, as defined by TIDE (Bolya et al., ECCV 2020)."""

import numpy as np
from numpy.typing import NDArray

from eyolox.data.dataset import Split
from eyolox.data.metrics.coco_ap import integrate_precision
from eyolox.data.metrics.matching import (
    FALSE_POSITIVE,
    IGNORED,
    Matches,
    compute_box_iou,
    count_targets,
    find_missed_labels,
    get_target_mask,
)

FOREGROUND_IOU, BACKGROUND_IOU = 0.5, 0.1
# A false positive has the first of these types that applies.
FALSE_POSITIVE_TYPES = ("localization", "classification", "duplicate", "background", "both")
_FIXABLE_TYPE_COUNT = 2  # a fix makes these a true positive, and deletes the others


def compute_error_costs(split: Split, matches: Matches) -> dict[str, float]:
    """Return the AP50 gained by fixing one type alone. `matches` begins with IoU 0.5."""
    matches = matches.select_subset(matches.label_indices[0] != IGNORED)
    is_true, class_ids = matches.label_indices[0] >= 0, matches.class_ids
    error_types, related_labels = _classify_errors(split, matches)
    is_missed, target_counts = find_missed_labels(split, matches), count_targets(split)
    # Of the errors that could claim an unmatched label, the one with the highest score does.
    rows = np.flatnonzero(related_labels >= 0)
    rows = rows[is_missed[related_labels[rows]]]
    claimed_labels, first_indices = np.unique(related_labels[rows], return_index=True)
    is_fixable = np.isin(np.arange(len(is_true)), rows[first_indices])
    is_missed[claimed_labels] = False

    fixed_aps = {}
    for error_type, name in enumerate(FALSE_POSITIVE_TYPES):
        is_fixed = is_fixable & (error_types == error_type)
        keep_mask, fixed_ids = is_fixed | (error_types != error_type), class_ids.copy()
        fixed_ids[is_fixed] = split.class_ids[related_labels[is_fixed]]
        is_fixed_true = (is_true | is_fixed)[keep_mask]
        fixed_aps[name] = _compute_ap(fixed_ids[keep_mask], is_fixed_true, target_counts)
    missed_counts = np.bincount(split.class_ids[is_missed], minlength=len(target_counts))
    fixed_aps["missed"] = _compute_ap(class_ids, is_true, target_counts - missed_counts)
    ap = _compute_ap(class_ids, is_true, target_counts)
    return {name: max(fixed_ap - ap, 0) for name, fixed_ap in fixed_aps.items()}


def _classify_errors(split: Split, matches: Matches) -> tuple[NDArray[np.int64], ...]:
    """Return each detection's index in `FALSE_POSITIVE_TYPES` and the label that a fix matches.

    Each is -1 where it does not apply.
    """
    error_types, related_labels = np.full((2, len(matches.detections)), -1)
    class_ids, target_mask = matches.class_ids, get_target_mask(split)
    for image_index, rows in enumerate(matches.list_image_rows(len(split))):
        rows = rows[matches.label_indices[0, rows] == FALSE_POSITIVE]
        box_slice = split.get_box_slice(image_index)
        labels = box_slice.start + np.flatnonzero(target_mask[box_slice])
        iou = compute_box_iou(
            matches.detections[rows], split.boxes_xyxy[labels], split.crowd[labels]
        )
        is_same_class = class_ids[rows, None] == split.class_ids[labels]
        # The last column stands for no label.
        ious = np.pad([iou * is_same_class, iou * ~is_same_class], [(0, 0), (0, 0), (0, 1)])
        same_iou, other_iou = ious.max(2)
        conditions = [
            (same_iou >= BACKGROUND_IOU) & (same_iou < FOREGROUND_IOU),
            other_iou >= FOREGROUND_IOU,
            same_iou >= FOREGROUND_IOU,
            np.maximum(same_iou, other_iou) <= BACKGROUND_IOU,
            np.ones(len(rows), bool),
        ]
        error_types[rows] = np.argmax(conditions, 0)
        best_labels = [*np.append(labels, -1)[ious.argmax(2)]]
        related_labels[rows] = np.select(conditions[:_FIXABLE_TYPE_COUNT], best_labels, -1)
    return error_types, related_labels


def _compute_ap(
    class_ids: NDArray[np.int64], is_true: NDArray[np.bool_], target_counts: NDArray[np.int64]
) -> float:
    aps = []
    for class_id in np.flatnonzero(target_counts):
        ranks = np.flatnonzero(is_true[class_ids == class_id]) + 1
        aps.append(integrate_precision(np.arange(len(ranks)) + 1, ranks, target_counts[class_id]))
    return float(np.mean(aps)) if aps else 1.0  # every label was missed, and so is removed
