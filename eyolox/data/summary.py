"""Class statistics and the label preview for `eyolox check`."""

import os
from itertools import compress

import numpy as np

from eyolox.data.dataset import Dataset
from eyolox.data.duplicates import describe_leak, find_leaked_images
from eyolox.data.fingerprints import SplitFingerprints
from eyolox.data.hold_out import describe_unvalidated_classes
from eyolox.data.names import format_list
from eyolox.data.problems import ProblemList
from eyolox.imaging.drawing import draw_boxes, make_image_grid
from eyolox.imaging.fonts import get_display_name
from eyolox.imaging.images import ImageBGR, read_image_reduced, resize_to_fit
from eyolox.imaging.sizes import compute_resize_ratio

RARE_BOX_THRESHOLD, RARE_FRACTION_THRESHOLD = 10, 0.05  # the fraction is of the largest class
_CELL_HW = (480, 480)


def find_rare_classes(dataset: Dataset) -> ProblemList:
    """Warn of classes with very few boxes: they are often misspellings, and their AP is noisy."""
    counts = {name: split.count_objects_per_class() for name, split in dataset.splits.items()}
    problems = ProblemList()
    if not counts:
        return problems
    train_counts = counts.get("train", np.sum([*counts.values()], axis=0))
    threshold = min(RARE_BOX_THRESHOLD, RARE_FRACTION_THRESHOLD * train_counts.max(initial=0))
    names = np.array(dataset.classes)
    if len(rare_ids := np.flatnonzero(train_counts < threshold)):
        classes = format_list((f"{names[i]} ({train_counts[i]})" for i in rare_ids), 20)
        problems.add_warning(dataset.root, f"classes with almost no boxes to train on: {classes}")
    return problems


def find_split_problems(dataset: Dataset) -> tuple[ProblemList, dict[str, int]]:
    """Return the warnings, and each evaluation split's count of near copies in training."""
    problems, leaked_counts = ProblemList(), {}
    if description := describe_unvalidated_classes(dataset.split("train"), dataset.split("val")):
        problems.add_warning(dataset.root, description)
    for name in filter(dataset.splits.__contains__, ("val", "test")):
        is_leaked = find_leaked_images(split := dataset.splits[name], SplitFingerprints())
        leaked_counts[name] = int(is_leaked.sum())
        if is_leaked.any():
            examples = format_list(map(os.path.basename, compress(split.paths, is_leaked)), 3)
            problems.add_warning(
                dataset.root, f"{describe_leak(leaked_counts[name], split)}: {examples}"
            )
    return problems, leaked_counts


def make_label_grid(dataset: Dataset, max_images: int = 16) -> ImageBGR:
    """Return a grid of evenly spaced images from each split, with their labels drawn."""
    images, captions = [], []
    for split in dataset.splits.values():
        count = min(len(split), max(1, max_images // len(dataset.splits)))
        for index in np.linspace(0, len(split) - 1, count).round().astype(int):
            record, rows = split.images[index], split.get_box_slice(index)
            image, full_hw = read_image_reduced(record.path, _CELL_HW, apply_exif=record.apply_exif)
            boxes = split.boxes_xyxy[rows] * compute_resize_ratio(full_hw, _CELL_HW)
            class_ids = split.class_ids[rows]
            labels = [get_display_name(split.classes[i], i) for i in class_ids]
            images.append(draw_boxes(resize_to_fit(image, _CELL_HW)[0], boxes, labels, class_ids))
            captions.append(f"{split.name}: {os.path.basename(record.path)}")
    return make_image_grid(images, captions, cell_px=_CELL_HW[0])
