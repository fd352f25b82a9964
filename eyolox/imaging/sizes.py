"""Network input sizes, and the resize ratios of images."""

from numbers import Integral

from eyolox.errors import OptionError

FINEST_STRIDE, STRIDE = 8, 32
SMALL_MODEL_HW, LARGE_MODEL_HW = (416, 416), (640, 640)  # YOLOX's: nano and tiny; s and larger
MAX_INPUT_SIZE = 16384

Size = int | tuple[int, int]


def round_size(size: Size) -> tuple[int, int]:
    """Return a side or (height, width) as (height, width), rounded up to multiples of `STRIDE`."""
    lengths = tuple(size) if isinstance(size, tuple | list) else (size, size)
    is_in_range = all(
        isinstance(length, Integral) and 0 < length <= MAX_INPUT_SIZE for length in lengths
    )
    if len(lengths) != 2 or not is_in_range:
        raise OptionError(
            f"A size is one side or (height, width), of 1 to {MAX_INPUT_SIZE} pixels, not {size!r}."
        )
    height, width = (int(length + -length % STRIDE) for length in lengths)
    return height, width


def compute_resize_ratio(image_hw: tuple[int, ...], size_hw: tuple[int, int]) -> float:
    """Return the largest scale at which `image_hw` fits in `size_hw`."""
    return min(size_hw[0] / image_hw[0], size_hw[1] / image_hw[1])


def compute_resized_shape(image_hw: tuple[int, ...], size_hw: tuple[int, int]) -> tuple[int, int]:
    """Return the (height, width) of `resize_to_fit`: YOLOX's rounding, but at least 1 px."""
    ratio = compute_resize_ratio(image_hw, size_hw)
    return max(1, int(image_hw[0] * ratio)), max(1, int(image_hw[1] * ratio))
