"""CSPSPPF: serial pooling in a grouped CSP block, in place of the backbone's SPP."""

import torch
from torch import Tensor, nn
from yolox.models.network_blocks import BaseConv

from eyolox.models.layers import require_multiple

GROUPS = 4


def interleave_channels(maps: list[Tensor]) -> Tensor:
    """Interleave the channels of `maps`, so that each convolution group receives every map."""
    batch, _, height, width = maps[0].shape
    return torch.cat(maps, 2).reshape(batch, -1, height, width)  # `stack` would add a fifth axis


def _build_conv(in_channels: int, out_channels: int, kernel_size: int) -> nn.Module:
    return BaseConv(in_channels, out_channels, kernel_size, 1, groups=GROUPS, act="relu")


class CSPSPPF(nn.Module):
    """(B, channels, H, W) → the same shape."""

    def __init__(self, channels: int) -> None:
        require_multiple("CSPSPPF", channels, 2 * GROUPS)
        super().__init__()
        half_channels = channels // 2
        self.before_pools = nn.Sequential(
            _build_conv(channels, half_channels, 1),
            _build_conv(half_channels, half_channels, 3),
            _build_conv(half_channels, half_channels, 1),
        )
        self.pool = nn.MaxPool2d(5, stride=1, padding=2)
        self.after_pools = nn.Sequential(
            _build_conv(4 * half_channels, half_channels, 1),
            _build_conv(half_channels, half_channels, 3),
        )
        self.side = _build_conv(channels, half_channels, 1)
        self.merge = _build_conv(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        pyramid = [self.before_pools(x)]
        for _ in range(3):
            pyramid.append(self.pool(pyramid[-1]))
        return self.merge(
            interleave_channels([self.after_pools(interleave_channels(pyramid)), self.side(x)])
        )
