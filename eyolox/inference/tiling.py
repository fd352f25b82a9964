"""Detection in overlapping tiles at several scales, and merging of the duplicates."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eyolox.concurrency import prefetch_map
from eyolox.imaging.images import ImageBGR
from eyolox.imaging.tiles import compute_inference_levels
from eyolox.inference.engines.protocol import Engine, Thresholds
from eyolox.inference.letterbox import DetectionArray, LimitHandler, detect_full_image
from eyolox.inference.overlaps import Boxes, Overlaps, find_overlaps, suppress_boxes

_EDGE_TOLERANCE_PX, _EDGE_TOLERANCE_FRACTION = 3, 0.1  # the fraction is of the box's size
_TRUNCATED_SCORE_FACTOR = 0.5
_TRUNCATED_OVERLAP_THRESHOLD = 0.25  # low, since a coarser level localizes less precisely
_CONTAINED_FRACTION = 0.7
_SAME_OBJECT_IOU = 0.7  # of boxes from different levels, whatever their classes
# The score that a containing box of the same class needs, relative to the fragment's score.
_TRUNCATED_SCORE_RATIO, _INTERIOR_SCORE_RATIO = 0.25, 2


class _Candidates(NamedTuple):
    """The detections of all tiles, in image coordinates."""

    detections: DetectionArray
    tile_boxes: Boxes
    scales: NDArray[np.floating]
    is_truncated: NDArray[np.bool_]  # touches an edge of its tile that is not the image's


def detect_at_scales(
    engine: Engine,
    thresholds: Thresholds,
    size_hw: tuple[int, int],
    scales: Sequence[float],
    image: ImageBGR,
    full_hw: tuple[int, int] | None = None,
    on_limit: LimitHandler | None = None,
) -> DetectionArray:
    """Detect in tiles or, if `scales` is empty, in the full image, whose size is `full_hw`."""
    detect = partial(detect_full_image, engine, thresholds, size_hw, on_limit=on_limit)
    if scales:
        return detect_in_tiles(detect, image, size_hw, scales, thresholds, engine.concurrency)
    return detect(image, full_hw)


def detect_in_tiles(
    detect: Callable[[ImageBGR], DetectionArray],
    image: ImageBGR,
    tile_hw: tuple[int, int],
    scales: Sequence[float],
    thresholds: Thresholds,
    concurrency: int = 1,
) -> DetectionArray:
    tile_candidates = []
    for level in compute_inference_levels(image.shape, tile_hw, scales):
        pixels = level.resize(image)
        level_box = np.array([0, 0, *level.size_hw[::-1]])
        scale_factors = np.divide(image.shape[1::-1] * 2, pixels.shape[1::-1] * 2)
        tile_origins = level.list_tile_origins(tile_hw)
        tiles = [level.crop(pixels, top, left, tile_hw) for top, left in tile_origins]
        results = (
            prefetch_map(detect, tiles, concurrency + 2) if concurrency > 1 else map(detect, tiles)
        )
        for (top, left), tile, rows in zip(tile_origins, tiles, results, strict=True):
            rows = rows[(_compute_sizes(rows) * scale_factors).max(1) > level.min_object_size]
            boxes = rows[:, :4] + [left, top] * 2
            tile_box = np.array([left, top, left + tile.shape[1], top + tile.shape[0]])
            tolerances = (_EDGE_TOLERANCE_FRACTION * _compute_sizes(rows)).clip(_EDGE_TOLERANCE_PX)
            is_truncated = ((abs(boxes - tile_box) < tolerances) & (tile_box != level_box)).any(1)
            rows[:, :4] = boxes * scale_factors
            tile_boxes = np.tile(tile_box * scale_factors, (len(rows), 1))
            level_scales = np.full(len(rows), level.scale)
            tile_candidates.append((rows, tile_boxes, level_scales, is_truncated))
    candidates = _Candidates(*map(np.concatenate, zip(*tile_candidates, strict=True)))
    return _merge_candidates(candidates, thresholds)


def _compute_sizes(boxes: Boxes) -> NDArray[np.floating]:
    """Return width, height, width, height: a size for each coordinate."""
    return np.tile(boxes[:, 2:4] - boxes[:, :2], 2)


def _merge_candidates(candidates: _Candidates, thresholds: Thresholds) -> DetectionArray:
    """Keep one box per object, by descending score."""
    detections, _, scales, is_truncated = candidates
    scores, groups = detections[:, 4], detections[:, 5] * (not thresholds.agnostic_nms)
    rows, columns, ious, fractions = overlaps = find_overlaps(detections[:, :4], detections[:, :4])
    is_same_class = groups[rows] == groups[columns]
    keep_mask = np.ones(len(detections), bool)
    keep_mask[columns[_find_fragments(candidates, overlaps, is_same_class)]] = False

    is_covered = is_truncated[columns] & (fractions > _TRUNCATED_OVERLAP_THRESHOLD)
    is_duplicate = is_same_class & ((ious > thresholds.nms) | is_covered)
    priorities = np.where(is_truncated, scores * _TRUNCATED_SCORE_FACTOR, scores)
    keep_mask = suppress_boxes(priorities, rows[is_duplicate], columns[is_duplicate], keep_mask)

    # A level at which an object is small often gives it another class.
    is_duplicate = (scales[rows] != scales[columns]) & (ious > _SAME_OBJECT_IOU)
    keep_mask = suppress_boxes(scores, rows[is_duplicate], columns[is_duplicate], keep_mask)
    return detections[keep_mask][np.argsort(-scores[keep_mask], kind="stable")]


def _find_fragments(
    candidates: _Candidates, overlaps: Overlaps, is_same_class: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Return, for each pair, whether the column is a part of the row, which its tile has cut."""
    detections, tile_boxes, _, is_truncated = candidates
    rows, columns, _, fractions = overlaps
    scores, sizes = detections[:, 4], _compute_sizes(detections)
    areas = sizes[:, :2].prod(1)
    is_contained = (fractions > _CONTAINED_FRACTION) & (areas[rows] > areas[columns])
    overhangs = (detections[rows, :4] - tile_boxes[columns]) * [-1, -1, 1, 1]
    is_cut = (overhangs > _EDGE_TOLERANCE_FRACTION * sizes[rows]).any(1)
    min_ratios = np.where(
        is_truncated[columns],
        np.where(is_same_class, _TRUNCATED_SCORE_RATIO, 1),
        np.where(is_same_class, _INTERIOR_SCORE_RATIO, np.inf),
    )
    return is_contained & is_cut & (scores[rows] / min_ratios > scores[columns])
