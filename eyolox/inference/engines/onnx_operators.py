"""The operations for which an export needs other ONNX operators than torch would write."""

# mypy: disable-error-code="arg-type, assignment, operator, type-var"
# ONNX Script converts Python values to tensors, which its annotations do not express.

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from onnxscript import FLOAT, script
from onnxscript import opset18 as op
from torch import Tensor, nn
from yolox.models.network_blocks import BaseConv

from eyolox.inference.engines.graph import non_max_suppression
from eyolox.models.attention import FocusAttention, attend

# A runtime may hold every query-key score at once. Taking the queries a block at a time keeps its
# memory linear in the pixels. One block holds all queries of inputs up to 704×704.
QUERIES_PER_BLOCK = 2048


def prepare_layers(module: nn.Module, *, is_size_unbounded: bool) -> None:
    """Make the layers of `module` call these operations. It can then only be exported."""
    for layer in module.modules():
        if isinstance(layer, FocusAttention):  # few runtimes have torch's fused kernel
            function = _attend_in_loop if is_size_unbounded else _attend_in_blocks
            vars(layer)["attend"] = partial(function, scale=layer.scale)
        elif type(layer) is BaseConv and _is_fused_conv_silu(layer):
            vars(layer)["forward"] = partial(_call_conv_silu, layer.conv)
        elif isinstance(layer, nn.SiLU | nn.ReLU | nn.LeakyReLU):
            layer.inplace = False  # torch takes longer to capture in-place operations


def _is_fused_conv_silu(layer: BaseConv) -> bool:
    types = [type(child) for child in layer.children()]
    is_fused = types == [nn.Conv2d, nn.Identity, nn.SiLU] and layer.conv.bias is not None
    return is_fused and layer.conv.padding_mode == "zeros" and isinstance(layer.conv.padding, tuple)


# Most layers have this type. As one operation with a simple shape function, they take torch
# less time to capture.
torch.library.define(
    "eyolox::conv_silu",
    "(Tensor x, Tensor weight, Tensor bias, int[] stride, int[] padding, int[] dilation, "
    "int groups) -> Tensor",
)


def _call_conv_silu(conv: nn.Conv2d, x: Tensor) -> Tensor:
    attributes = conv.stride, conv.padding, conv.dilation, conv.groups
    return torch.ops.eyolox.conv_silu(x, conv.weight, conv.bias, *attributes)


@torch.library.register_fake("eyolox::conv_silu")
def _make_conv_output(x: Tensor, weight: Tensor, bias: Tensor, *attributes: Any) -> Tensor:
    axes = zip(x.shape[2:], weight.shape[2:], *attributes[:3], strict=True)
    size_hw = [(size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in axes]
    return x.new_empty(x.shape[0], weight.shape[0], *size_hw)


def _translate_conv_silu(
    x: Any,
    weight: Any,
    bias: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Any:
    attributes: Any = {"strides": stride, "pads": [*padding, *padding], "dilations": dilation}
    y = op.Conv(x, weight, bias, group=groups, kernel_shape=weight.shape[2:], **attributes)
    return op.Mul(y, op.Sigmoid(y))


def _attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Use as many blocks as the example input needs."""
    count = query.shape[2]
    block_count = next(n for n in itertools.count(1) if count <= n * QUERIES_PER_BLOCK)
    if block_count == 1:
        return attend(query, key, value, scale)
    bounds = itertools.pairwise(i * count // block_count for i in range(block_count + 1))
    return torch.cat([attend(query[:, :, a:b], key, value, scale) for a, b in bounds], 2)


_attend_in_loop = torch.library.custom_op("eyolox::attend_in_loop", attend, mutates_args=())
_attend_in_loop.register_fake(lambda query, key, value, scale: value.new_empty(value.shape))


@script(default_opset=op)
def _translate_attend_in_loop(query: FLOAT, key: FLOAT, value: FLOAT, scale: float) -> FLOAT:
    step = op.Constant(value_ints=[QUERIES_PER_BLOCK])
    block_count = op.Squeeze((op.Shape(query, start=2, end=3) + step - 1) / step)
    scaled_query = query * scale
    transposed_key = op.Transpose(key, perm=[0, 1, 3, 2])
    output = op.Slice(value, [0], [1], [2])  # dropped below: OpenVINO mishandles empty tensors
    for block in range(block_count):
        start = block * step
        scores = op.MatMul(op.Slice(scaled_query, start, start + step, [2]), transposed_key)
        output = op.Concat(output, op.MatMul(op.Softmax(scores, axis=3), value), axis=2)
    return op.Slice(output, [1], [9223372036854775807], [2])


# torchvision's operator would be exported with fixed thresholds.
exported_nms = torch.library.custom_op("eyolox::nms", non_max_suppression, mutates_args=())


@exported_nms.register_fake
def _make_nms_output(boxes: Tensor, *_: Tensor) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), 3, dtype=torch.int64)


def _translate_nms(boxes: Any, scores: Any, conf: Any, iou: Any, max_detections: Any) -> Any:
    return op.NonMaxSuppression(boxes, scores, max_detections, iou, conf)


def _translate_amax(x: Any, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    """Reduce one axis at a time, since pnnx cannot convert a maximum over several."""
    axes = [axis % len(x.shape) for axis in dim or range(len(x.shape))]
    for axis in sorted(axes, reverse=True):
        x = op.ReduceMax(x, op.Constant(value_ints=[axis]), keepdims=keepdim)
    return x


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.eyolox.conv_silu.default: _translate_conv_silu,
    torch.ops.eyolox.attend_in_loop.default: _translate_attend_in_loop,
    torch.ops.eyolox.nms.default: _translate_nms,
    torch.ops.aten.amax.default: _translate_amax,
}
