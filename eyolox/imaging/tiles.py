"""Tiling of large images, for both training and inference.

A tiling is a list of scales, finest first. An object larger than the tile overlap may be
truncated in every tile of one scale, so the next coarser scale detects it.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from eyolox.imaging.images import ImageBGR
from eyolox.imaging.sizes import compute_resize_ratio

OVERLAP = 0.2  # of a tile's side
MAX_OBJECT_FRACTION = 0.8 * OVERLAP  # of a tile; smaller objects are untruncated in some tile
MAX_SCALE_STEP = 2  # at inference; at 4, mid-size objects are truncated or too small to classify
FULL_IMAGE_SCALE = 0.0  # selects the scale at which the image fits one tile


class Level(NamedTuple):
    """An image at one scale."""

    scale: float
    size_hw: tuple[int, int]
    min_object_size: float  # in image pixels; smaller objects belong to finer levels

    def resize(self, image: ImageBGR) -> ImageBGR:
        if self.size_hw == image.shape[:2]:
            return image
        method = cv2.INTER_AREA if self.scale < 1 else cv2.INTER_LINEAR
        return np.asarray(cv2.resize(image, self.size_hw[::-1], interpolation=method), np.uint8)

    def crop(self, image: ImageBGR, top: int, left: int, tile_hw: tuple[int, int]) -> ImageBGR:
        """Return a view of one tile. `image` is resized first, unless it already has `size_hw`."""
        return self.resize(image)[top : top + tile_hw[0], left : left + tile_hw[1]]

    def list_tile_origins(self, tile_hw: tuple[int, int]) -> list[tuple[int, ...]]:
        """Return the (top, left) of evenly spaced tiles that overlap by at least `OVERLAP`."""
        axis_offsets = []
        for length, tile_length in zip(self.size_hw, tile_hw, strict=True):
            max_offset = max(length - tile_length, 0)
            step_count = math.ceil(max_offset / int(tile_length * (1 - OVERLAP)))
            axis_offsets.append(np.linspace(0, max_offset, step_count + 1).astype(int).tolist())
        return list(product(*axis_offsets))


def compute_levels(
    image_hw: tuple[int, ...], tile_hw: tuple[int, int], scales: Sequence[float]
) -> list[Level]:
    """Return the levels, finest first. No scale is below that at which the image fits one tile."""
    levels, min_object_size = [], 0.0
    min_scale = compute_resize_ratio(image_hw, tile_hw)
    for scale in sorted({max(scale, min_scale) for scale in scales}, reverse=True):
        height, width = (max(round(length * scale), 1) for length in image_hw[:2])
        levels.append(Level(scale, (height, width), min_object_size))
        min_object_size = MAX_OBJECT_FRACTION * min(tile_hw) / scale
    return levels


def compute_inference_levels(
    image_hw: tuple[int, ...], tile_hw: tuple[int, int], scales: Sequence[float]
) -> list[Level]:
    """Return the levels of `scales`, and more in steps of `MAX_SCALE_STEP` to the full image."""
    finest_level, *levels = compute_levels(image_hw, tile_hw, (*scales, FULL_IMAGE_SCALE))
    all_scales = [finest_level.scale]
    for level in levels:
        while all_scales[-1] > MAX_SCALE_STEP * level.scale:
            all_scales.append(all_scales[-1] / MAX_SCALE_STEP)
        all_scales.append(level.scale)
    return compute_levels(image_hw, tile_hw, all_scales)


def count_tiles(
    image_hw: tuple[int, ...], tile_hw: tuple[int, int], scales: Sequence[float]
) -> int:
    """Return the number of tiles that inference takes."""
    levels = compute_inference_levels(image_hw, tile_hw, scales)
    return sum(len(level.list_tile_origins(tile_hw)) for level in levels)
