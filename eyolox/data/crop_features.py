"""Low-frequency features of a thumbnail's crops and orientations, for retrieval."""

from functools import cache
from itertools import product
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from eyolox.data.thumbnails import THUMBNAIL_PX
from eyolox.data.vector_index import FloatArray, Indices

ORIENTATION_COUNT = 8  # quarter turns, with and without mirroring
_FREQUENCIES = np.arange(1, 7)  # of the DCT, on each axis
_CENTER_SIZE = 0.66  # the side of the indexed crop, as a fraction of the image's
_POSITION_COUNTS = {0.5: 5, 0.58: 5, 0.66: 5, 0.75: 5, 0.85: 3, 0.94: 3}  # by crop size, per axis
_MAX_OFFSET = 0.13
_ANGLES_DEGREES = (-30, -20, -10, 10, 20, 30)
_PIXEL_INDICES = np.arange(THUMBNAIL_PX**2).reshape(THUMBNAIL_PX, THUMBNAIL_PX)


class Crops(NamedTuple):
    """The crops of a query that are looked up. The first is also the one that is indexed."""

    warps: FloatArray  # (crop, 2, 3): from the pixels of a reference to those of the query
    bases: FloatArray  # (pixel at half resolution, crop, feature)
    pixel_indices: Indices  # (crop, pixel at half resolution): the warp as a table; -1 is outside


def halve_images(images: NDArray[Any]) -> NDArray[Any]:
    """Sum each block of 2×2 pixels."""
    rows = images[..., ::2, :] + images[..., 1::2, :]
    return rows[..., ::2] + rows[..., 1::2]


def orient_images(images: NDArray[Any], orientation: int) -> NDArray[Any]:
    return np.rot90(images.mT if orientation >= 4 else images, orientation, (-2, -1))


@cache
def get_oriented_indices() -> Indices:
    views = [orient_images(_PIXEL_INDICES, i) for i in range(ORIENTATION_COUNT)]
    return np.stack([view[::2, ::2].ravel() for view in views])


@cache
def build_crops() -> Crops:
    poses = [(_CENTER_SIZE, angle, 0.0, 0.0) for angle in (0, *_ANGLES_DEGREES)]
    for size, count in _POSITION_COUNTS.items():
        offsets = np.linspace(-1, 1, count) * min((1 - size) / 2, _MAX_OFFSET)
        poses += [(size, 0, x, y) for x, y in product(offsets, repeat=2)]
    crops = [_build_crop(*pose) for pose in dict.fromkeys(poses)]
    warps, bases, pixel_indices = zip(*crops, strict=True)
    return Crops(np.stack(warps), np.stack(bases, 1), np.stack(pixel_indices))


def _build_crop(size: float, angle: float, *offset_xy: float) -> tuple[Any, Any, Any]:
    center, (ys, xs) = (THUMBNAIL_PX - 1) / 2, np.indices(_PIXEL_INDICES.shape).reshape(2, -1)
    warp = cv2.getRotationMatrix2D((center, center), angle, size / _CENTER_SIZE)
    warp[:, 2] += np.multiply(offset_xy, THUMBNAIL_PX)
    indexed_xy = cv2.invertAffineTransform(warp) @ [xs, ys, np.ones_like(xs)]
    crop_xy = (indexed_xy - center) / (_CENTER_SIZE * THUMBNAIL_PX) + 0.5  # from 0 to 1
    coverage = ((0.5 - abs(crop_xy - 0.5)) * size * THUMBNAIL_PX + 0.5).clip(0, 1).prod(0)
    x_waves, y_waves = np.cos(np.pi * _FREQUENCIES[:, None] * crop_xy[:, None])
    weights = np.sqrt(np.hypot.outer(_FREQUENCIES, _FREQUENCIES))  # or the lowest would dominate
    basis = (y_waves[:, None] * x_waves * weights[..., None]).reshape(-1, len(coverage))
    basis = (basis - np.average(basis, 1, coverage, keepdims=True)) * coverage
    basis = halve_images(basis.reshape(-1, *_PIXEL_INDICES.shape)).reshape(len(basis), -1).T / 4
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    indices = cv2.warpAffine(
        _PIXEL_INDICES.astype(np.int16), warp, _PIXEL_INDICES.shape, flags=flags, borderValue=-1
    )
    return warp.astype(np.float32), basis.astype(np.float32), indices[::2, ::2].ravel().astype(int)


def compute_features(small_images: FloatArray, bases: FloatArray) -> FloatArray:
    """Return (image, crop, feature) unit vectors."""
    features = np.tensordot(small_images.reshape(len(small_images), -1), bases, 1)
    return features / np.sqrt(np.vecdot(features, features)).clip(1)[..., None]
