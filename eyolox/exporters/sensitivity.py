"""Sensitivity of the detections to the INT8 quantization of each convolution."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from eyolox.inference.engines.graph import DetectionGraph

# The squared error, relative to the squared scores, that all quantized layers may cause.
ERROR_BUDGETS = (0.01, 0.003, 0.001)
PROBE_IMAGE_COUNT = 24


def iter_float_layer_sets(
    network: nn.Module, batches: Sequence[NDArray[np.uint8]]
) -> Iterator[set[str]]:
    """Yield growing sets of the layers to keep in floating point, as weight names."""
    graph = DetectionGraph(network)
    layers = {f"{n}.weight": m for n, m in graph.named_modules() if isinstance(m, nn.Conv2d)}
    # In INT8, depthwise layers lose most accuracy and are no faster. Predictions are decoded.
    excluded_names = {
        n for n, m in layers.items() if 1 < m.groups == m.in_channels or "_preds." in n
    }
    eligible_layers = {name: layer for name, layer in layers.items() if name not in excluded_names}
    probe_batches = batches[:: math.ceil(len(batches) / PROBE_IMAGE_COUNT)]
    errors = _estimate_errors(graph.raw, eligible_layers, probe_batches)
    names = sorted(errors, key=errors.__getitem__)
    cumulative_errors = np.cumsum([errors[name] for name in names])
    for count in dict.fromkeys(cumulative_errors.searchsorted(ERROR_BUDGETS).tolist()):
        yield excluded_names | set(names[max(count, 1) :])


def _estimate_errors(
    graph: nn.Module, layers: dict[str, nn.Conv2d], batches: Sequence[NDArray[np.uint8]]
) -> dict[str, float]:
    """Return the output error from quantizing each layer alone, in the unit of `ERROR_BUDGETS`.

    A layer's quantization error, times a gate of zero, is added to its output. The gate's gradient
    is the first-order effect of that error, so one backward pass per image measures every layer.
    """
    ranges = {name: torch.zeros(2) for name in layers}
    gates = torch.zeros(len(layers), requires_grad=True)

    def inject_error(name: str, layer: nn.Conv2d, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            error = _run_quantized(layer, inputs[0].detach(), ranges[name]) - output.detach()
            return output + gates[list(layers).index(name)] * error
        ranges[name] += torch.stack(inputs[0].aminmax()) / len(batches)  # the mean, as in NNCF
        return output

    for name, layer in layers.items():
        layer.register_forward_hook(partial(inject_error, name))
    with torch.no_grad():
        for batch in batches:
            graph(torch.from_numpy(batch))
    errors, signal_energy, generator = (
        torch.zeros(len(layers)),
        1e-12,
        torch.Generator().manual_seed(0),
    )
    for batch in batches:
        outputs = _weight_outputs(graph(torch.from_numpy(batch)))
        # The squared effect along a random direction is, on average, that summed over all outputs.
        direction = torch.randn(outputs.shape, generator=generator).sign()
        errors += torch.autograd.grad(outputs, gates, direction)[0] ** 2
        signal_energy += outputs[..., 0].detach().square().sum().item()
    return dict(zip(layers, (errors / signal_energy).tolist(), strict=True))


def _weight_outputs(raw: Tensor) -> Tensor:
    """Return each anchor's score, and its box weighted by that score."""
    scores = raw[..., 4:5] * raw[..., 5:].amax(2, keepdim=True)
    centers = raw[..., :2] / raw[..., 2:4].detach().exp().clamp(min=1)  # in box sizes
    return torch.cat([scores, scores.detach() * torch.cat([centers, raw[..., 2:4]], 2)], 2)


def _run_quantized(layer: nn.Conv2d, x: Tensor, input_range: Tensor) -> Tensor:
    weight, max_magnitude = layer.weight, layer.weight.abs().amax((1, 2, 3), keepdim=True)
    x, weight = (
        _fake_quantize(x, *input_range),
        _fake_quantize(weight, -max_magnitude, max_magnitude),
    )
    return layer._conv_forward(x, weight, layer.bias)


def _fake_quantize(values: Tensor, lower_bound: Tensor, upper_bound: Tensor) -> Tensor:
    step = ((upper_bound - lower_bound) / 255).clamp(min=1e-12)
    return (values.clamp(lower_bound, upper_bound) / step).round() * step
