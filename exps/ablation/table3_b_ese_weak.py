"""Table 3, B + ESE, with mosaic scale 0.5–1.5 and no MixUp."""

from eyolox.training.exp import EYOLOXExp


class Exp(EYOLOXExp):
    def __init__(self) -> None:
        super().__init__("eyolox-s")
        self.use_weak_augmentation()
        self.exchange = "expensive"
