"""Table 1, the baseline: upstream's YOLOX-s, from scratch."""

from eyolox.training.exp import EYOLOXExp


class Exp(EYOLOXExp):
    def __init__(self) -> None:
        super().__init__("yolox-s")
