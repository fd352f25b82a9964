"""Aligning two thumbnails, and deciding whether they show the same view."""

import math
from contextlib import suppress
from functools import cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from eyolox.data.thumbnails import THUMBNAIL_PX
from eyolox.data.vector_index import FloatArray

_MIN_DETAIL_SIMILARITY = 0.65  # unrelated photos reach about 0.5, and most copies exceed 0.8
_MIN_OVERLAP = 0.4
_COARSE_SIGMAS, _DETAIL_SIGMAS = (1.2, 4), (0.8, 2.5)
_ECC_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.003)
_AVERAGING_MATRIX = np.full((THUMBNAIL_PX, THUMBNAIL_PX), 1 / THUMBNAIL_PX, np.float32)


def is_same_view(query: FloatArray, reference: FloatArray, warp: FloatArray) -> bool:
    """Compare the details under `warp`, and if they differ, under its refinement."""
    if _has_same_detail(query, reference, warp):
        return True
    template, image = map(filter_coarse_band, (reference, query))
    with suppress(cv2.error):  # the refinement has diverged
        _, refined_warp = cv2.findTransformECC(  # type: ignore[call-overload]
            template, image, warp.copy(), cv2.MOTION_AFFINE, _ECC_CRITERIA, None, 1
        )
        return _has_same_detail(query, reference, refined_warp)
    return False


def filter_coarse_band(images: FloatArray) -> FloatArray:
    return _filter_band(images, *_COARSE_SIGMAS)


def _has_same_detail(query: FloatArray, reference: FloatArray, warp: Any) -> bool:
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    aligned_query = cv2.warpAffine(query, warp, query.shape, flags=flags, borderValue=np.nan)
    overlap_mask = ~np.isnan(aligned_query)
    if np.count_nonzero(overlap_mask) < _MIN_OVERLAP * query.size:
        return False
    details = _extract_details(np.where(overlap_mask, [aligned_query, reference], 128))
    return correlate_images(*(detail[overlap_mask] for detail in details)) > _MIN_DETAIL_SIMILARITY


def _extract_details(images: FloatArray) -> Any:
    """Equalize the local contrast, so that no single edge dominates."""
    details = _filter_band(images, *_DETAIL_SIGMAS)
    details -= _AVERAGING_MATRIX @ details + details @ _AVERAGING_MATRIX  # of columns, and of rows
    energy = _blur_image(details * details, 3)
    return details / np.sqrt(energy + 0.05 * energy.mean((1, 2), keepdims=True) + 1e-3)


def _filter_band(image: FloatArray, fine_sigma: float, coarse_sigma: float) -> FloatArray:
    return _blur_image(image, fine_sigma) - _blur_image(image, coarse_sigma)


def _blur_image(image: FloatArray, sigma: float) -> FloatArray:
    """At this size, two matrix products are faster than `cv2.GaussianBlur`."""
    return _get_blur_matrix(sigma) @ image @ _get_blur_matrix(sigma).T


@cache
def _get_blur_matrix(sigma: float) -> Any:
    return cv2.GaussianBlur(np.eye(THUMBNAIL_PX, dtype=np.float32), (1, 0), 0, sigmaY=sigma)


def correlate_images(a: NDArray[Any], b: NDArray[Any]) -> float:
    a, b = (a - a.sum() / a.size).ravel(), (b - b.sum() / b.size).ravel()
    return float(a @ b) / (math.sqrt((a @ a) * (b @ b)) or 1)
