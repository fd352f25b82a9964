"""Joining datasets: classes are matched by name, and each set keeps its splits."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from eyolox.data.dataset import Dataset, Split
from eyolox.data.identical_files import group_identical_files
from eyolox.data.names import SPLITS, format_list, match_classes
from eyolox.data.problems import ProblemList
from eyolox.filesystem import find_common_directory

_BOX_ARRAYS = ("boxes_xyxy", "class_ids", "areas", "crowd", "difficult")


def join_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """The classes are in the order in which the sets first name them."""
    if len(datasets) == 1:
        return datasets[0]
    classes = _join_classes(datasets)
    root = find_common_directory(os.path.join(dataset.root, "") for dataset in datasets)
    parts = [split.with_classes(classes) for d in datasets for split in d.splits.values()]
    # A set's train split is absent where only its other splits were requested.
    training_paths = dict.fromkeys(
        path for p in parts for path in (p.paths if p.name == "train" else p.training_paths)
    )
    splits = {
        name: replace(
            _concatenate_splits([part for part in parts if part.name == name]),
            root=root,
            training_paths=() if name == "train" else tuple(training_paths),
        )
        for name in sorted({part.name for part in parts}, key=lambda n: ((*SPLITS, n).index(n), n))
    }
    format = "+".join(dict.fromkeys(dataset.format for dataset in datasets))
    skipped_paths = tuple(path for dataset in datasets for path in dataset.skipped_paths)
    return Dataset(Path(root), format, tuple(classes), splits, skipped_paths)


def find_join_problems(datasets: Sequence[Dataset]) -> ProblemList:
    """Warn where the sets disagree about what is labelled."""
    problems, datasets = ProblemList(), [dataset for dataset in datasets if dataset.splits]
    if len(datasets) < 2:
        return problems
    classes = _join_classes(datasets)
    for dataset in datasets:
        known_ids = set(match_classes(dataset.classes, classes))
        if names := [name for index, name in enumerate(classes) if index not in known_ids]:
            reason = (
                f"it lacks classes of the other sets, so any such objects in it are background: "
                f"{format_list(names)}; `eyolox convert --rename` merges names of one class"
            )
            problems.add_warning(dataset.root, reason)
    images = [(i, p) for i, d in enumerate(datasets) for s in d.splits.values() for p in s.paths]
    groups = group_identical_files([path for _, path in images])
    if groups := [group for group in groups if len({images[index][0] for index in group}) > 1]:
        first_path, last_path = images[groups[0][0]][1], images[groups[0][-1]][1]
        reason = f"it is also {first_path}; {len(groups):,} image(s) are in several sets"
        problems.add_warning(last_path, f"{reason}, and each copy is used with its own labels")
    return problems


def _join_classes(datasets: Sequence[Dataset]) -> list[str]:
    classes = list[str]()
    for dataset in datasets:
        matches = match_classes(dataset.classes, classes)
        classes += [name for name, i in zip(dataset.classes, matches, strict=True) if i is None]
    return classes


def _concatenate_splits(parts: Sequence[Split]) -> Split:
    """The label files' ids would collide, so the images and classes are numbered from 1."""
    images = enumerate((image for part in parts for image in part.images), 1)
    classes = parts[0].classes
    arrays: Any = {name: np.concatenate([getattr(p, name) for p in parts]) for name in _BOX_ARRAYS}
    return Split(
        parts[0].name,
        classes,
        tuple(range(1, len(classes) + 1)),
        tuple(replace(image, id=number, source_id=None) for number, image in images),
        np.concatenate([[0], *(np.diff(part.offsets) for part in parts)]).cumsum(),
        **arrays,
        dropped_box_count=sum(part.dropped_box_count for part in parts),
        is_model_labelled=any(part.is_model_labelled for part in parts),
    )
