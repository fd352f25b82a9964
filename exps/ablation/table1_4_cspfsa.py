"""Table 1, +CSPFSA. The head's widths are ours, fitted to the paper's parameter count."""

from eyolox.training.exp import EYOLOXExp


class Exp(EYOLOXExp):
    def __init__(self) -> None:
        super().__init__("eyolox-s")
        self.use_weak_augmentation()
        self.cspsppf = self.simasff = False
        self.head = "yolox"
        self.head_widths = (256, 512, 1024)  # 128, 256, 512 at this width
