"""Verification of an export against the unfused network and YOLOX's decoding."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from loguru import logger
from numpy.typing import NDArray
from yolox.models import YOLOX

from eyolox.errors import ExportError
from eyolox.exporters.formats import InferenceFunction
from eyolox.imaging.sizes import STRIDE
from eyolox.inference.engines.protocol import Boxes
from eyolox.inference.metadata import ModelInfo

TOLERANCE = 5e-3  # relative; fp32 runtimes differ by far less, and a wrong layer by far more
_SCORE_TOLERANCE = 1e-6
_BOX_TOLERANCE_PX = 0.25


def verify_export(run: InferenceFunction, network: YOLOX, info: ModelInfo, target: Path) -> None:
    """Raise `ExportError` unless `run` matches `network`, at a second shape too if dynamic."""
    height, width = info.input_size
    shapes = [(1, height, width)] + ([(2, height + STRIDE, 3 * STRIDE)] if info.dynamic else [])
    for shape in shapes:
        images = make_probe_images(*shape)
        expected = _run_network(network, images, is_decoded=not info.raw)
        compare_outputs = _compare_grids if info.raw else _compare_boxes
        _verify_outputs(run, images, expected, compare_outputs, target)


def verify_yolox_format(
    run: InferenceFunction,
    network: YOLOX,
    info: ModelInfo,
    target: Path,
    batch_size: int = 1,
    is_decoded: bool = False,
) -> None:
    """Verify an export that has the inputs and outputs of `network` itself."""
    images = make_probe_images(batch_size, *info.input_size)
    expected = _run_network(network, images, is_decoded=is_decoded)
    images_nchw = images.transpose(0, 3, 1, 2).astype(np.float32, "C")
    _verify_outputs(run, images_nchw, expected, _compare_grids, target)


def warn_if_tiled(info: ModelInfo) -> None:
    if info.tile_scales:
        logger.warning(
            f"This model was trained on tiles at {info.tile_scales[0]:.0%} resolution. The "
            "graph takes one tile: `Detector` splits images into tiles, and other code must too."
        )


def _verify_outputs(
    run: InferenceFunction,
    images: NDArray[Any],
    expected: NDArray[Any],
    compare_outputs: Callable[..., bool],
    target: Path,
) -> None:
    try:
        if compare_outputs(run(images), expected, images.shape[1:3]):
            return
        reason = "its results differ from the checkpoint's"
    except Exception as error:  # ONNX Runtime's errors have no base class
        reason = f"it fails ({str(error).strip().splitlines()[-1]})"
    raise ExportError(
        f"{target} was not written: on an input of shape {images.shape}, {reason}. "
        "Check how torch.export captures the Exp's custom layers, or export for a fixed shape."
    )


def make_probe_images(batch_size: int, height: int, width: int) -> NDArray[np.uint8]:
    """Return smooth color gradients, which activate a network more than noise does."""
    colors = np.random.default_rng(0).integers(0, 256, (batch_size, 12, 12, 3), np.uint8)
    return np.stack([cv2.resize(grid, (width, height)) for grid in colors]).astype(np.uint8)


def _run_network(network: YOLOX, images: NDArray[np.uint8], *, is_decoded: bool) -> NDArray[Any]:
    network.head.decode_in_inference = is_decoded
    with torch.no_grad():
        return network(torch.from_numpy(images).permute(0, 3, 1, 2).float()).numpy()


def _compare_grids(outputs: list[NDArray[Any]], expected: NDArray[Any], _: object) -> bool:
    (grids,) = outputs
    return grids.shape == expected.shape and np.allclose(grids, expected, TOLERANCE, TOLERANCE)


def _compare_boxes(outputs: list[NDArray[Any]], expected: NDArray[Any], size_hw: Any) -> bool:
    """Return whether each box matches an anchor in `expected`, and the top score is present.

    The selection by NMS is not compared, because rounding decides near ties.
    """
    for image_id, anchors in enumerate(expected):
        centers, half_sizes = anchors[:, :2], anchors[:, 2:4] / 2
        boxes = np.hstack([centers - half_sizes, centers + half_sizes]).clip(0, size_hw[::-1] * 2)
        tolerances = _BOX_TOLERANCE_PX + TOLERANCE * half_sizes.max(1)
        scores = anchors[:, 4:5] * anchors[:, 5:]
        actual = Boxes(*(column[Boxes(*outputs).image_ids == image_id] for column in outputs))
        if not np.isclose(actual.scores.max(initial=0), scores.max(), TOLERANCE, _SCORE_TOLERANCE):
            return False
        for box, score, class_id, _ in zip(*actual, strict=True):
            has_same_score = np.isclose(scores[:, class_id], score, TOLERANCE, _SCORE_TOLERANCE)
            if not (has_same_score & (abs(boxes - box).max(1) <= tolerances)).any():
                return False
    return True
