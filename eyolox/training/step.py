"""The forward and backward pass of a batch: in micro-batches, and safe against fp16's overflows."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# It takes images, labels and their fraction of the batch, and returns the losses.
type PassFunction = Callable[[Tensor, Tensor, float], dict[str, Any]]

# The loss scaler skips overflowed steps, so up to this many are tolerated.
MAX_OVERFLOW_COUNT = 10
OVERFLOW_DECAY = 0.05  # subtracted from the count at each finite step
# cuDNN and cuBLAS report a failed allocation as a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|unable to find an? (valid cuDNN|engine)|_ALLOC_FAILED", re.I
)


def accumulate_gradients(
    forward_backward: PassFunction,
    images: Tensor,
    labels: Tensor,
    micro_batch_count: int,
) -> dict[str, float] | None:
    """Return the batch's mean outputs, or None if memory ran out."""
    mean_outputs: dict[str, Any] = {}
    micro_batches = (tensor.tensor_split(micro_batch_count) for tensor in (images, labels))
    try:
        for micro_images, micro_labels in zip(*micro_batches, strict=True):
            fraction = len(micro_images) / len(images)
            for name, value in forward_backward(micro_images, micro_labels, fraction).items():
                value = value.detach() if torch.is_tensor(value) else value
                mean_outputs[name] = mean_outputs.get(name, 0) + fraction * value
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
            return None
        raise
    return {name: float(value) for name, value in mean_outputs.items()}


class OverflowGuard:
    """Undoes what an overflowing forward pass does to BatchNorm's statistics."""

    def __init__(self, network: nn.Module) -> None:
        self._buffers = [buffer for buffer in network.buffers() if buffer.is_floating_point()]
        self._saved_buffers = [buffer.clone() for buffer in self._buffers]
        self._overflow_count = 0.0

    @property
    def is_persistent(self) -> bool:
        return self._overflow_count > MAX_OVERFLOW_COUNT

    def update(self, loss: float) -> None:
        """Call after each step: it backs the statistics up, or restores them."""
        is_finite = math.isfinite(loss)
        self._overflow_count = max(self._overflow_count + (-OVERFLOW_DECAY if is_finite else 1), 0)
        tensors = (
            (self._saved_buffers, self._buffers)
            if is_finite
            else (self._buffers, self._saved_buffers)
        )
        if self._buffers:
            torch._foreach_copy_(*tensors)
