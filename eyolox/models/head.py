"""Heads whose levels differ in width. Decoding, SimOTA and the losses are YOLOX's."""

from collections.abc import Sequence

import torch
from torch import nn
from yolox.models import YOLOXHead

from eyolox.models.layers import build_bottleneck

STRIDES = (8, 16, 32)


class _EmptyHead(YOLOXHead):
    """A `YOLOXHead` whose lists of layers a subclass fills, level by level."""

    def __init__(self, num_classes: int, strides: Sequence[int]) -> None:
        super().__init__(num_classes, strides=list(strides), in_channels=[])
        self.grids = [torch.zeros(1)] * len(strides)


class ERDHead(_EmptyHead):
    """The residual decoupled head: no stem, and one bottleneck a branch, at the level's width."""

    def __init__(
        self,
        num_classes: int,
        channels: Sequence[int],
        strides: Sequence[int] = STRIDES,
        depthwise: bool = False,
        act: str = "silu",
    ) -> None:
        super().__init__(num_classes, strides)
        for count in channels:
            self.stems.append(nn.Identity())
            self.cls_convs.append(build_bottleneck(count, depthwise, act))
            self.reg_convs.append(build_bottleneck(count, depthwise, act))
            self.cls_preds.append(nn.Conv2d(count, num_classes, 1))
            self.reg_preds.append(nn.Conv2d(count, 4, 1))
            self.obj_preds.append(nn.Conv2d(count, 1, 1))
        self.initialize_biases(1e-2)


class HybridYOLOXHead(_EmptyHead):
    """YOLOX's head with a separate width at each level, as in two rows of Table 1."""

    def __init__(
        self,
        num_classes: int,
        channels: Sequence[int],
        widths: Sequence[int],
        depthwise: bool = False,
        act: str = "silu",
    ) -> None:
        super().__init__(num_classes, STRIDES)
        for count, width in zip(channels, widths, strict=True):
            # YOLOX multiplies its 256 channels and its input's by one factor, rounding down.
            factor = width / 256
            level = YOLOXHead(num_classes, factor, [0], [(count + 0.5) / factor], act, depthwise)
            for name, layers in level.named_children():
                if isinstance(layers, nn.ModuleList):
                    self.get_submodule(name).extend(layers)
