"""Parsing of the text and numbers in label files."""

import json
import math
import os
import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from eyolox.data.problems import LabelError

MIB = 1 << 20
MAX_LIST_BYTES = 1024 * MIB
MAX_IMAGE_LABEL_BYTES = 32 * MIB

Box = tuple[float, float, float, float]


@contextmanager
def read_file(path: str, max_bytes: int) -> Iterator[bytes]:
    """Yield the file's bytes, and convert I/O and decoding errors in the block to `LabelError`."""
    try:
        if os.path.getsize(path) > max_bytes:
            raise LabelError(path, f"the file is larger than the limit of {max_bytes // MIB:,} MiB")
        with open(path, "rb") as file:
            yield file.read()
    except OSError as error:
        raise LabelError(path, f"cannot read the file: {error.strerror}") from error
    except UnicodeDecodeError as error:
        excerpt = bytes(error.object[max(0, error.start - 20) : error.end + 20])
        reason = f"the text is not UTF-8, near {repr(excerpt)[1:]}; save the file as UTF-8"
        raise LabelError(path, reason) from error
    except RecursionError as error:
        raise LabelError(path, "the file is nested too deeply") from error


def decode_text(data: bytes, errors: str = "strict") -> str:
    return data.decode(json.detect_encoding(data), errors)


def read_lines(path: str, max_bytes: int = MAX_LIST_BYTES) -> list[tuple[int, str]]:
    """Return the line number and stripped text of each non-blank line."""
    with read_file(path, max_bytes) as data:
        lines = enumerate(map(str.strip, decode_text(data).splitlines()), 1)
        return [(line_number, line) for line_number, line in lines if line]


def peek_text(path: str, byte_count: int = 4096) -> str:
    with open(path, "rb") as file:
        return decode_text(file.read(byte_count), "ignore").strip()


def parse_number(value: object, field_name: str) -> float:
    """Convert a number, or a string with a decimal point or comma."""
    try:
        if isinstance(value, str):
            integer_part, comma, fractional_part = value.strip().partition(",")
            if comma and len(fractional_part) == 3 and integer_part.lstrip("+-").strip("0"):
                raise ValueError  # 1,234 is 1234 or 1.234, depending on the locale
            return float(value.replace(",", "."))
        if isinstance(value, int | float):
            return float(value)
    except ValueError, OverflowError:
        pass
    actual_description = (
        "missing or NaN" if value is None else f"{reprlib.repr(value)}, not a plain number"
    )
    raise ValueError(f"{field_name} is {actual_description}")


def parse_flag(value: object, field_name: str) -> bool:
    text = str(value).strip().lower()
    if text in ("", "false", "no", "none", "unspecified"):
        return False
    return text in ("true", "yes") or parse_number(value, field_name) != 0


def parse_size(height: object, width: object) -> tuple[int, int]:
    """Return (0, 0) for an invalid size, which validation replaces with the image's."""
    with suppress(ValueError, OverflowError):
        return round(parse_number(height, "height")), round(parse_number(width, "width"))
    return 0, 0


def enclose_points(points_xy: list[float]) -> Box:
    xs, ys = points_xy[::2], points_xy[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def enclose_rotated_box(box_xyxy: Sequence[float], degrees: float) -> Box:
    """Return the axis-aligned bounds of a box that is rotated about its centre, as in CVAT."""
    x1, y1, x2, y2 = box_xyxy
    cos, sin = (abs(function(math.radians(degrees % 360))) for function in (math.cos, math.sin))
    half_w, half_h, x, y = abs(x2 - x1) / 2, abs(y2 - y1) / 2, (x1 + x2) / 2, (y1 + y2) / 2
    dx, dy = half_w * cos + half_h * sin, half_w * sin + half_h * cos
    return x - dx, y - dy, x + dx, y + dy
