"""Table 5, the baseline: YOLOX-s on VOC 07+12, from the same backbone."""

from eyolox.training.exp import EYOLOXExp


class Exp(EYOLOXExp):
    def __init__(self) -> None:
        super().__init__("yolox-s")
        self.use_voc()
