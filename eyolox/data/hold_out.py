"""Holding out validation images, for a dataset without a val split."""

from collections import Counter
from dataclasses import replace

import numpy as np
from loguru import logger
from numpy.typing import NDArray

from eyolox.data.dataset import Dataset, Split
from eyolox.data.duplicates import Group, SimilarityGraph
from eyolox.data.fingerprints import TRAINING, UNKNOWN, VALIDATION, SplitFingerprints
from eyolox.data.names import format_list, select_training_name

VALIDATION_FRACTION = 0.18
MAX_GROUP_FRACTION, MAX_CLIP_FRACTION = 0.4, 1.2 * VALIDATION_FRACTION
MAX_COPY_COUNT = 15  # a larger group is a scene, and not one image's augmented copies
MAX_CLIP_SIZE = 60  # so that a long video is sampled at several points in time


def ensure_validation(dataset: Dataset, fingerprints: SplitFingerprints | None = None) -> Dataset:
    """Return `dataset` with a train and a val split. Images in `fingerprints` keep their split."""
    if "train" in dataset.splits and "val" in dataset.splits:
        return dataset
    fingerprints = fingerprints or SplitFingerprints()
    source = dataset.splits[select_training_name(dataset.splits)]
    split_ids = fingerprints.find_split_ids(source, is_strict=False)
    if fingerprints.held_out and not split_ids.any():
        logger.warning("The checkpoint's held-out images are missing, so others are held out.")
    is_held_out = _select_hold_out(source, split_ids)
    if split_ids.any() and not 0 < is_held_out.sum() < len(source):
        logger.warning(
            "The initial checkpoint's images cannot all keep their splits, so the dataset is split "
            "again. The model may have trained on validation images: add new ones."
        )
        is_held_out = _select_hold_out(source, np.full(len(source), UNKNOWN))
    train = source.select_subset(np.flatnonzero(~is_held_out), "train")
    if is_held_out.any():
        val = source.select_subset(np.flatnonzero(is_held_out), "val")
        logger.info(f"Holding out {len(val):,} of the {len(source):,} images for validation")
    else:
        val = replace(train, name="val")
        logger.warning(
            f"{dataset.root} has only one distinct image of each class, so validation uses the "
            "training data, and its AP does not measure generalization."
        )
    train = replace(train, dropped_box_count=source.dropped_box_count, training_paths=())
    val = replace(val, training_paths=tuple(train.paths), is_held_out=bool(is_held_out.any()))
    other_splits = {name: split for name, split in dataset.splits.items() if split is not source}
    return replace(dataset, splits={"train": train, "val": val, **other_splits})


def describe_unvalidated_classes(train: Split, val: Split) -> str | None:
    """Name the classes that are trained, and that no validation metric covers."""
    is_missing = (train.count_objects_per_class() > 0) & (val.count_objects_per_class() == 0)
    if not is_missing.any():
        return None
    names = format_list(np.array(train.classes)[is_missing], 20)
    return f"classes with no boxes in the val split: {names}"


def _select_hold_out(split: Split, split_ids: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return a mask of complete groups: first some for each class, then any up to the target."""
    total_counts = _count_boxes(split, list(range(len(split))))
    groups = _find_groups(split, split_ids, total_counts)
    box_counts = [_count_boxes(split, group) for group in groups]
    training_counts, is_held_out = total_counts.copy(), np.zeros(len(split), bool)
    candidates = dict.fromkeys(i for i, group in enumerate(groups) if not split_ids[group].any())
    target_count = missing_count = VALIDATION_FRACTION * sum(len(groups[i]) for i in candidates)

    def hold_out_group(index: int) -> None:
        nonlocal missing_count
        is_held_out[groups[index]] = True
        training_counts.subtract(box_counts[index])
        missing_count -= len(groups[index]) * (index in candidates)
        candidates.pop(index, None)

    def preserves_classes(index: int) -> bool:
        return all(count < training_counts[c] for c, count in box_counts[index].items())

    def get_cost(index: int) -> tuple[bool, bool]:
        is_dominant = any(2 * count > total_counts[c] for c, count in box_counts[index].items())
        return is_dominant, len(groups[index]) > 1.5 * target_count

    for index, group in enumerate(groups):
        if VALIDATION in split_ids[group]:
            hold_out_group(index)
    for class_id in sorted(total_counts, key=lambda c: (total_counts[c], c)):
        if training_counts[class_id] == total_counts[class_id]:
            indices = [i for i in candidates if class_id in box_counts[i] and preserves_classes(i)]
            if indices:
                hold_out_group(min(indices, key=get_cost))
    if training_counts == total_counts:  # validation would have no boxes
        return np.zeros(len(split), bool)
    for index in filter(preserves_classes, list(candidates)):
        if len(groups[index]) < 2 * missing_count:
            hold_out_group(index)
        elif missing_count < target_count / 3:  # the fragments of a scene would only add leaks
            break
    return is_held_out & (split_ids != TRAINING)


def _find_groups(
    split: Split, split_ids: NDArray[np.int64], total_counts: Counter[int]
) -> list[Group]:
    """Return the groups in the order of selection. One that prevents a split is subdivided."""
    graph, max_sizes = SimilarityGraph(split.paths), np.full(len(split), np.inf)
    max_size = min(max(MAX_GROUP_FRACTION * len(split), MAX_COPY_COUNT), 0.75 * len(split))
    for group in graph.find_groups():
        has_full_class = len(group) > MAX_COPY_COUNT and bool(
            _count_boxes(split, group).items() & total_counts.items()
        )
        if len(group) > max_size or has_full_class:
            max_sizes[group] = min(
                MAX_CLIP_FRACTION * np.sum(split_ids[group] == UNKNOWN), MAX_CLIP_SIZE
            )
    # The groups are sorted by their lowest hash, so each is drawn in proportion to its size.
    return graph.find_groups(max_sizes, split_ids)


def _count_boxes(split: Split, group: Group) -> Counter[int]:
    rows = map(split.get_box_slice, group)
    return Counter(c for r in rows for c in split.class_ids[r][~split.crowd[r]].tolist())
