"""Layers that several blocks share."""

import torch
from torch import Tensor, nn
from yolox.models.network_blocks import BaseConv, Bottleneck

from eyolox.errors import EyoloxError

# A new residual branch starts small, so that it can be added to a trained network.
INITIAL_BRANCH_SCALE = 0.1


def build_bottleneck(channels: int, depthwise: bool = False, act: str = "silu") -> nn.Module:
    """`x + Conv3×3(Conv1×1(x))`, at full width."""
    return Bottleneck(channels, channels, expansion=1.0, depthwise=depthwise, act=act)


def require_multiple(block: str, channels: int, factor: int) -> None:
    if channels <= 0 or channels % factor:
        raise EyoloxError(
            f"{block} needs a multiple of {factor} channels and got {channels}. "
            "Choose a width that is a multiple of 0.0625."
        )


class DilatedConv(BaseConv):
    """A dilated 3×3 `BaseConv`.

    YOLOX's `fuse_model` would rebuild the convolution without its dilation. It skips
    subclasses, so this layer stays unfused and correct.
    """

    def __init__(self, channels: int, dilation: int, act: str = "silu") -> None:
        super().__init__(channels, channels, 3, 1, act=act)
        self.conv = nn.Conv2d(
            channels, channels, 3, padding=dilation, dilation=dilation, bias=False
        )


class CSP(nn.Module):
    """Cross-stage partial wrapper: `main` and `side` each work on half the channels."""

    def __init__(self, channels: int, main: nn.Module, side: nn.Module, act: str = "silu") -> None:
        super().__init__()
        self.to_main = BaseConv(channels, channels // 2, 1, 1, act=act)
        self.to_side = BaseConv(channels, channels // 2, 1, 1, act=act)
        self.main = main
        self.side = side
        self.merge = BaseConv(channels, channels, 1, 1, act=act)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat([self.main(self.to_main(x)), self.side(self.to_side(x))], 1))
