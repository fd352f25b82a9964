"""Table 1, +CSPD."""

from eyolox.training.exp import EYOLOXExp


class Exp(EYOLOXExp):
    def __init__(self) -> None:
        super().__init__("eyolox-s")
        self.use_weak_augmentation()
        self.cspfsa = self.cspsppf = self.simasff = False
        self.head = "yolox"
