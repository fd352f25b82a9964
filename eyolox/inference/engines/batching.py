"""Dynamic batching of concurrent calls to a GPU engine."""

from collections.abc import Callable
from dataclasses import dataclass
from threading import Condition

import numpy as np
from numpy.typing import NDArray

from eyolox.inference.engines.protocol import Boxes, Thresholds

BatchFunction = Callable[[NDArray[np.uint8], Thresholds], Boxes]


@dataclass(eq=False)
class _Request:
    image: NDArray[np.uint8]
    thresholds: Thresholds
    result: Boxes | None = None


class Batcher:
    """Runs one batch at a time: a caller's image and the compatible ones that are already queued.

    No request waits for a batch to fill. Batch sizes are powers of two, to limit their number.
    """

    def __init__(self, max_batch_size: int) -> None:
        self._max_batch_size = max_batch_size
        self._queue: list[_Request] = []
        self._is_busy, self._condition = False, Condition()

    def submit(self, run: BatchFunction, image: NDArray[np.uint8], thresholds: Thresholds) -> Boxes:
        """Return the boxes of `image`. Storing `run`, a bound method, would create a cycle."""
        request = _Request(image, thresholds)
        while request.result is None:
            with self._condition:
                self._queue.append(request)
                self._condition.wait_for(lambda: request.result or not self._is_busy)
                batch = [] if request.result else self._dequeue_batch(request)
            if batch:
                self._run_batch(run, batch)
        return request.result

    def _dequeue_batch(self, first_request: _Request) -> list[_Request]:
        self._queue.remove(first_request)
        key = first_request.image.shape, first_request.thresholds
        candidates = [
            first_request,
            *(r for r in self._queue if (r.image.shape, r.thresholds) == key),
        ]
        batch = candidates[: 1 << min(len(candidates), self._max_batch_size).bit_length() - 1]
        self._queue = [request for request in self._queue if request not in batch]
        self._is_busy = True
        return batch

    def _run_batch(self, run: BatchFunction, batch: list[_Request]) -> None:
        try:
            boxes = run(np.concatenate([request.image for request in batch]), batch[0].thresholds)
            for index, request in enumerate(batch):
                result = Boxes(*(column[boxes.image_ids == index] for column in boxes))
                request.result = result._replace(image_ids=result.image_ids * 0)
        except Exception:  # out of memory, or an error that belongs to one of the images
            if len(batch) == 1:
                raise
            self._max_batch_size = len(batch) // 2
        finally:
            with self._condition:  # after a failure, the other requests are queued again
                self._queue[:0] = [request for request in batch[1:] if not request.result]
                self._is_busy = False
                self._condition.notify_all()
