"""Warnings, before a run starts, about data that would make its AP mislead or its model forget."""

from itertools import compress

from loguru import logger

from eyolox.checkpoints.checkpoint import CheckpointCache
from eyolox.checkpoints.model_loader import get_class_names
from eyolox.data.dataset import Split
from eyolox.data.duplicates import describe_leak, find_leaked_images
from eyolox.data.hold_out import describe_unvalidated_classes
from eyolox.data.names import find_mirrored_classes, format_list, match_classes
from eyolox.training.config import TrainConfig

MIN_VALIDATION_RATIO = 1 / 20


def warn_about_data(
    train: Split, val: Split, config: TrainConfig, checkpoints: CheckpointCache
) -> None:
    if leaked_count := int(find_leaked_images(val, config.fingerprints).sum()):
        logger.warning(f"{describe_leak(leaked_count, val)}.")
    if description := describe_unvalidated_classes(train, val):
        logger.warning(f"There are {description}.")
    if val.is_held_out and len(val) < MIN_VALIDATION_RATIO * len(train):
        logger.warning(f"Only {len(val)} image(s) can be held out. Add a val split for more.")
    if names := format_list(find_mirrored_classes(train.classes)):
        if config.exp_settings["flip_prob"] or config.exp_settings["enable_mixup"]:
            logger.warning(
                f"Flipping mislabels {names}, which differ only by left and right. To turn it "
                "off, set flip_prob 0 and enable_mixup False."
            )
        else:
            logger.info(f"Flipping and mixup are off: {names} differ only by left and right")
    weights = config.initial_weights
    if weights.path and weights.load_full_model and not weights.resume:
        _warn_about_forgotten_classes(train, get_class_names(checkpoints[weights.path]))


def _warn_about_forgotten_classes(train: Split, known_names: tuple[str, ...]) -> None:
    """A class that is declared without boxes keeps its output, and learns never to fire."""
    empty_names = list(compress(train.classes, train.count_objects_per_class() == 0))
    indices = match_classes(empty_names, known_names)
    if names := [known_names[index] for index in indices if index is not None]:
        logger.warning(
            f"The model will stop detecting {len(names):,} of its classes, because they have no "
            f"boxes in the training data: {format_list(names)}. To keep them, add labelled images "
            "of them."
        )
