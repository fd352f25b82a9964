"""Selection of the images and classes on which a model is evaluated."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from loguru import logger

from eyolox.data.dataset import Dataset, Split
from eyolox.data.fingerprints import TRAINING, VALIDATION, SplitFingerprints
from eyolox.data.names import format_list, match_classes, parse_split, select_training_name
from eyolox.errors import EyoloxError


def select_evaluation_split(
    dataset: Dataset, name: str | None, fingerprints: SplitFingerprints
) -> Split:
    """Return the split `name`. Without a val split, `fingerprints` divides the training images."""
    source = dataset.splits[select_training_name(dataset.splits)]
    is_validation = name is None or parse_split(name) == "val"
    has_val_split = bool(source.training_paths) or dataset.splits.keys() >= {"train", "val"}
    if fingerprints.held_out and not has_val_split and (is_validation or name == "train"):
        split_ids = fingerprints.find_split_ids(source)
        is_selected, description = split_ids == TRAINING, "the model trained on"
        if is_validation and fingerprints.has_hold_out(split_ids):
            is_selected, description = split_ids == VALIDATION, "training held out"
        elif is_validation:
            is_selected, description = ~is_selected, "the model did not train on"
        if split_ids.any() and is_selected.any():
            logger.info(f"Evaluating on the {is_selected.sum():,} images that {description}")
            split = source.select_subset(np.flatnonzero(is_selected), name or "val")
            training_paths = tuple(compress(source.paths, (split_ids == TRAINING) & ~is_selected))
            return replace(split, training_paths=training_paths, is_held_out=is_validation)
    split = dataset.split(None if name == "val" and len(dataset.splits) == 1 else name)
    if name != split.name == "train":
        logger.warning(f"{dataset.root} has no validation split: evaluating on all of its images.")
    return split


def warn_assumed_class_order(names: Sequence[str]) -> None:
    logger.warning(
        f"The model records no class names, so they are assumed to be, in this order: "
        f"{format_list(names)}. If it was trained in another order, give that with --names."
    )


def reorder_classes(
    split: Split, model_classes: tuple[str, ...], consequence: str = "which score 0"
) -> Split:
    """Return `split` with `model_classes` first, matched by name, then its other classes.

    If `model_classes` are the numbers 0 to N-1 for the split's N classes, `split` is unchanged.
    """
    numbers = tuple(map(str, range(len(split.classes))))
    if model_classes == numbers and set(split.classes) != set(numbers):
        warn_assumed_class_order(split.classes)
        return split
    counts, matches = split.count_boxes_per_class(), match_classes(split.classes, model_classes)
    matches_by_name = {
        n: m for n, m, count in zip(split.classes, matches, counts, strict=True) if count
    }
    unknown_names = [name for name, match in matches_by_name.items() if match is None]
    if unknown_names and len(unknown_names) == len(matches_by_name):
        raise EyoloxError(
            f"The model knows none of the classes in the {split.name} split. Its classes are "
            f"{format_list(model_classes)}; the data's are {format_list(unknown_names)}."
        )
    if unknown_names:
        logger.warning(
            f"The model lacks these classes, {consequence}: {format_list(unknown_names)}."
        )
    declared_names = {model_classes[match] for match in matches if match is not None}
    split = replace(split, undeclared_classes=frozenset(model_classes) - declared_names)
    return split.with_classes((*model_classes, *unknown_names))
