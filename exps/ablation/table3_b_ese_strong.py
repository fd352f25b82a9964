"""Table 3, B + ESE, with mosaic scale 0.1–2.0 and MixUp."""

from eyolox.training.exp import EYOLOXExp


class Exp(EYOLOXExp):
    def __init__(self) -> None:
        super().__init__("eyolox-s")
        self.exchange = "expensive"
