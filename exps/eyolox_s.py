"""EYOLOX-s: the paper's final model (Table 4), with strong augmentation."""

from eyolox.training.exp import EYOLOXExp


class Exp(EYOLOXExp):
    def __init__(self) -> None:
        super().__init__("eyolox-s")
