import numpy as np
import pytest

from eyolox.data.vector_index import VectorIndex


def normalize_rows(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize("vector_count", [3, 150, 20_000])
def test_search_finds_the_source_of_a_noisy_vector(vector_count):
    rng = np.random.default_rng(vector_count)
    vectors = normalize_rows(rng.normal(size=(vector_count, 36)))
    expected = rng.integers(vector_count, size=500)
    queries = normalize_rows(vectors[expected] + rng.normal(0, 0.05, (500, 36)))
    indices, similarities = VectorIndex(vectors).search(queries, 2)
    assert np.mean(indices[:, 0] == expected) > 0.98
    assert np.all(indices[:, 0] != indices[:, 1])
    assert similarities == pytest.approx(np.vecdot(vectors[indices], queries[:, None]), abs=1e-5)


def test_missing_results_have_no_similarity():
    vectors = np.eye(2, dtype=np.float32)
    assert VectorIndex(vectors).search(vectors[:1], 3)[1].tolist() == [[1, 0, -np.inf]]
