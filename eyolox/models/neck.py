"""The EYOLOX neck: no FPN or PANet, a block on each level, then SimASFF."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn
from yolox.models import YOLOPAFPN

from eyolox.models.cspd import CSPD
from eyolox.models.cspfsa import CSPFSA, Exchange
from eyolox.models.simasff import SimASFF


class _SelectLevel(nn.Module):
    """The identity on one level, used where SimASFF is disabled."""

    def __init__(self, level: int) -> None:
        super().__init__()
        self.level = level

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return features[self.level]


class EYOLOXNeck(YOLOPAFPN):
    """Images → three maps with the backbone's `channels` and strides, finest first.

    As in YOLOX, the neck holds its backbone. That is any module that returns three maps, as a
    sequence or a dict, each half the size of the last.
    """

    def __init__(
        self,
        backbone: nn.Module,
        channels: Sequence[int],
        *,
        cspd: bool = True,
        cspfsa: bool = True,
        simasff: bool = True,
        exchange: Exchange = "cheap",
        ese: bool = True,
        depthwise: bool = False,
        act: str = "silu",
    ) -> None:
        nn.Module.__init__(self)  # YOLOPAFPN.__init__ would build the PANet that this replaces
        self.backbone = backbone
        self.out_channels = tuple(channels)
        *finer_channels, top = channels
        self.enhance = nn.ModuleList(
            CSPFSA(count, exchange, ese, depthwise, act) if cspfsa else nn.Identity()
            for count in finer_channels
        )
        self.enhance.append(CSPD(top, act) if cspd else nn.Identity())
        self.asff = nn.ModuleList(
            SimASFF(channels, level, depthwise, act) if simasff else _SelectLevel(level)
            for level in (0, 1)
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        maps = self.backbone(images)
        maps = maps.values() if isinstance(maps, Mapping) else maps
        features = [block(level) for block, level in zip(self.enhance, maps, strict=True)]
        return (*(block(features) for block in self.asff), features[-1])
