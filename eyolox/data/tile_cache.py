"""A cache of large images in blocks, so that reading a tile takes constant time."""

import math
from collections.abc import Sequence
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray

from eyolox.data.dataset import ImageRecord
from eyolox.data.image_cache import ImageCache
from eyolox.imaging.images import ImageBGR
from eyolox.imaging.tiles import compute_levels

BLOCK_PX = 128
MAX_RAW_BYTES = 4 << 30  # above this, blocks are stored as JPEGs, about 6 times smaller
_JPEG_OPTIONS = [cv2.IMWRITE_JPEG_QUALITY, 95]
_JPEG_OPTIONS += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]


class TileCache(ImageCache):
    def __init__(
        self, records: Sequence[ImageRecord], tile_hw: tuple[int, int], scales: Sequence[float]
    ) -> None:
        self._tile_hw, self._scales = tile_hw, tuple(scales)
        self._layout: dict[tuple[int, int], tuple[int, tuple[int, int]]] = {}  # first block, size
        block_count = byte_count = 0
        for image_index, record in enumerate(records):
            levels = compute_levels((record.height, record.width), tile_hw, scales)
            for level_index, level in enumerate(levels):
                self._layout[image_index, level_index] = block_count, level.size_hw
                block_count += math.prod(math.ceil(length / BLOCK_PX) for length in level.size_hw)
                byte_count += 3 * math.prod(level.size_hw)
        self._is_compressed = byte_count > MAX_RAW_BYTES
        parameters = tuple(tile_hw), self._scales, self._is_compressed
        byte_count //= 4 if self._is_compressed else 1
        super().__init__(records, parameters, block_count, byte_count)

    def make_chunks(self, image: ImageBGR) -> list[NDArray[np.uint8]]:
        blocks = []
        for level in compute_levels(image.shape, self._tile_hw, self._scales):
            pixels = level.resize(image)
            for top, left in product(*(range(0, length, BLOCK_PX) for length in level.size_hw)):
                block = level.crop(pixels, top, left, (BLOCK_PX, BLOCK_PX))
                if self._is_compressed:
                    block = cv2.imencode(".jpg", block, _JPEG_OPTIONS)[1]
                blocks.append(block)
        return blocks

    def read_tile(self, image_index: int, level_index: int, top: int, left: int) -> ImageBGR:
        """Return a writable copy of the tile, clipped to the bounds of the level."""
        first_block, (height, width) = self._layout[image_index, level_index]
        bottom, right = min(top + self._tile_hw[0], height), min(left + self._tile_hw[1], width)
        rows = range(top // BLOCK_PX, math.ceil(bottom / BLOCK_PX))
        columns = range(left // BLOCK_PX, math.ceil(right / BLOCK_PX))

        def read_block(row: int, column: int) -> ImageBGR:
            chunk = self.get_chunk(first_block + row * math.ceil(width / BLOCK_PX) + column)
            if self._is_compressed:
                return np.asarray(cv2.imdecode(chunk, cv2.IMREAD_COLOR), np.uint8)
            return chunk.reshape(min(BLOCK_PX, height - row * BLOCK_PX), -1, 3)

        pixels = np.vstack([np.hstack([read_block(r, c) for c in columns]) for r in rows])
        y, x = top % BLOCK_PX, left % BLOCK_PX
        return pixels[y : y + bottom - top, x : x + right - left].copy()
