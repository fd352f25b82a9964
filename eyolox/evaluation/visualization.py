"""Drawing detections, labels and errors on images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from eyolox.data.dataset import Split
from eyolox.data.metrics.predictions import CLASS_COLUMN, SCORE_COLUMN, Predictions
from eyolox.data.metrics.thresholds import (
    ThresholdOptions,
    compute_curves,
    match_as_deployed,
    select_best_f1,
)
from eyolox.evaluation.error_analysis import ImageErrors
from eyolox.imaging.drawing import CELL_PX, draw_boxes, make_image_grid
from eyolox.imaging.fonts import get_display_name
from eyolox.imaging.images import ImageBGR, read_image_reduced, resize_to_fit

ERROR_CELL_PX = 640
GREEN, RED, YELLOW = 7, 0, 10  # color ids of `draw_boxes`; blue would vanish on water and sky


def make_prediction_grid(split: Split, predictions: Predictions, count: int) -> ImageBGR:
    """Draw up to `count` images with their detections at the confidence with the best F1."""
    matches = match_as_deployed(split, predictions, ThresholdOptions.nms)
    confidence = select_best_f1(compute_curves(split, matches, 0.05)).confidence
    indices = np.unique(np.linspace(0, len(split) - 1, count).astype(int))
    cells = [draw_detections(split, i, predictions[i], confidence) for i in indices]
    return make_image_grid(cells, [Path(split.images[i].path).name for i in indices])


def draw_detections(
    split: Split, index: int, detections: NDArray[np.float64], confidence: float
) -> ImageBGR:
    detections = detections[detections[:, SCORE_COLUMN] >= confidence]
    # The labels of later boxes have priority.
    detections = detections[detections[:, SCORE_COLUMN].argsort()]
    labels = _format_labels(split, detections)
    return _draw_cell(split, index, detections[:, :4], labels, detections[:, CLASS_COLUMN])


def draw_labels(split: Split, index: int) -> ImageBGR:
    rows = split.get_box_slice(index)
    names = [get_display_name(split.classes[i], i) for i in split.class_ids[rows]]
    return _draw_cell(split, index, split.boxes_xyxy[rows], names, split.class_ids[rows])


def make_error_grid(split: Split, images: Sequence[ImageErrors]) -> ImageBGR:
    """Draw true positives in green, false positives in red and false negatives in yellow."""
    cells, captions = [], []
    for image in images:
        false_positives, label_indices = image.false_positives, image.false_negatives
        groups = image.true_positives, false_positives, split.boxes_xyxy[label_indices]
        labels = [""] * len(image.true_positives) + _format_labels(split, false_positives)
        labels += [get_display_name(split.classes[i], i) for i in split.class_ids[label_indices]]
        boxes = np.vstack([group[:, :4] for group in groups])
        colors = np.repeat([GREEN, RED, YELLOW], [len(group) for group in groups])
        cells.append(_draw_cell(split, image.index, boxes, labels, colors, ERROR_CELL_PX))
        captions.append(
            f"{len(label_indices)} missed (yellow), {len(false_positives)} false (red): "
            f"{Path(split.images[image.index].path).name}"
        )
    return make_image_grid(cells, captions, cell_px=ERROR_CELL_PX)


def _format_labels(split: Split, detections: NDArray[np.float64]) -> list[str]:
    return [
        f"{get_display_name(split.classes[int(i)], int(i))} {score:.2f}"
        for score, i in detections[:, SCORE_COLUMN:]
    ]


def _draw_cell(
    split: Split,
    index: int,
    boxes_xyxy: NDArray[np.float64],
    labels: list[str],
    colors: ArrayLike,
    size_px: int = CELL_PX,
) -> ImageBGR:
    """Resize to the grid cell before drawing, since downscaling would blur the text."""
    record = split.images[index]
    image, _ = read_image_reduced(record.path, (size_px, size_px), apply_exif=record.apply_exif)
    image, _ = resize_to_fit(image, (size_px, size_px))
    scaled_boxes = boxes_xyxy * size_px / max(record.height, record.width)
    return draw_boxes(image, scaled_boxes, labels, colors)
