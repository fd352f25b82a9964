"""Checks that compare boxes with one another: duplicates, and the order of their four values."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

TOLERANCE_PX = 1.5  # a box that exceeds the image by less is clipped without a warning
_MIN_MISFIT_FRACTION = _MIN_OVERHANG = 0.1

type BoxOrder = Literal["xyxy", "xywh", "cxcywh"]
ORDER_FIELDS: dict[BoxOrder, str] = {
    "xyxy": "x1, y1, x2, y2",
    "xywh": "x, y, width, height",
    "cxcywh": "x_centre, y_centre, width, height",
}
# Each matrix maps the two values of one axis to its two corner coordinates.
_CORNER_MATRICES: dict[BoxOrder, list[list[float]]] = {
    "xyxy": [[1, 0], [0, 1]],
    "xywh": [[1, 0], [1, 1]],
    "cxcywh": [[1, -0.5], [1, 0.5]],
}
# Correct boxes seldom fit as xyxy, but often fit in the other orders.
_MIN_MISFIT_COUNTS: dict[BoxOrder, int] = {"xyxy": 2, "xywh": 5, "cxcywh": 5}


def find_duplicate_rows(rows: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return the indices of the rows that equal an earlier row."""
    hashes = (rows * np.sqrt(np.arange(rows.shape[1]) + np.pi)).sum(axis=1)
    _, groups, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    candidates = np.flatnonzero(counts[groups] > 1)  # comparing all rows takes seconds for COCO
    return np.delete(candidates, np.unique(rows[candidates], axis=0, return_index=True)[1])


@np.errstate(all="ignore")  # the values may be as large as a float
def find_other_order(
    boxes: NDArray[np.float64],
    image_sizes_wh: NDArray[np.float64],
    areas: NDArray[np.float64],
    order: BoxOrder,
) -> tuple[BoxOrder, int] | None:
    """Return an order that fits the images where `order` does not, and the number of misfits.

    `boxes` is (box, corner, axis) as read in `order`, unsorted. `areas` are the declared ones.
    """

    def find_misfits(corners: NDArray[np.float64], min_overhang: float = 0) -> NDArray[np.bool_]:
        """Return a (box, axis) mask. `min_overhang` is a fraction of the box's side."""
        starts, ends = corners[:, 0], corners[:, 1]
        tolerances = np.maximum(min_overhang * (ends - starts), TOLERANCE_PX)
        return (np.maximum(-starts, ends - image_sizes_wh) > tolerances) | (ends < starts)

    def match_areas(corners: NDArray[np.float64]) -> NDArray[np.bool_]:
        return (areas > 0) & np.isclose((corners[:, 1] - corners[:, 0]).prod(axis=1), areas, 1e-4)

    is_misfit, to_values = (
        find_misfits(boxes, _MIN_OVERHANG),
        np.linalg.inv(_CORNER_MATRICES[order]),
    )
    # Correct boxes of objects that leave the image often do so on one side, such as the bottom.
    misfit_count = int(is_misfit.any(1).sum()) if is_misfit.any(0).all() else 0
    if not (misfit_count or areas.any()):
        return None
    for other_order, min_count in _MIN_MISFIT_COUNTS.items():
        other_boxes = _CORNER_MATRICES[other_order] @ to_values @ boxes
        count = max(misfit_count, int((match_areas(other_boxes) & ~match_areas(boxes)).sum()))
        is_frequent = count >= max(min_count, _MIN_MISFIT_FRACTION * len(boxes))
        if is_frequent and find_misfits(other_boxes).any(1).sum() <= _MIN_MISFIT_FRACTION * count:
            return other_order, count
    return None
