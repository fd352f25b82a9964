"""Conversion of deep and float pixels to 8 bits.

An image whose values fill a standard range (0–1, 8 bits, 10 bits and so on) is scaled by that
range. Any other is contrast-stretched. No-data values and outliers influence neither.
"""

from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

_NEGATIVE_FILL_VALUES = (-9999, -32768)  # conventional, as is 0; files seldom declare them
_MAX_FILL_GAP = 8  # relative to the range of the other values
_MAX_MASK_LEVELS = _MIN_CORE_LEVELS = 16
_OUTLIER_PERCENT = 3  # at each end of the histogram
_MAX_SAMPLE_SIZE = 1 << 20
_MAX_OVERSHOOT = 0.2  # of a float range, which resizing and sharpening can exceed
# The 8-bit levels that count as filling a range. Gray floats above 1 are seldom photos.
_MIN_COLOR_CONTRAST, _MIN_GRAY_CONTRAST, _MIN_MEASUREMENT_CONTRAST = 32, 64, 160
_MAX_NOISE_LEVELS = 4  # limits the gain, so that small objects on a flat background keep detail


def convert_to_8_bits(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    """Convert height × width × channel `pixels` of any numeric type. uint8 is not copied."""
    if pixels.dtype == np.uint8:
        return pixels
    values = np.nan_to_num(pixels.astype(np.float32), copy=False, posinf=0, neginf=0)
    rows = values[:: 1 + values.size // _MAX_SAMPLE_SIZE]
    is_color, is_float = bool((rows != rows[..., :1]).any()), pixels.dtype.kind in "bf"
    sample = _remove_no_data(np.moveaxis(rows, 2, 0).ravel().astype(np.float64))
    if not sample.size:
        return np.zeros(pixels.shape, np.uint8)
    knots, widths = _find_segments(sample, is_float)
    step, contrast = _fit_standard_range(knots[0], knots[-1], is_float)
    gray_contrast = _MIN_MEASUREMENT_CONTRAST if is_float and step >= 1 else _MIN_GRAY_CONTRAST
    is_8_bit_photo = is_color and step <= 1 and contrast >= 0  # which may be dark
    is_core_visible = widths[1] >= _MIN_CORE_LEVELS * step or (widths == np.diff(knots)).all()
    fills_range = contrast >= (_MIN_COLOR_CONTRAST if is_color else gray_contrast)
    if widths.any() and not (is_8_bit_photo or (fills_range and is_core_visible)):
        segments = zip(pairwise(knots), (255 * widths / widths.sum()).tolist(), strict=True)
        terms = (
            (values.clip(a, b) - a) * (levels / (b - a)) for (a, b), levels in segments if b > a
        )
        values, step = reduce(np.add, terms), 1
    values = values.clip(0, 256 * step) * (1 / step)
    return (np.floor(values) if step > 1 else np.rint(values)).clip(0, 255).astype(np.uint8)


def _remove_no_data(sample: NDArray[np.float64]) -> NDArray[np.float64]:
    """Remove the conventional fill values, and a frequent value that is far from all others."""
    sample = sample[~np.isin(sample, _NEGATIVE_FILL_VALUES)]
    if len(levels := np.unique(sample[:: 1 + len(sample) // 2**16])) <= _MAX_MASK_LEVELS:
        return sample  # in a mask, 0 is a level like the others
    levels = levels[levels != 0]
    max_gap = _MAX_FILL_GAP * (levels[-2] - levels[1])
    ends = [levels[i] for i, j in ((0, 1), (-1, -2)) if abs(levels[i] - levels[j]) > max_gap]
    fill_values = [end for end in ends if 100 * np.mean(sample == end) > _OUTLIER_PERCENT / 2]
    return sample[~np.isin(sample, [0, *fill_values])]


def _fit_standard_range(low: float, high: float, is_float: bool) -> tuple[float, float]:
    """Return the smallest standard range's units per 8-bit level, and the levels that are used.

    The level count is -1 for signed data, which has no standard range.
    """
    overshoot = _MAX_OVERSHOOT * is_float
    step: float = 4 ** max(0, (int(max(high, 0) / (1 + overshoot)).bit_length() - 7) // 2)
    if is_float and high <= 2:
        step = 1 / 255
    return step, -1 if low < -overshoot * high else min(high / step, 255) - min(low / step, 255)


def _find_segments(
    sample: NDArray[np.float64], is_float: bool
) -> tuple[list[float], NDArray[np.float64]]:
    """Return the limits of the histogram's lower tail, core and upper tail, and their widths.

    A long tail is compressed, so that small bright objects and their background both keep detail.
    """
    low, high = np.percentile(sample, [_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT]).tolist()
    noise = abs(np.diff(sample.clip(low, high), prepend=low)).mean()
    max_width = high - low
    if _fit_standard_range(low, high, is_float)[1] < _MIN_GRAY_CONTRAST:  # it may be only noise
        max_width = max(max_width, (255 / _MAX_NOISE_LEVELS * noise or np.inf) - max_width)

    def find_tail_end(values: NDArray[np.float64], start: float, end: float) -> float:
        """The tail ends at a gap that is wider than all values before it."""
        values = np.minimum(values, np.roll(values, 1))  # erosion removes isolated pixels
        tail = np.append(end, np.sort(values[values > end]))
        is_gap = np.diff(tail) > np.maximum(tail[:-1] - start, max_width)
        return float(tail[np.append(is_gap, True).argmax()])

    knots = [-find_tail_end(-sample, -high, -low), low, high, find_tail_end(sample, low, high)]
    return knots, np.diff(knots).clip(max=max_width)
