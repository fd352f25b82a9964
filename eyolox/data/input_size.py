"""Selection of the input size and tile scales at which a dataset's objects are detectable."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from eyolox.data.dataset import Split
from eyolox.data.names import format_list
from eyolox.imaging.sizes import FINEST_STRIDE, STRIDE, round_size
from eyolox.imaging.tiles import FULL_IMAGE_SCALE, OVERLAP, count_tiles

# Sizes of boxes are their shorter sides, in pixels of the network's input.
TARGET_BOX_PX, TARGET_PERCENTILE = 16, 10  # 90% of the boxes span two finest-stride cells
TILING_THRESHOLD_PX, TILING_PERCENTILE = 12, 25  # at the maximum input size
MIN_CLASS_BOX_COUNT = 10  # a class with fewer boxes does not determine the scale
MAX_SIZE_FACTOR = 1.6  # of the model's default size: 416 to 640, and 640 to 1024
MIN_TILING_GAIN = 1.5  # the resolution factor that justifies the cost of tiling
TILE_SCALE_STEP = 4  # the ratio between consecutive tile scales


@dataclass(frozen=True)
class Scale:
    size_hw: tuple[int, int]  # of the input, and so of a tile
    tile_scales: tuple[float, ...] = ()  # empty if tiling is off


def select_scale(
    split: Split,
    default_hw: tuple[int, int],
    size_hw: tuple[int, int] | None = None,
    tile: bool | None = None,
    min_hw: tuple[int, int] | None = None,
) -> Scale:
    """Return the smallest sufficient input size for full images, or else tile scales.

    `default_hw` is the model's default size, and the minimum unless `min_hw` is set. `size_hw`
    and `tile` are the user's options. A small `size_hw` does not by itself enable tiling.
    """
    min_hw = size_hw or min_hw or default_hw
    height, width = (int(length * MAX_SIZE_FACTOR) // STRIDE * STRIDE for length in default_hw)
    max_hw = max(height, min_hw[0]), max(width, min_hw[1])
    if tile or (tile is None and _needs_tiles(split, max_hw)):
        return Scale(min_hw, _select_tile_scales(split, min_hw))
    if size_hw:
        return Scale(size_hw)
    ratios = _compute_resize_ratios(split, min_hw)
    min_factor = TARGET_BOX_PX / _find_small_size(
        split, compute_box_sizes(split, min_hw), TARGET_PERCENTILE
    )
    factor = max(min(min_factor, 1 / np.median(ratios)), 1)  # enlarging an image adds no detail
    height, width = (min(int(a * factor), b) for a, b in zip(min_hw, max_hw, strict=True))
    return Scale(round_size((height, width)))


def compute_box_sizes(
    split: Split, size_hw: tuple[int, int], scale: float = FULL_IMAGE_SCALE
) -> NDArray[np.float64]:
    """Return each box's shorter side in input pixels, for full images or tiles at `scale`."""
    return split.box_sizes_wh.min(1) * np.maximum(_compute_resize_ratios(split, size_hw), scale)


def describe_scale(scale: Scale, split: Split, default_hw: tuple[int, int]) -> str:
    """Describe `scale`, its box sizes, and its cost relative to full images at `default_hw`."""
    finest_scale = scale.tile_scales[0] if scale.tile_scales else FULL_IMAGE_SCALE
    default_px = np.percentile(compute_box_sizes(split, default_hw), TARGET_PERCENTILE)
    sizes = compute_box_sizes(split, scale.size_hw, finest_scale)
    selected_px, warning = (
        np.percentile(sizes, TARGET_PERCENTILE),
        _describe_tiny_classes(split, sizes),
    )
    mode, tile_count = f"full images at {_format_size(scale.size_hw)}", 1.0
    if scale.tile_scales:
        mode = f"tiles of {_format_size(scale.size_hw)} at {finest_scale:.0%} resolution"
        size_counts = Counter((image.height, image.width) for image in split.images)
        tile_counts = (
            n * count_tiles(hw, scale.size_hw, scale.tile_scales) for hw, n in size_counts.items()
        )
        tile_count = sum(tile_counts) / len(split)
    reason = f"90% of the boxes are at least {selected_px:.0f} px across"
    if scale == Scale(default_hw):
        return f"{mode}, the model's own size. {reason}.{warning}"
    cost = tile_count * np.prod(scale.size_hw) / np.prod(default_hw)
    return (
        f"{mode}. {reason}, against {default_px:.0f} px in full images at "
        f"{_format_size(default_hw)}. Inference costs about {cost:.1f} times as much.{warning}"
    )


def _find_small_size(split: Split, sizes: NDArray[np.float64], percentile: float) -> float:
    """Return that percentile of all boxes, or less if it would hide a class of small objects."""
    class_ids = np.flatnonzero(split.count_boxes_per_class() >= MIN_CLASS_BOX_COUNT)
    medians = (np.median(sizes[split.class_ids == class_id]) for class_id in class_ids)
    return float(min([np.percentile(sizes, percentile), *medians]))


def _describe_tiny_classes(split: Split, sizes: NDArray[np.float64]) -> str:
    medians = {i: np.median(sizes[split.class_ids == i]) for i in np.unique(split.class_ids)}
    names = [f"{split.classes[i]} ({px:.0f} px)" for i, px in medians.items() if px < FINEST_STRIDE]
    return f" Most boxes of these classes are too small to find: {format_list(names)}." * bool(
        names
    )


def _needs_tiles(split: Split, size_hw: tuple[int, int]) -> bool:
    sizes = [compute_box_sizes(split, size_hw, scale) for scale in (FULL_IMAGE_SCALE, 1)]
    full_px, tiled_px = (_find_small_size(split, x, TILING_PERCENTILE) for x in sizes)
    return bool(full_px < TILING_THRESHOLD_PX and tiled_px >= MIN_TILING_GAIN * full_px)


def _select_tile_scales(split: Split, tile_hw: tuple[int, int]) -> tuple[float, ...]:
    """Return the smallest sufficient scale, then coarser ones until all objects are covered."""
    short_sides, long_sides = np.sort(split.box_sizes_wh).T
    ratios = _compute_resize_ratios(split, tile_hw)
    sufficient_scales = (
        scale
        for scale in np.geomspace(1 / 32, 1, 41).round(3).tolist()
        if _find_small_size(split, short_sides * np.maximum(ratios, scale), TARGET_PERCENTILE)
        >= TARGET_BOX_PX
    )
    finest_scale = next(sufficient_scales, 1.0)
    scales = [finest_scale if finest_scale > np.median(ratios) else 1.0]  # else tiling was forced
    while ((long_sides * scales[-1] > OVERLAP * min(tile_hw)) & (scales[-1] > ratios)).any():
        scales.append(scales[-1] / TILE_SCALE_STEP)
    return tuple(scales)


def _compute_resize_ratios(split: Split, size_hw: tuple[int, int]) -> NDArray[np.float64]:
    """Return, for each box, the ratio that resizes its image to fit `size_hw`."""
    return np.divide(size_hw, split.box_image_sizes_hw).min(1)


def _format_size(size_hw: tuple[int, int]) -> str:
    return "×".join(map(str, size_hw[:1] if size_hw[0] == size_hw[1] else size_hw)) + " px"
