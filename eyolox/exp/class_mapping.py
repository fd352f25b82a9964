"""The name of each of a model's class outputs, whichever Exp built the dataset."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from loguru import logger

from eyolox.data.splits import reorder_classes
from eyolox.errors import EyoloxError
from eyolox.exp.adapter import get_evaluation_dataset
from eyolox.exp.datasets import iter_leaf_datasets


def resolve_class_names(dataset: Any, num_classes: int) -> tuple[str, ...] | None:
    """Give `dataset` exactly `num_classes` names. Return None if they are unknown."""
    leaf_datasets = list(iter_leaf_datasets(dataset))
    if not leaf_datasets:
        names = tuple(getattr(getattr(dataset, "_dataset", dataset), "_classes", ()))
        return names if len(names) == num_classes else None

    all_names = tuple(
        dict.fromkeys(name for leaf_dataset in leaf_datasets for name in leaf_dataset.split.classes)
    )
    used_names = {
        leaf_dataset.split.classes[i]
        for leaf_dataset in leaf_datasets
        for i in np.unique(leaf_dataset.split.class_ids)
    }
    if not used_names:
        raise EyoloxError("The training images have no boxes. Run `eyolox check` on the data.")
    names = all_names
    if len(names) != num_classes:  # it may count declared or used categories
        candidate_name_lists = [
            read_declared_classes(getattr(leaf_datasets[0], "json_path", None)),
            tuple(name for name in all_names if name in used_names),
        ]
        names = next(
            (candidate for candidate in candidate_name_lists if len(candidate) == num_classes),
            all_names,
        )
    if not used_names <= set(names[:num_classes]):
        raise EyoloxError(
            f"The data has {len(names)} classes and num_classes is {num_classes}. "
            f"Set num_classes to {len(names)}."
        )
    if len(names) < num_classes:
        logger.warning(f"num_classes is {num_classes}, but the data has only {len(names)} classes.")
    names = (*names, *(f"unused {i}" for i in range(len(names), num_classes)))[:num_classes]
    for leaf_dataset in leaf_datasets:
        if leaf_dataset.split.classes != names:
            leaf_dataset.use_split(leaf_dataset.split.with_classes(names))
    return names


def align_evaluator(evaluator: Any, names: tuple[str, ...] | None) -> None:
    """Match the classes of an evaluator's data to the model's, by name."""
    for leaf_dataset in iter_leaf_datasets(get_evaluation_dataset(evaluator)):
        if names is not None and leaf_dataset.split.classes[: len(names)] != names:
            leaf_dataset.use_split(reorder_classes(leaf_dataset.split, names))


def read_declared_classes(coco_json: str | Path | None) -> tuple[str, ...]:
    """Return a COCO file's categories as upstream counts them: all, even an unused parent."""
    if coco_json is None or not Path(coco_json).is_file():
        return ()
    categories = json.loads(Path(coco_json).read_bytes()).get("categories", [])
    return tuple(str(c["name"]).strip() for c in sorted(categories, key=lambda c: int(c["id"])))
