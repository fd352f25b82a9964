"""CSPD: dilated residual blocks beside CBAM, for the top level."""

import torch
from torch import Tensor, nn
from yolox.models.network_blocks import BaseConv

from eyolox.models.layers import CSP, INITIAL_BRANCH_SCALE, DilatedConv, require_multiple

DILATIONS = (2, 4, 6, 8)


class DilatedResidual(nn.Module):
    """YOLOF's residual block: reduce to a quarter, a dilated 3×3, expand."""

    def __init__(self, channels: int, dilation: int, act: str = "silu") -> None:
        super().__init__()
        self.reduce = BaseConv(channels, channels // 4, 1, 1, act=act)
        self.dilated = DilatedConv(channels // 4, dilation, act)
        self.expand = BaseConv(channels // 4, channels, 1, 1, act=act)
        nn.init.constant_(self.expand.bn.weight, INITIAL_BRANCH_SCALE)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.expand(self.dilated(self.reduce(x)))


class CBAM(nn.Module):
    """Convolutional block attention: a gate on the channels, then one on the pixels."""

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        hidden_channels = max(channels // reduction, 1)
        self.channel_gate = nn.Sequential(
            nn.Conv2d(channels, hidden_channels, 1, bias=False),
            nn.ReLU(),
            nn.Conv2d(hidden_channels, channels, 1, bias=False),
        )
        self.pixel_gate = nn.Conv2d(2, 1, 7, padding=3, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        mean_pooled, max_pooled = x.mean((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
        x = x * (self.channel_gate(mean_pooled) + self.channel_gate(max_pooled)).sigmoid()
        pooled_map = torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)
        return x * self.pixel_gate(pooled_map).sigmoid()


class CSPD(CSP):
    """(B, channels, H, W) → the same shape, with a receptive field 40 pixels wider."""

    def __init__(self, channels: int, act: str = "silu") -> None:
        require_multiple("CSPD", channels, 8)
        half_channels = channels // 2
        main = nn.Sequential(
            *(DilatedResidual(half_channels, dilation, act) for dilation in DILATIONS)
        )
        super().__init__(channels, main, CBAM(half_channels), act)
