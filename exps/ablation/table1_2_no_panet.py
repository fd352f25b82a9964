"""Table 1, −PANet: the backbone's levels go straight to YOLOX's head."""

from eyolox.training.exp import EYOLOXExp


class Exp(EYOLOXExp):
    def __init__(self) -> None:
        super().__init__("eyolox-s")
        self.use_weak_augmentation()
        self.cspd = self.cspfsa = self.cspsppf = self.simasff = False
        self.head = "yolox"
