"""Estimation of accumulation steps on a CPU, where the OOM killer prevents a retry."""

import math
from copy import deepcopy

import torch
from torch import Tensor, nn

from eyolox.resource_limits import get_available_memory

_PROBE_SIZE = 128
_OVERHEAD_FACTOR = 1.6  # for gradients and the allocator's slack, beside the saved tensors
_USABLE_FRACTION = 0.7


def estimate_accumulation_steps(
    network: nn.Module, image_count: int, max_hw: tuple[int, int]
) -> int:
    required_bytes = (
        _OVERHEAD_FACTOR * image_count * math.prod(max_hw) * _measure_bytes_per_pixel(network)
    )
    return math.ceil(required_bytes / (_USABLE_FRACTION * get_available_memory()))


def _measure_bytes_per_pixel(network: nn.Module) -> float:
    """Measure the activations that a forward pass saves for the backward pass."""
    network_copy = deepcopy(network).eval()
    weight_addresses = {parameter.data_ptr() for parameter in network_copy.parameters()}
    saved_tensors: dict[int, Tensor] = {}

    def record_tensor(tensor: Tensor) -> Tensor:
        return saved_tensors.setdefault(tensor.data_ptr(), tensor)

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        network_copy(torch.zeros(1, 3, _PROBE_SIZE, _PROBE_SIZE))
    total_bytes = sum(
        saved_tensors[address].nbytes for address in saved_tensors.keys() - weight_addresses
    )
    return max(total_bytes, 1) / _PROBE_SIZE**2
