"""One of our blocks in a plain YOLOX Exp: CSPD after the backbone's last stage."""

from torch import nn
from yolox.exp import Exp as YOLOXExp

from eyolox.models import CSPD


class Exp(YOLOXExp):
    def __init__(self) -> None:
        super().__init__()
        self.depth, self.width = 0.33, 0.50
        self.exp_name = "yolox_with_cspd"

    def get_model(self) -> nn.Module:
        if not hasattr(self, "model"):
            super().get_model().backbone.backbone.dark5.append(CSPD(int(1024 * self.width)))
        return super().get_model()
