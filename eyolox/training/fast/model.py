"""`--fast`: the same model and losses, in half precision, channels-last, with batched SimOTA."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from yolox.models import YOLOX, YOLOXHead, yolo_head
from yolox.models.network_blocks import DWConv

from eyolox.inference.metadata import has_only_known_layers
from eyolox.models.attention import FocusAttention
from eyolox.models.fusion import fuse
from eyolox.training.fast.attention import attend_blockwise
from eyolox.training.fast.loss import compute_head_outputs, compute_losses, get_anchors

_HEAD_METHODS = (
    "forward",
    "get_output_and_grid",
    "get_losses",
    "get_l1_target",
    "get_assignments",
    "get_in_boxes_info",
    "dynamic_k_matching",
)
_HEAD_GLOBALS = {"bboxes_iou": "yolox.utils.boxes", "meshgrid": "yolox.utils.compat"}
_LOSS_CLASSES = {
    "iou_loss": "yolox.models.losses.IOUloss",
    "l1_loss": "torch.nn.modules.loss.L1Loss",
    "bcewithlog_loss": "torch.nn.modules.loss.BCEWithLogitsLoss",
}
_LOSS_SETTINGS = {"reduction": "none", "loss_type": "iou", "weight": None, "pos_weight": None}


def supports_fast(network: YOLOX) -> bool:
    """Return whether all code that `FastModel` bypasses or calls differently is upstream's."""
    return (
        _is_unmodified(network, "yolox.models.yolox.YOLOX")
        and _is_unmodified(network.head, "yolox.models.yolo_head.YOLOXHead", _HEAD_METHODS)
        and network.head.n_anchors == 1
        and all(
            _get_origin(getattr(yolo_head, name)) == f"{module}.{name}"
            for name, module in _HEAD_GLOBALS.items()
        )
        and all(_is_default_loss(network.head, name) for name in _LOSS_CLASSES)
    )


def _is_default_loss(head: YOLOXHead, name: str) -> bool:
    loss = getattr(head, name, None)
    return (
        f"{type(loss).__module__}.{type(loss).__qualname__}" == _LOSS_CLASSES[name]
        and _is_unmodified(loss, _LOSS_CLASSES[name])
        and all(
            getattr(loss, key, default_value) == default_value
            for key, default_value in _LOSS_SETTINGS.items()
        )
    )


def has_hooks(module: nn.Module) -> bool:
    forward_hooks = module._forward_hooks or module._forward_pre_hooks
    return bool(forward_hooks or module._backward_hooks or module._backward_pre_hooks)


def _is_unmodified(module: Any, class_name: str, methods: Sequence[str] = ("forward",)) -> bool:
    """Return whether `module` has no hooks, and its `methods` are defined in `class_name`."""
    return (
        type(module).__call__ is nn.Module.__call__
        and not has_hooks(module)
        and vars(module).keys().isdisjoint(methods)
        and all(
            _get_origin(getattr(type(module), name, None)) == f"{class_name}.{name}"
            for name in methods
        )
    )


def _get_origin(function: object) -> str | None:
    """Return the qualified name of a function's code, which `functools.wraps` does not copy.

    Comparing identities would miss a monkeypatch that was applied before this module's import.
    """
    if not isinstance(function, FunctionType):
        return None
    module = function.__globals__.get("__name__")
    if module == "torch.utils._contextlib":  # the wrapper of `@torch.no_grad()`
        return _get_origin(vars(function).get("__wrapped__"))
    return f"{module}.{function.__code__.co_qualname}"


def select_compute_dtype(device: torch.device) -> torch.dtype:
    """Return bf16 if the hardware supports it, else fp16 on a GPU and fp32 on a CPU."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if is_native else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


@contextmanager
def _autocast_except_layers(
    device: str, dtype: torch.dtype, fp32_layers: list[nn.Module]
) -> Iterator[None]:
    def disable_autocast(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        torch.set_autocast_enabled(device, False)
        return inputs[0].float()

    def enable_autocast(*_: object) -> None:
        torch.set_autocast_enabled(device, True)

    is_enabled = dtype != torch.float32
    with torch.autocast(device, dtype, is_enabled), ExitStack() as hooks:
        for layer in fp32_layers if is_enabled else ():
            hooks.enter_context(layer.register_forward_pre_hook(disable_autocast))
            hooks.enter_context(layer.register_forward_hook(enable_autocast))
        yield


@contextmanager
def _disable_inplace(activations: list[nn.SiLU]) -> Iterator[None]:
    """An in-place activation would first copy its input for the backward pass."""
    for layer in activations:
        layer.inplace = False
    try:
        yield
    finally:
        for layer in activations:
            layer.inplace = True


@contextmanager
def _substitute_modules(substitutes: dict[nn.Module, nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for module, substitute in substitutes.items():
            vars(module)["forward"] = substitute.forward
            stack.callback(delattr, module, "forward")
        yield


class FastModel(nn.Module):
    """Wraps a `YOLOX`, and replaces its forward pass in training."""

    def __init__(self, network: YOLOX, dtype: torch.dtype) -> None:
        super().__init__()
        self.network = network.to(memory_format=torch.channels_last)
        self.dtype, self._fused_stages = dtype, dict[nn.Module, nn.Module]()
        # A depthwise layer's output varies little about a large mean, and BatchNorm magnifies its
        # rounding. Such layers gain little speed from half precision anyway.
        self.fp32_layers = [layer for layer in network.modules() if isinstance(layer, DWConv)]
        self.activations = [m for m in network.modules() if isinstance(m, nn.SiLU) and m.inplace]
        if dtype == torch.bfloat16 and next(network.parameters()).is_cpu:
            for layer in network.modules():
                if type(layer) is FocusAttention:
                    vars(layer)["attend"] = partial(attend_blockwise, scale=layer.scale)

    def fuse_frozen_stage(self, stage: nn.Module) -> None:
        """From now on, steps run a copy of `stage` with its BatchNorm folded."""
        if has_only_known_layers(stage):
            self._fused_stages[stage] = fused_stage = fuse(deepcopy(stage)).requires_grad_(False)
            self.fp32_layers += [m for m in fused_stage.modules() if isinstance(m, DWConv)]

    @property
    def head(self) -> YOLOXHead:
        return self.network.head

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Any:
        images = images.contiguous(memory_format=torch.channels_last)
        if labels is None:
            return self.network(images)
        with (
            _autocast_except_layers(images.device.type, self.dtype, self.fp32_layers),
            _disable_inplace(self.activations),
            _substitute_modules(self._fused_stages),
        ):
            features = self.network.backbone(images)
            outputs = compute_head_outputs(self.head, features)
        shapes = tuple(tuple(feature.shape[2:]) for feature in features)
        anchors = get_anchors(shapes, tuple(self.head.strides), images.device)
        return compute_losses(self.head, outputs, labels, anchors)
