"""Random training tiles from large images, most of them around an object."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from eyolox.data.dataset import Split
from eyolox.data.tile_cache import TileCache
from eyolox.imaging.images import ImageBGR, read_image
from eyolox.imaging.sizes import FINEST_STRIDE
from eyolox.imaging.tiles import Level, compute_levels

RANDOM_TILE_FRACTION = 0.25  # placed uniformly, so that the model learns the background
MIN_VISIBLE_FRACTION = 0.3  # of a box's area; a box with less in the tile is dropped


def count_tiles_per_epoch(
    split: Split, tile_hw: tuple[int, int], scales: Sequence[float]
) -> list[int]:
    """Return each image's tile count at `scales`, limited to its box count plus one."""
    pyramids = (compute_levels((i.height, i.width), tile_hw, scales) for i in split.images)
    return [
        min(sum(len(level.list_tile_origins(tile_hw)) for level in pyramid), int(box_count) + 1)
        for pyramid, box_count in zip(pyramids, np.diff(split.offsets), strict=True)
    ]


class TileSampler:
    """Uses numpy's global generator, which the data loader seeds for each step."""

    def __init__(
        self, split: Split, tile_hw: tuple[int, int], scales: Sequence[float], cache: bool
    ) -> None:
        self._images, self._tile_hw, self._scales = split.images, tile_hw, scales
        self._cache = TileCache(split.images, tile_hw, scales) if cache else None

    def sample_tile(
        self, index: int, labels: NDArray[np.float64]
    ) -> tuple[ImageBGR, NDArray[np.float64]]:
        """Return a tile of image `index`, with its `labels`: rows of x1, y1, x2, y2, class."""
        record = self._images[index]
        pyramid = compute_levels((record.height, record.width), self._tile_hw, self._scales)
        if len(labels) and np.random.random() >= RANDOM_TILE_FRACTION:
            box = labels[np.random.choice(len(labels), p=_compute_box_probabilities(labels)), :4]
            level_index = np.random.choice(self._find_levels(box, pyramid))
        else:
            box, level_index = None, np.random.randint(len(pyramid))
        level = pyramid[level_index]
        level_scale_factors = np.divide(level.size_hw[::-1] * 2, (record.width, record.height) * 2)
        left, top = self._sample_origin(level, None if box is None else box * level_scale_factors)

        if self._cache is not None:
            pixels = self._cache.read_tile(index, level_index, top, left)
        else:
            pixels = read_image(record.path, apply_exif=record.apply_exif)
            pixels = level.crop(pixels, top, left, self._tile_hw).copy()
        boxes = labels[:, :4] * level_scale_factors - [left, top] * 2
        clipped_boxes = boxes.clip(0, pixels.shape[1::-1] * 2)
        size_wh, clipped_wh = (
            boxes[:, 2:] - boxes[:, :2],
            clipped_boxes[:, 2:] - clipped_boxes[:, :2],
        )
        # Sub-stride boxes that belong to a finer level would be label noise at this one.
        min_size = level.min_object_size * level.scale
        is_target = (size_wh.min(1) >= FINEST_STRIDE) | (size_wh.max(1) > min_size)
        keep_mask = is_target & (clipped_wh.prod(1) >= MIN_VISIBLE_FRACTION * size_wh.prod(1))
        return pixels, np.column_stack([clipped_boxes, labels[:, 4]])[keep_mask]

    def _find_levels(self, box: NDArray[np.float64], pyramid: list[Level]) -> list[int]:
        """Return the levels at which inference reports `box` and a tile can contain it."""
        size_wh = box[2:] - box[:2]
        return [
            level_index
            for level_index, level in enumerate(pyramid)
            if size_wh.max() > level.min_object_size
            and (size_wh * level.scale <= self._tile_hw[::-1]).all()
        ] or [len(pyramid) - 1]

    def _sample_origin(self, level: Level, box: NDArray[np.float64] | None) -> list[int]:
        """Return the (left, top) of a random tile that contains `box`, unless that is None."""
        tile, size = np.array(self._tile_hw[::-1]), np.array(level.size_hw[::-1])
        # Sample beyond the edges and clip, so that border pixels are not under-sampled.
        bounds = (-tile / 2, size - tile / 2) if box is None else (box[2:] - tile, box[:2])
        origin = np.random.uniform(*np.sort(bounds, axis=0))
        return np.round(origin).clip(0, np.maximum(size - tile, 0)).astype(int).tolist()


def _compute_box_probabilities(labels: NDArray[np.float64]) -> NDArray[np.float64]:
    """Weight each box by the inverse square root of its class's count in the image."""
    class_ids = labels[:, 4].astype(int)
    weights = np.bincount(class_ids)[class_ids] ** -0.5
    return weights / weights.sum()
