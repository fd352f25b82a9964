"""Disjoint calibration and evaluation images for an INT8 export."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from eyolox.data.dataset import Dataset, ImageRecord, Split
from eyolox.data.duplicates import SimilarityGraph
from eyolox.data.fingerprints import VALIDATION
from eyolox.data.names import select_training_name
from eyolox.data.splits import reorder_classes, select_evaluation_split
from eyolox.errors import EyoloxError
from eyolox.imaging.images import read_image_reduced
from eyolox.imaging.tiles import compute_levels
from eyolox.inference.letterbox import letterbox
from eyolox.inference.metadata import ModelInfo

MAX_CALIBRATION_IMAGES = 64


def split_calibration_data(dataset: Dataset, info: ModelInfo) -> tuple[list[ImageRecord], Split]:
    """Return the calibration images and the evaluation split: `eyolox eval`'s, if possible."""
    first_split = dataset.splits[select_training_name(dataset.splits)]
    other_splits = [split for split in dataset.splits.values() if split is not first_split]
    if other_splits or VALIDATION in info.fingerprints.find_split_ids(first_split):
        evaluation_split = select_evaluation_split(dataset, None, info.fingerprints)
    else:
        # Calibration needs few images, and AP needs many. Duplicates stay in the same split.
        graph = SimilarityGraph(first_split.paths)
        groups = graph.find_groups(max(len(first_split) // 5, 1))
        del groups[:: max(5, len(groups) // MAX_CALIBRATION_IMAGES)]
        evaluation_split = first_split.select_subset(
            sorted(index for group in groups for index in group), first_split.name
        )
    evaluation_paths = {image.path for image in evaluation_split.images}
    for split in (first_split, *other_splits):
        if candidates := [image for image in split.images if image.path not in evaluation_paths]:
            break
    if not candidates or not len(evaluation_split.class_ids):
        raise EyoloxError(
            f"{dataset.root} has too few images: INT8 needs some to calibrate on, and others, with "
            "boxes, to measure AP on. Add labelled images."
        )
    count = min(len(candidates), MAX_CALIBRATION_IMAGES)
    indices = np.linspace(0, len(candidates) - 1, count, dtype=int)
    return [candidates[i] for i in indices], reorder_classes(evaluation_split, info.class_names)


def load_calibration_batches(
    images: Sequence[ImageRecord], info: ModelInfo
) -> list[NDArray[np.uint8]]:
    """Return batches of size 1, preprocessed as by `Detector`: one tile per image, if tiled."""
    size, batches, rng = info.input_size, [], np.random.default_rng(0)
    for image in images:
        pixels, full_hw = read_image_reduced(image.path, None if info.tile_scales else size)
        if info.tile_scales:
            level = compute_levels(full_hw, size, info.tile_scales)[0]
            tile_origins = level.list_tile_origins(size)
            top, left = tile_origins[rng.integers(len(tile_origins))]
            pixels = level.crop(pixels, top, left, size)
            full_hw = pixels.shape[0], pixels.shape[1]
        batches.append(letterbox(pixels, full_hw, size, pad_to_stride=info.resizable)[None])
    return batches
