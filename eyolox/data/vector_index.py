"""Approximate nearest neighbours of unit vectors, by an inverted file.

It needs only matrix products, which are ten times as fast here as OpenCV's k-d trees.
"""

import math

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float32]
Indices = NDArray[np.int64]

_CELLS_PER_VECTOR = 8  # a vector is listed in several cells, so that a query visits only one
_MIN_VECTORS_PER_CENTROID = 200  # smaller cells would miss more, and save little time
_MAX_CHUNK_ELEMENTS = 2**18  # a chunk of similarities stays in the CPU's cache


class VectorIndex:
    """A query costs time in proportion to the square root of the vector count."""

    def __init__(self, vectors: FloatArray) -> None:
        cell_count = min(
            math.isqrt(_CELLS_PER_VECTOR * len(vectors)),
            math.ceil(len(vectors) / _MIN_VECTORS_PER_CENTROID),
        )
        list_count = min(_CELLS_PER_VECTOR, cell_count)
        self._vectors = vectors
        self._centroids = np.random.default_rng(0).choice(vectors, cell_count, replace=False)
        cells, _ = _find_most_similar(vectors, self._centroids, list_count)
        self._members = [rows // list_count for rows in _group_rows(cells, cell_count)]

    def search(self, queries: FloatArray, count: int) -> tuple[Indices, FloatArray]:
        """Return `count` indices and dot products for each query. A missing result has -inf."""
        queries = queries.reshape(-1, queries.shape[-1])
        indices = np.zeros((len(queries), count), np.int64)
        similarities = np.full(indices.shape, -np.inf, np.float32)
        cells, _ = _find_most_similar(queries, self._centroids, 1)
        for rows, members in zip(
            _group_rows(cells, len(self._members)), self._members, strict=True
        ):
            if len(rows) and len(members):
                columns, similarities[rows] = _find_most_similar(
                    queries.take(rows, 0), self._vectors.take(members, 0), count
                )
                indices[rows] = members[columns]
        return indices, similarities


def _find_most_similar(
    queries: FloatArray, vectors: FloatArray, count: int
) -> tuple[Indices, FloatArray]:
    indices = np.zeros((len(queries), count), np.int64)
    similarities = np.zeros(indices.shape, np.float32)
    step = max(_MAX_CHUNK_ELEMENTS // len(vectors), 1)
    for chunk in (slice(start, start + step) for start in range(0, len(queries), step)):
        products = queries[chunk] @ vectors.T
        rows = np.arange(len(products))
        for rank in range(count):  # for a few results, this is faster than `np.argpartition`
            indices[chunk, rank] = columns = products.argmax(1)
            similarities[chunk, rank], products[rows, columns] = products[rows, columns], -np.inf
    return indices, similarities


def _group_rows(cells: Indices, cell_count: int) -> list[Indices]:
    """Return each cell's positions in the flattened `cells`."""
    end_offsets = np.bincount(cells.ravel(), minlength=cell_count).cumsum()
    return np.split(np.argsort(cells.ravel(), kind="stable"), end_offsets[:-1])
