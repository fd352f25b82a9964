"""Architectures as data: every size and ablation row is a value, built by one code path."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch
from torch import nn
from yolox.models import YOLOPAFPN, YOLOX, CSPDarknet, YOLOXHead

from eyolox.errors import EyoloxError
from eyolox.imaging.sizes import LARGE_MODEL_HW, SMALL_MODEL_HW
from eyolox.models.cspfsa import Exchange
from eyolox.models.cspsppf import CSPSPPF
from eyolox.models.head import ERDHead, HybridYOLOXHead
from eyolox.models.neck import EYOLOXNeck

Neck = Literal["eyolox", "pafpn"]
Head = Literal["erd", "yolox"]
Activation = Literal["silu", "relu", "lrelu"]


@dataclass(frozen=True)
class Architecture:
    """All settings of a model's layers but its class count. The default is EYOLOX-s."""

    depth: float = 0.33
    width: float = 0.5
    depthwise: bool = False
    act: Activation = "silu"
    cspsppf: bool = True
    neck: Neck = "eyolox"
    # Parts of the "eyolox" neck:
    cspd: bool = True
    cspfsa: bool = True
    exchange: Exchange = "cheap"
    ese: bool = True
    simasff: bool = True
    head: Head = "erd"
    # The "yolox" head's channels at each level, before `width` scales them:
    head_widths: tuple[int, int, int] = (256, 256, 256)

    def __post_init__(self) -> None:
        for name, options in (("neck", Neck), ("head", Head), ("act", Activation)):
            if getattr(self, name) not in get_args(options):
                raise EyoloxError(
                    f"{name} is one of {', '.join(get_args(options))}, not {getattr(self, name)!r}."
                )
        if self.depth <= 0 or self.width <= 0 or 64 * self.width % 1:
            raise EyoloxError(
                "Depth must be positive and width a positive multiple of 1/64; "
                f"got depth {self.depth} and width {self.width}."
            )

    @property
    def channels(self) -> list[int]:
        """The channel counts of the three levels, finest first."""
        return [int(count * self.width) for count in (256, 512, 1024)]

    def build(self, num_classes: int) -> nn.Module:
        """A new `YOLOX` model, initialised as upstream's Exps do it."""
        model = YOLOX(self._build_neck(), self._build_head(num_classes))
        if self.cspsppf:
            model.backbone.backbone.dark5[1] = CSPSPPF(self.channels[-1])
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eps, module.momentum = 1e-3, 0.03
        model.head.initialize_biases(1e-2)
        return model

    def matches_model(self, model: nn.Module, num_classes: int) -> bool:
        """Whether `build` gives the same layers as this model has."""
        with torch.device("meta"):
            reference = self.build(num_classes)
        same_classes = [type(m) for m in reference.modules()] == [type(m) for m in model.modules()]
        return same_classes and repr(reference) == repr(model)

    def _build_neck(self) -> nn.Module:
        if self.neck == "pafpn":
            return YOLOPAFPN(self.depth, self.width, depthwise=self.depthwise, act=self.act)
        return EYOLOXNeck(
            CSPDarknet(self.depth, self.width, depthwise=self.depthwise, act=self.act),
            self.channels,
            cspd=self.cspd,
            cspfsa=self.cspfsa,
            simasff=self.simasff,
            exchange=self.exchange,
            ese=self.ese,
            depthwise=self.depthwise,
            act=self.act,
        )

    def _build_head(self, num_classes: int) -> nn.Module:
        if self.head == "erd":
            return ERDHead(num_classes, self.channels, depthwise=self.depthwise, act=self.act)
        if self.head_widths == Architecture.head_widths:
            return YOLOXHead(num_classes, self.width, act=self.act, depthwise=self.depthwise)
        widths = [int(count * self.width) for count in self.head_widths]
        return HybridYOLOXHead(num_classes, self.channels, widths, self.depthwise, self.act)


SIZES = {
    "nano": Architecture(0.33, 0.25, depthwise=True),
    "tiny": Architecture(0.33, 0.375),
    "s": Architecture(0.33, 0.5),
    "m": Architecture(0.67, 0.75),
    "l": Architecture(1.0, 1.0),
    "x": Architecture(1.33, 1.25),
}


def convert_to_yolox(architecture: Architecture) -> Architecture:
    """Upstream's model of the same size."""
    return replace(architecture, cspsppf=False, neck="pafpn", head="yolox")


ARCHITECTURES = {
    **{f"eyolox-{size}": value for size, value in SIZES.items() if size != "x"},
    **{f"yolox-{size}": convert_to_yolox(value) for size, value in SIZES.items()},
}


def normalize_model_name(name: str) -> str:
    """`EYOLOX_s` → `eyolox-s`. Raises for an unknown model."""
    canonical_name = name.lower().replace("_", "-")
    if canonical_name not in ARCHITECTURES:
        raise EyoloxError(f"No model is called {name!r}. Choose from {', '.join(ARCHITECTURES)}.")
    return canonical_name


def architecture_named(name: str) -> Architecture:
    return ARCHITECTURES[normalize_model_name(name)]


def get_default_input_size(name: str) -> tuple[int, int]:
    """(height, width) at which the named model is trained and tested."""
    is_small = normalize_model_name(name).endswith(("nano", "tiny"))
    return SMALL_MODEL_HW if is_small else LARGE_MODEL_HW
