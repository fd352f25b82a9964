"""Sparse box intersections: a dense matrix would not fit in memory for a large aerial image."""

from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Boxes = NDArray[np.floating]  # x1, y1, x2, y2
type Indices = NDArray[np.intp]


class Overlaps(NamedTuple):
    """Pairs of intersecting boxes."""

    rows: Indices
    columns: Indices
    ious: NDArray[np.floating]
    column_fractions: NDArray[np.floating]  # of the column box's area, in the row box


def find_overlaps(row_boxes: Boxes, column_boxes: Boxes) -> Overlaps:
    # Of two intersecting boxes, the larger one has the other's center in its neighborhood.
    forward_pairs = _find_neighbors(row_boxes, column_boxes)
    backward_pairs = _find_neighbors(column_boxes, row_boxes)[::-1]
    shape = len(row_boxes), len(column_boxes)
    keys = [rows * shape[1] + columns for rows, columns in (forward_pairs, backward_pairs)]
    rows, columns = np.divmod(np.union1d(*keys), shape[1])
    first, second = row_boxes[rows], column_boxes[columns]
    size_wh = np.minimum(first[:, 2:], second[:, 2:]) - np.maximum(first[:, :2], second[:, :2])
    mask = (size_wh > 0).all(1)
    intersections = size_wh[mask].prod(1)
    row_areas, column_areas = ((b[mask, 2:] - b[mask, :2]).prod(1) for b in (first, second))
    ious = intersections / (row_areas + column_areas - intersections)
    return Overlaps(rows[mask], columns[mask], ious, intersections / column_areas)


def suppress_boxes(
    priorities: NDArray[np.floating], rows: Indices, columns: Indices, keep_mask: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Return `keep_mask` after greedy NMS: a kept row suppresses its columns of lower priority."""
    ranks = np.argsort(-priorities, kind="stable").argsort()
    pairs = np.column_stack([rows, columns])[ranks[rows] < ranks[columns]]
    keep_mask = keep_mask.copy()
    for row, column in pairs[ranks[pairs[:, 0]].argsort()].tolist():
        if keep_mask[row]:
            keep_mask[column] = False
    return keep_mask


def _find_neighbors(query_boxes: Boxes, boxes: Boxes) -> tuple[Indices, Indices]:
    from scipy.spatial import KDTree  # slow to import

    minima, maxima = query_boxes[:, :2], query_boxes[:, 2:]
    tree, radii = KDTree((boxes[:, :2] + boxes[:, 2:]) / 2), (maxima - minima).max(1).clip(0)
    neighbors = tree.query_ball_point((minima + maxima) / 2, radii, p=np.inf)
    query_indices = np.repeat(np.arange(len(neighbors)), [len(indices) for indices in neighbors])
    return query_indices, np.fromiter(chain.from_iterable(neighbors), np.intp)
