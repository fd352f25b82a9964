"""EYOLOX-nano: YOLOX-nano's size, input and augmentation. It is not in the paper."""

from eyolox.training.exp import EYOLOXExp


class Exp(EYOLOXExp):
    def __init__(self) -> None:
        super().__init__("eyolox-nano")
