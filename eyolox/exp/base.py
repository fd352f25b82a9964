"""The base of the files in `exps/`: an architecture, with the paper's recipe."""

import inspect
from argparse import Namespace
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from torch import nn

from eyolox.checkpoints.checkpoint import read_checkpoint
from eyolox.checkpoints.pretrained import NONE, OFFICIAL, find_pretrained, load_backbone
from eyolox.errors import EyoloxError
from eyolox.exp.data_exp import DataExp
from eyolox.models.architecture import (
    ARCHITECTURES,
    Architecture,
    get_default_input_size,
    normalize_model_name,
)


class EYOLOXExp(DataExp):
    """A YOLOX Exp for the named model. Each field of its `Architecture` is a setting too.

    A `yolox-*` model has upstream's recipe. An `eyolox-*` one differs as the paper says: its
    backbone starts pretrained, and its input sizes span 448 to 832.
    """

    def __init__(self, model: str = "eyolox-s") -> None:
        super().__init__()
        model_family, size = normalize_model_name(model).split("-")
        self._model_name = model
        self.__dict__.update(asdict(ARCHITECTURES[f"{model_family}-{size}"]))
        file = getattr(inspect.getmodule(type(self)), "__file__", None)  # a notebook has none
        self.exp_name = (
            f"{model_family}_{size}" if file in (None, __file__) else Path(str(file)).stem
        )
        self.input_size = self.test_size = get_default_input_size(model)
        self.pretrained = OFFICIAL if model_family == "eyolox" else NONE  # or a checkpoint's path
        self.teacher: str | None = None  # a checkpoint, or an official model such as "yolox-l"
        if size in ("nano", "tiny"):
            self.use_weak_augmentation()
            self.random_size = (10, 20)
            self.mosaic_prob = 0.5 if size == "nano" else 1.0
        elif model_family == "eyolox":
            self.random_size = (14, 26)

    def use_weak_augmentation(self) -> None:
        """The paper's first setting: a narrow mosaic scale, and no MixUp."""
        self.mosaic_scale = (0.5, 1.5)
        self.enable_mixup = False

    def use_voc(self) -> None:
        """Table 5: VOC 2007 and 2012 trainval, tested on VOC 2007."""
        self.train_sets = [("2007", "trainval"), ("2012", "trainval")]
        self.val_sets = [("2007", "test")]
        self.num_classes = 20
        self.max_epoch = 165
        self.random_size = (14, 26)
        self.pretrained = OFFICIAL

    def get_architecture(self) -> Architecture:
        return Architecture(**{f.name: getattr(self, f.name) for f in fields(Architecture)})

    def get_model(self) -> nn.Module:
        if "model" not in vars(self):
            self.model = self.get_architecture().build(self.num_classes)
        return self.model.train()

    def get_trainer(self, args: Namespace) -> Any:
        """Return the trainer for upstream's `tools/train.py`."""
        if self.teacher and self.teacher.lower() != NONE:
            raise EyoloxError(
                "This trainer cannot learn from the Exp's teacher. Use `eyolox train`, or "
                "add the override: teacher none"
            )
        if not (args.resume or args.ckpt) and (file := find_pretrained(self.pretrained, self)):
            load_backbone(self.get_model(), read_checkpoint(file, self))
        return super().get_trainer(args)
