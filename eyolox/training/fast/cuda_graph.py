"""Replaying the forward and backward pass from a CUDA graph, without a launch for each kernel."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from eyolox.training.step import PassFunction

WARM_UP_STEP_COUNT = 2  # cuDNN selects its kernels in these, which a capture cannot do


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    images: Tensor
    labels: Tensor
    outputs: dict[str, Tensor]
    gradients: list[Tensor | None]


class GraphedPass:
    """Wraps a pass over whole batches. It holds one graph, and replaces it when a shape changes."""

    def __init__(self, run_pass: PassFunction, parameters: Iterable[nn.Parameter]) -> None:
        self._run_pass, self._parameters = run_pass, list(parameters)
        self._capture: _Capture | None = None
        self._image_shape, self._box_capacity, self._eager_step_count = torch.Size(), 1, 0

    def release(self) -> None:
        """Free the graph's memory. Also call this after a change to what the pass computes."""
        self._capture, self._eager_step_count = None, 0

    def __call__(self, images: Tensor, labels: Tensor, loss_fraction: float) -> dict[str, Any]:
        if images.shape != self._image_shape or labels.shape[1] > self._box_capacity:
            self.release()
            self._image_shape = images.shape
            self._box_capacity = max(self._box_capacity, 1 << (labels.shape[1] - 1).bit_length())
        labels = nn.functional.pad(labels, (0, 0, 0, self._box_capacity - labels.shape[1]))
        if loss_fraction < 1 or self._eager_step_count < WARM_UP_STEP_COUNT:
            self._capture, self._eager_step_count = None, self._eager_step_count + 1
            return self._run_pass(images, labels, loss_fraction)
        self._capture = capture = self._capture or self._capture_pass(images, labels)
        capture.images.copy_(images)
        capture.labels.copy_(labels)
        capture.graph.replay()
        for parameter, gradient in zip(self._parameters, capture.gradients, strict=True):
            parameter.grad = gradient
        return capture.outputs

    def _capture_pass(self, images: Tensor, labels: Tensor) -> _Capture:
        graph, images, labels = torch.cuda.CUDAGraph(), images.clone(), labels.clone()
        # The loader's thread pins memory meanwhile, which the default mode forbids.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            outputs = {k: v.detach() for k, v in self._run_pass(images, labels, 1.0).items()}
        return _Capture(graph, images, labels, outputs, [p.grad for p in self._parameters])
