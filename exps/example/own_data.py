"""EYOLOX-s on your own data, in YOLOX's COCO layout. Copy this file and edit it."""

from eyolox.training.exp import EYOLOXExp


class Exp(EYOLOXExp):
    def __init__(self) -> None:
        super().__init__("eyolox-s")
        self.data_dir = "datasets/my_set"  # holds annotations/, train2017/ and val2017/
        self.train_ann = "train.json"
        self.val_ann = "val.json"
        self.num_classes = 3
        self.max_epoch = 100
        self.eval_interval = 5
