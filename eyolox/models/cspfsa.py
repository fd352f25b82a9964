"""CSPFSA: Focus self-attention in a CSP wrapper, for the two finer levels."""

from collections import OrderedDict
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn
from yolox.models.network_blocks import BaseConv

from eyolox.errors import EyoloxError
from eyolox.models.attention import CellAttention, FocusAttention
from eyolox.models.layers import CSP, INITIAL_BRANCH_SCALE, build_bottleneck, require_multiple

Exchange = Literal["cheap", "expensive"]


class CheapExchange(nn.Module):
    """The cheap exchange (A): each pixel receives a summary of its 2×2 cell."""

    def __init__(self, channels: int, act: str = "silu") -> None:
        super().__init__()
        self.summary = BaseConv(channels, channels, 2, 2, act=act)
        nn.init.constant_(self.summary.bn.weight, INITIAL_BRANCH_SCALE)

    def forward(self, x: Tensor) -> Tensor:
        return x + F.interpolate(self.summary(x), scale_factor=2.0, mode="nearest")


class ESE(nn.Module):
    """Effective squeeze and excitation: a one-layer gate on the channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gate = nn.Conv2d(channels, channels, 1)
        nn.init.zeros_(self.gate.weight)
        nn.init.constant_(self.gate.get_parameter("bias"), 1.5)  # mostly open, yet unsaturated

    def forward(self, x: Tensor) -> Tensor:
        return x * F.hardsigmoid(self.gate(x.mean((2, 3), keepdim=True)))


class CSPFSA(CSP):
    """(B, channels, H, W) → the same shape. H and W are even."""

    def __init__(
        self,
        channels: int,
        exchange: Exchange = "cheap",
        ese: bool = True,
        depthwise: bool = False,
        act: str = "silu",
    ) -> None:
        require_multiple("CSPFSA", channels, 16)
        if exchange not in ("cheap", "expensive"):
            raise EyoloxError(f"CSPFSA's exchange is 'cheap' or 'expensive', not {exchange!r}.")
        half_channels = channels // 2
        main = OrderedDict(
            bottleneck=build_bottleneck(half_channels, depthwise, act),
            attention=FocusAttention(half_channels),
            exchange=CheapExchange(half_channels, act)
            if exchange == "cheap"
            else CellAttention(half_channels),
            ese=ESE(half_channels) if ese else nn.Identity(),
        )
        super().__init__(channels, nn.Sequential(main), nn.Identity(), act)
