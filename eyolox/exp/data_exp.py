"""The Exp mixin that provides validated datasets, data loaders and the optimizer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler
from yolox import data as yolox_data
from yolox.data.datasets.voc_classes import VOC_CLASSES
from yolox.exp import Exp as YOLOXExp
from yolox.utils import get_world_size, wait_for_the_master

from eyolox.checkpoints.pretrained import PARAMETER_GROUPS, get_parameter_group
from eyolox.data.dataset import Dataset, Split
from eyolox.data.fingerprints import SplitFingerprints
from eyolox.data.hold_out import ensure_validation
from eyolox.data.load import load_coco_split, load_dataset, load_devkit
from eyolox.data.names import DataSource
from eyolox.data.splits import (
    reorder_classes,
    select_evaluation_split,
)
from eyolox.errors import EyoloxError, OptionError
from eyolox.exp.datasets import CenteredMosaic, SplitDataset, TileDataset, increase_max_labels
from eyolox.exp.detector_evaluator import DetectorEvaluator

DATA_HOOKS = ("get_dataset", "get_data_loader", "get_eval_dataset", "get_eval_loader")
_COCO_FILES = {role: f"instances_{role}2017.json" for role in ("train", "val", "test")}
_MOSAIC_SETTINGS = (
    "mosaic_prob mosaic_scale enable_mixup mixup_prob mixup_scale degrees translate shear"
)


class DataExp(YOLOXExp):
    """Works under any YOLOX from 0.3.0 on, and mixes into a user's own Exp for `--data`."""

    def __init__(self) -> None:
        super().__init__()
        # Two more ways to find the data in `data_dir`, besides upstream's COCO files:
        self.train_sets: list[tuple[str, str]] = []  # as (year, set) pairs of a VOCdevkit
        self.val_sets: list[tuple[str, str]] = []
        self.recognise_data = False  # in whatever format it has, as `--data` does

        self.data_format: str | None = None
        self.val_split = "val"
        self.skip_bad = False
        self.tile_scales: Sequence[float] = ()  # to train on tiles, at these fractions of full size
        self.as_deployed = False  # downscale images and evaluate with `Detector`'s preprocessing
        self.centred_mosaic = False
        self.optimizer_name = "sgd"
        self.pretrained_lr_scale = 1.0  # for the pretrained parameter groups, with AdamW
        self.pretrained_parts: Sequence[str] = ()
        self.freeze_fractions: Sequence[float] = ()  # of the run, for each of FREEZABLE_STAGES
        self._fingerprints = SplitFingerprints()
        self._splits: dict[str, Split] = {}
        self._detected_dataset: Dataset | None = None

    def get_split(self, role: str) -> Split:
        """Return the images and labels for "train", "val" or "test" (COCO's test-dev)."""
        if role not in self._splits:
            self._splits[role] = self._load_split(role)
        return self._splits[role]

    def use_splits(self, splits: Mapping[str, Split]) -> None:
        """Use the preloaded splits, keyed by role."""
        self._splits = dict(splits)

    def get_fingerprints(self) -> SplitFingerprints:
        """Those of `use_fingerprints`, and of the training data that has been loaded since."""
        return self._fingerprints

    def use_fingerprints(self, fingerprints: SplitFingerprints) -> None:
        """Keep the recorded images in their splits."""
        self._fingerprints = fingerprints

    def has_custom_data(self) -> bool:
        """Whether a subclass replaces the data that the settings name."""
        return any(getattr(type(self), hook) is not getattr(DataExp, hook) for hook in DATA_HOOKS)

    def can_tile(self) -> bool:
        return not self.has_custom_data() and type(self).get_evaluator is DataExp.get_evaluator

    def get_dataset(self, cache: bool = False, cache_type: str = "ram") -> SplitDataset:
        split = self.get_split("train")
        if len(split.classes) > self.num_classes:
            raise EyoloxError(
                f"The data has {len(split.classes)} classes and num_classes is "
                f"{self.num_classes}. Set num_classes to {len(split.classes)}."
            )
        if self.tile_scales:
            return TileDataset(
                split, self.input_size, self._build_transform(50), cache, self.tile_scales
            )
        return SplitDataset(
            split, self.input_size, self._build_transform(50), cache, self.as_deployed
        )

    def get_eval_dataset(self, testdev: bool = False, legacy: bool = False) -> SplitDataset:
        split = self.get_split("test" if testdev else "val")
        if "train" in self._splits:
            split = reorder_classes(split, self._splits["train"].classes)
        return SplitDataset(split, self.test_size, yolox_data.ValTransform(legacy=legacy))

    def get_data_loader(
        self, batch_size: int, is_distributed: bool, no_aug: bool = False, cache_img: Any = False
    ) -> DataLoader:
        # Unpatched 0.3.0 has no dataset hook, so its loader construction is duplicated here.
        with wait_for_the_master():
            source_dataset = self.get_dataset(cache=bool(cache_img))
        augmentation_settings = {name: getattr(self, name) for name in _MOSAIC_SETTINGS.split()}
        mosaic_type = CenteredMosaic if self.centred_mosaic else yolox_data.MosaicDetection
        self.dataset = mosaic_type(
            source_dataset,
            self.input_size,
            not no_aug,
            self._build_transform(120),
            **augmentation_settings,
        )
        increase_max_labels(self.dataset)
        batch_sampler = yolox_data.YoloBatchSampler(
            yolox_data.InfiniteSampler(len(source_dataset), seed=self.seed or 0),
            batch_size // get_world_size() if is_distributed else batch_size,
            drop_last=False,
            mosaic=not no_aug,
        )
        return yolox_data.DataLoader(
            self.dataset,
            batch_sampler=batch_sampler,
            num_workers=self.data_num_workers,
            pin_memory=torch.cuda.is_available(),
            worker_init_fn=yolox_data.worker_init_reset_seed,
        )

    def get_eval_loader(
        self, batch_size: int, is_distributed: bool, testdev: bool = False, legacy: bool = False
    ) -> DataLoader:
        dataset = self.get_eval_dataset(testdev, legacy)
        return DataLoader(
            dataset,
            batch_size // get_world_size() if is_distributed else batch_size,
            sampler=DistributedSampler(dataset, shuffle=False) if is_distributed else None,
            num_workers=self.data_num_workers,
            pin_memory=torch.cuda.is_available(),
        )

    def get_evaluator(self, *args: Any, **kwargs: Any) -> Any:
        """Upstream's COCO evaluator, also in a user's Exp that had another for other data."""
        evaluator = YOLOXExp.get_evaluator(self, *args, **kwargs)
        if not (self.tile_scales or self.as_deployed):
            return evaluator
        settings = self.test_size, self.test_conf, self.nmsthre, self.num_classes, evaluator.testdev
        return DetectorEvaluator(evaluator.dataloader, *settings, tile_scales=self.tile_scales)

    def get_optimizer(self, batch_size: int) -> torch.optim.Optimizer:
        if self.optimizer_name not in ("sgd", "adamw"):
            raise OptionError(f"optimizer_name must be sgd or adamw; got {self.optimizer_name!r}.")
        if self.optimizer_name == "adamw" and "optimizer" not in vars(self):
            group_names = {
                tensor: get_parameter_group(name) for name, tensor in self.model.named_parameters()
            }
            groups = [
                {
                    "params": [tensor for tensor in group["params"] if group_names[tensor] == name],
                    "lr": group["lr"],
                    "weight_decay": group["weight_decay"],
                    "lr_scale": self.pretrained_lr_scale if name in self.pretrained_parts else 1.0,
                }
                for group in super().get_optimizer(batch_size).param_groups
                for name in PARAMETER_GROUPS
            ]
            self.optimizer = torch.optim.AdamW(groups, betas=(self.momentum, 0.999), fused=True)
        return super().get_optimizer(batch_size)

    def _build_transform(self, max_labels: int) -> Any:
        return yolox_data.TrainTransform(max_labels, self.flip_prob, self.hsv_prob)

    def _load_split(self, role: str) -> Split:
        if self.recognise_data and self.data_dir:
            return self._load_detected_split(self.data_dir, role)
        default_root = Path(
            yolox_data.get_yolox_datadir(), "VOCdevkit" if self.train_sets else "COCO"
        )
        root = Path(self.data_dir or default_root)
        if self.recognise_data or self._has_other_layout(root):
            return self._load_detected_split(root, role)
        if self.train_sets:
            sets = self.train_sets if role == "train" else self.val_sets
            return load_devkit(root, sets, VOC_CLASSES, skip_bad=self.skip_bad)
        return load_coco_split(
            root / "annotations" / getattr(self, f"{role}_ann"),
            root / f"{role}2017",
            name=role,
            skip_bad=self.skip_bad,
            labelled=role != "test",
        )

    def _load_detected_split(self, root: DataSource, role: str) -> Split:
        if self._detected_dataset is None:
            splits = ("train", "val", self.val_split) if role == "train" else None
            self._detected_dataset = load_dataset(
                root, format=self.data_format, skip_bad=self.skip_bad, splits=splits
            )
        if role != "train":
            name = self.val_split if role == "val" else role
            return select_evaluation_split(self._detected_dataset, name, self._fingerprints)
        if self.val_split == "val":
            self._detected_dataset = ensure_validation(self._detected_dataset, self._fingerprints)
        train, val = map(self._detected_dataset.split, ("train", self.val_split))
        self._splits["val"], self._fingerprints = val, self._fingerprints.with_images(train, val)
        return train

    def _has_other_layout(self, root: Path) -> bool:
        """Whether `data_dir` is set, and holds nothing of the layout that this Exp names."""
        if self.data_dir is None or not root.exists():
            return False
        if self.train_sets:
            return not any((root / f"VOC{year}").is_dir() for year, _ in self.train_sets)
        return all(
            getattr(self, f"{role}_ann") == name and not (root / "annotations" / name).exists()
            for role, name in _COCO_FILES.items()
        )
