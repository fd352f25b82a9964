import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from eyolox.inference.engines.batching import Batcher
from eyolox.inference.engines.protocol import Boxes, Thresholds
from eyolox.inference.engines.torch_engine import TorchEngine
from tests.inference.support import (
    RANDOM_MODEL_SIZE,
    assert_same_rows,
    build_random_network,
    make_blob_image,
)


def submit_concurrently(validate_batch, request_count, max_batch_size):
    """Return a future for each image. The first batch blocks until all other images are queued."""
    batcher, all_queued = Batcher(max_batch_size), threading.Event()

    def run_batch(images, _):
        assert all_queued.wait(10)
        validate_batch(values := images[:, 0])
        return Boxes(np.zeros((len(values), 4)), values, values * 0, np.arange(len(values)))

    with ThreadPoolExecutor(request_count) as pool:
        images = [np.array([[index]]) for index in range(request_count)]
        futures = [pool.submit(batcher.submit, run_batch, image, Thresholds()) for image in images]
        deadline = time.monotonic() + 10
        while len(batcher._queue) < request_count - 1 and time.monotonic() < deadline:
            time.sleep(0.001)
        all_queued.set()
    return futures


def test_batched_results_equal_unbatched_results():
    network, batch_sizes = build_random_network(), []
    network.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    engine = TorchEngine(network, RANDOM_MODEL_SIZE, "cpu", None, concurrency=4)
    images = [make_blob_image((96, 128 if seed % 7 else 64), seed)[None] for seed in range(32)]
    thresholds = [Thresholds(0.01, 0.65, 7 + (seed > 20)) for seed in range(32)]
    expected = [np.column_stack(b[:3]) for b in map(engine, images, thresholds, strict=True)]
    assert set(batch_sizes) == {1}
    with ThreadPoolExecutor(12) as pool:
        for boxes, rows in zip(pool.map(engine, images, thresholds), expected, strict=True):
            assert_same_rows(np.column_stack(boxes[:3]), rows)
    assert max(batch_sizes) == 4 and 3 not in batch_sizes


@pytest.mark.parametrize("invalid_index", [1, 2, 4])
def test_error_reaches_only_the_caller_of_the_invalid_image(invalid_index):
    failed_batch_sizes = []

    def validate_batch(values):
        if invalid_index in values:
            failed_batch_sizes.append(len(values))
            raise ValueError

    futures = submit_concurrently(validate_batch, request_count=5, max_batch_size=4)
    assert isinstance(futures.pop(invalid_index).exception(), ValueError)
    expected = [[index] for index in range(5) if index != invalid_index]
    assert [future.result().scores.tolist() for future in futures] == expected
    assert (failed_batch_sizes[0], failed_batch_sizes[-1]) == (4, 1)


def test_batch_size_is_halved_after_running_out_of_memory():
    batch_sizes = []

    def validate_batch(values):
        batch_sizes.append(len(values))
        if len(values) > 2:
            raise RuntimeError("out of memory")

    futures = submit_concurrently(validate_batch, request_count=17, max_batch_size=8)
    assert [future.result().scores.tolist() for future in futures] == [[i] for i in range(17)]
    assert batch_sizes[:4] == [1, 8, 4, 2] and max(batch_sizes[4:]) == 2
