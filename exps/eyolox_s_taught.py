"""EYOLOX-s on COCO, taught by the official YOLOX-l, with AdamW. Its accuracy is unmeasured."""

from eyolox.training.exp import EYOLOXExp


class Exp(EYOLOXExp):
    def __init__(self) -> None:
        super().__init__("eyolox-s")
        self.teacher = "yolox-l"
        self.optimizer_name = "adamw"
        self.basic_lr_per_img = 0.001 / 64
        self.weight_decay = 0.05
