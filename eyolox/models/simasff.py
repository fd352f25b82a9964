"""SimASFF: fusion of two levels into a third, with per-pixel weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from yolox.models.network_blocks import BaseConv

from eyolox.errors import EyoloxError
from eyolox.models.layers import build_bottleneck

WEIGHT_CHANNELS = 16


def _build_resampler(in_channels: int, out_channels: int, level_offset: int, act: str) -> nn.Module:
    if level_offset < 0:
        return BaseConv(in_channels, out_channels, 2, 2, act=act)
    # Projecting first computes the same as upsampling first, on fewer pixels.
    return nn.Sequential(
        BaseConv(in_channels, out_channels, 1, 1, act=act),
        nn.Upsample(scale_factor=2**level_offset, mode="nearest"),
    )


class SimASFF(nn.Module):
    """`Bottleneck(X + α·A + β·B)`, where X is `level` (0 or 1), and A and B are the others.

    Takes three maps, finest first, each half the size of the last. Returns X's shape.
    """

    def __init__(
        self, channels: Sequence[int], level: int, depthwise: bool = False, act: str = "silu"
    ) -> None:
        if len(channels) != 3 or level not in (0, 1):
            raise EyoloxError(
                f"SimASFF takes three channel counts and level 0 or 1, not {channels} and {level}."
            )
        super().__init__()
        width = channels[level]
        self.level = level
        self.others = [other_level for other_level in range(3) if other_level != level]
        self.resample = nn.ModuleList(
            _build_resampler(channels[other_level], width, other_level - level, act)
            for other_level in self.others
        )
        self.compress = nn.ModuleList(
            BaseConv(width, WEIGHT_CHANNELS, 1, 1, act=act) for _ in self.others
        )
        self.weigh = nn.Conv2d(2 * WEIGHT_CHANNELS, 2, 1)
        self.refine = build_bottleneck(width, depthwise, act)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        a = self.resample[0](features[self.others[0]])
        b = self.resample[1](features[self.others[1]])
        weights = self.weigh(torch.cat([self.compress[0](a), self.compress[1](b)], 1)).softmax(1)
        # Autocast computes a softmax in fp32, which would spread to the whole map.
        alpha, beta = weights.to(a.dtype).split(1, dim=1)
        return self.refine(features[self.level] + alpha * a + beta * b)
