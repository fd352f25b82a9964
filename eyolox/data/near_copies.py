"""Finding the images that show the same view: augmented copies, and adjacent video frames.

Each stage is slower than the one before, and sees fewer pairs:

1. Low-frequency features of many crops retrieve candidates from an index.
2. The candidates are ranked by their coarse correlation with the image.
3. The best are aligned with the image, and accepted if their details correlate.

Features and details ignore full rows and columns: unrelated images share padding and horizons.
"""

import hashlib
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from eyolox.data.alignment import correlate_images, filter_coarse_band, is_same_view
from eyolox.data.crop_features import (
    ORIENTATION_COUNT,
    build_crops,
    compute_features,
    get_oriented_indices,
    halve_images,
    orient_images,
)
from eyolox.data.thumbnails import Thumbnails, load_array, store_array
from eyolox.data.vector_index import FloatArray, Indices, VectorIndex

_VERSION = 2  # increment when the search returns different pairs
_MIN_FEATURE_SIMILARITY = 0.7
_MIN_COARSE_SIMILARITY = 0.35  # 90% of the unrelated candidates are below it
_MAX_FILL_VALUE = 2
_CENTER_RESULT_COUNT, _CROP_RESULT_COUNT = 5, 2  # either may include the image itself
_MAX_RANKED_COUNT, _MAX_ALIGNED_COUNT = 24, 7
_CHUNK_SIZE = 512


class NearCopy(NamedTuple):
    distance: float  # grows with the displacement, so that adjacent frames are nearest
    query_index: int
    reference_index: int


def find_near_copies(queries: Thumbnails, references: Thumbnails | None = None) -> list[NearCopy]:
    """Return a few of each query's near copies in `references`, or among the other queries."""
    is_self_search, references = references is None, queries if references is None else references
    if not (len(queries) and len(references)):
        return []
    digest = hashlib.sha256(np.array([_VERSION, len(queries), is_self_search]))
    for thumbnails in (queries, references):
        digest.update(np.ascontiguousarray(thumbnails))
    if (rows := load_array(digest.hexdigest())) is None:
        with threadpool_limits(1, "blas"):  # beside a busy process, more threads are slower
            search = _Search(references)
            rows = np.array([*search.iter_near_copies(queries, is_self_search)])
        store_array(digest.hexdigest(), rows)
    return [NearCopy(distance, int(i), int(j)) for distance, i, j in rows.tolist()]


class _Search:
    def __init__(self, references: Thumbnails) -> None:
        crops = build_crops()
        self._crops, self._references = crops, _equalize_images(references)
        self._coarse_references = np.empty(references.shape, np.int8)
        features = np.empty((len(references), ORIENTATION_COUNT, crops.bases.shape[2]), np.float32)
        for start in range(0, len(references), _CHUNK_SIZE):
            images = self._references[chunk := slice(start, start + _CHUNK_SIZE)].astype(np.float32)
            self._coarse_references[chunk] = filter_coarse_band(images).clip(-127, 127)
            small_images = halve_images(images)
            views = [orient_images(small_images, i) for i in range(ORIENTATION_COUNT)]
            features[chunk] = np.hstack([compute_features(v, crops.bases[:, :1]) for v in views])
        self._index = VectorIndex(features.reshape(-1, features.shape[2]))

    def iter_near_copies(self, queries: Thumbnails, is_self_search: bool) -> Iterator[NearCopy]:
        pairs = set()
        results = enumerate(self._iter_candidates(queries))
        for index, (query, candidates) in tqdm(
            results, "Comparing images", len(queries), leave=False, delay=1, disable=None
        ):
            if is_self_search:
                candidates = candidates[candidates[:, 0] != index]
            poses = self._rank_candidates(query, candidates[:_MAX_RANKED_COUNT])
            for reference_index, (orientation, warp) in islice(poses.items(), _MAX_ALIGNED_COUNT):
                reference = orient_images(self._references[reference_index], orientation)
                is_known = is_self_search and (reference_index, index) in pairs
                if is_known or is_same_view(query, reference.astype(np.float32, "C"), warp):
                    pairs.add((index, reference_index))
                    yield NearCopy(1 - correlate_images(query, reference), index, reference_index)

    def _iter_candidates(self, queries: Thumbnails) -> Iterator[tuple[FloatArray, Indices]]:
        """Yield each query, with rows of a reference index, its orientation and a crop index."""
        counts = [_CENTER_RESULT_COUNT] + [_CROP_RESULT_COUNT] * (len(self._crops.warps) - 1)
        crop_indices = np.repeat(np.arange(len(counts)), counts)
        for start in range(0, len(queries), _CHUNK_SIZE):
            images = _equalize_images(queries[start : start + _CHUNK_SIZE]).astype(np.float32)
            features = compute_features(halve_images(images), self._crops.bases)
            center_results = self._index.search(features[:, :1], _CENTER_RESULT_COUNT)
            crop_results = self._index.search(features[:, 1:], _CROP_RESULT_COUNT)
            results = [
                np.hstack([np.asarray(values).reshape(len(images), -1) for values in pair])
                for pair in zip(center_results, crop_results, strict=True)
            ]
            for image, rows, similarities in zip(images, *results, strict=True):
                order = np.lexsort((-similarities, crop_indices > 0))
                order = order[similarities[order] > _MIN_FEATURE_SIMILARITY]
                yield image, np.c_[*np.divmod(rows[order], ORIENTATION_COUNT), crop_indices[order]]

    def _rank_candidates(
        self, query: FloatArray, candidates: Indices
    ) -> dict[int, tuple[int, FloatArray]]:
        """Return the best orientation and warp by reference index, most similar first."""
        reference_indices, orientations, crop_indices = candidates.T
        pixel_indices = self._crops.pixel_indices[crop_indices]
        overlap_mask = (pixel_indices >= 0).astype(np.float32)
        a = filter_coarse_band(query).take(pixel_indices) * overlap_mask
        offsets = get_oriented_indices()[orientations] + reference_indices[:, None] * query.size
        b = self._coarse_references.take(offsets) * overlap_mask
        similarities = np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b)).clip(1)
        order = np.argsort(-similarities, kind="stable")
        order = order[similarities[order] > _MIN_COARSE_SIMILARITY]
        poses: dict[int, tuple[int, FloatArray]] = {}
        for reference_index, orientation, crop_index in candidates[order].tolist():
            poses.setdefault(reference_index, (orientation, self._crops.warps[crop_index]))
        return poses


def _equalize_images(thumbnails: Thumbnails) -> NDArray[Any]:
    """Undo changes of brightness, and neutralize the black fill of rotation and padding."""
    medians = np.median(thumbnails, (1, 2), keepdims=True).astype(np.uint8)
    images = np.where(thumbnails > _MAX_FILL_VALUE, thumbnails, medians)
    return np.stack([*map(cv2.equalizeHist, images)])
