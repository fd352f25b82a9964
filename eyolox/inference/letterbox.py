"""Resizing and padding an image to the input size, and mapping boxes back to the image."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from eyolox.imaging.images import ImageBGR, downscale_to_fit
from eyolox.imaging.sizes import compute_resize_ratio, compute_resized_shape, round_size
from eyolox.inference.engines.protocol import Engine, Thresholds

PADDING_VALUE = 114

DetectionArray = NDArray[np.float32]  # x1, y1, x2, y2, score, class
LimitHandler = Callable[[int, float], None]  # takes `max_detections` and the lowest kept score


def letterbox(
    image: ImageBGR, full_hw: tuple[int, int], size_hw: tuple[int, int], *, pad_to_stride: bool
) -> ImageBGR:
    """Scale to fit `size_hw`, and pad below and to the right, as in YOLOX training.

    `pad_to_stride` pads only to the next multiple of 32. `full_hw` is the image's size before
    any reduced decoding.
    """
    height, width = compute_resized_shape(full_hw, size_hw)
    canvas_hw = round_size((height, width)) if pad_to_stride else size_hw
    canvas = np.full((*canvas_hw, 3), PADDING_VALUE, np.uint8)
    canvas[:height, :width] = downscale_to_fit(image, size_hw, full_hw)
    return canvas


def map_boxes_to_image(
    boxes_xyxy: NDArray[np.float32], full_hw: tuple[int, int], size_hw: tuple[int, int]
) -> NDArray[np.float32]:
    """Undo `letterbox`, and clip."""
    limits = np.array(full_hw[::-1] * 2, np.float32)
    return (boxes_xyxy / np.float32(compute_resize_ratio(full_hw, size_hw))).clip(0, limits)


def detect_full_image(
    engine: Engine,
    thresholds: Thresholds,
    size_hw: tuple[int, int],
    image: ImageBGR,
    full_hw: tuple[int, int] | None = None,
    on_limit: LimitHandler | None = None,
) -> DetectionArray:
    """Return the detections in `image` by descending score, clipped, in pixels of `full_hw`."""
    full_hw = full_hw or (image.shape[0], image.shape[1])
    padded_image = letterbox(image, full_hw, size_hw, pad_to_stride=engine.supports_dynamic_shapes)
    detections = engine(padded_image[None], thresholds)
    if on_limit and len(detections.scores) == thresholds.max_detections:
        on_limit(thresholds.max_detections, float(detections.scores.min()))
    boxes = map_boxes_to_image(detections.boxes, full_hw, size_hw)
    rows = np.column_stack([boxes, detections.scores, detections.class_ids.astype(np.float32)])
    return rows[(boxes[:, 2:] > boxes[:, :2]).all(1)]  # drop boxes that lie in the padding
