"""EYOLOX-l: YOLOX-l's size, and the recipe of EYOLOX-s. It is not in the paper."""

from eyolox.training.exp import EYOLOXExp


class Exp(EYOLOXExp):
    def __init__(self) -> None:
        super().__init__("eyolox-l")
