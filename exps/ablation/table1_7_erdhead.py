"""Table 1, +ERDHead: the whole network."""

from eyolox.training.exp import EYOLOXExp


class Exp(EYOLOXExp):
    def __init__(self) -> None:
        super().__init__("eyolox-s")
        self.use_weak_augmentation()
