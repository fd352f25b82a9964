"""EYOLOX-s with one block of its neck replaced: ConvNeXt blocks in place of CSPD."""

from typing import Any

from torch import Tensor, nn

from eyolox.training.exp import EYOLOXExp


class ConvNeXtBlock(nn.Module):
    """A depthwise 7×7, then two 1×1s, with BatchNorm. It keeps its input's shape, as CSPD does."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.Conv2d(channels, channels, 7, padding=3, groups=channels, bias=False),
            nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03),  # as in the rest of the model
            nn.Conv2d(channels, 4 * channels, 1),
            nn.GELU(),
            nn.Conv2d(4 * channels, channels, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


class Exp(EYOLOXExp):
    def __init__(self) -> None:
        super().__init__("eyolox-s")

    def get_model(self) -> nn.Module:
        if not hasattr(self, "model"):  # later calls must return the same, trained, model
            model: Any = super().get_model()
            neck = model.backbone
            channels = neck.out_channels[2]
            neck.enhance[2] = nn.Sequential(ConvNeXtBlock(channels), ConvNeXtBlock(channels))
        return super().get_model()
