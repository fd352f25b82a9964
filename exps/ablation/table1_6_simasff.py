"""Table 1, +SimASFF. The head's widths are ours, fitted to the paper's parameter count."""

from eyolox.training.exp import EYOLOXExp


class Exp(EYOLOXExp):
    def __init__(self) -> None:
        super().__init__("eyolox-s")
        self.use_weak_augmentation()
        self.head = "yolox"
        self.head_widths = (208, 416, 832)  # 104, 208, 416 at this width
