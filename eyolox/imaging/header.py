"""Parsing of image headers and detection of truncation, without decoding pixels."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from eyolox.errors import EyoloxError

if TYPE_CHECKING:
    from eyolox.imaging.tiff import TiffPage

MAX_PIXELS = 500_000_000
MAX_IMAGE_BYTES = 2 << 30

# Pillow identifies these, but has no decoder for them.
_UNSUPPORTED_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_EXIF, _JPEG_SCAN, _JPEG_END = 0xE1, 0xDA, b"\xff\xd9"
_JPEG_SEGMENT = struct.Struct(">BBH")
_MAX_JPEG_SEGMENTS = 1000
_JPEG_TAIL_BYTES = 1024

ImageFile = str | os.PathLike[str] | bytes  # a path, or a file's contents


class ImageError(EyoloxError):
    def __init__(self, path: str | os.PathLike[str], reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.cause = path, reason

    def format_message(self) -> str:
        return f"Cannot read the image {self.path}: {self.cause}."


class ImageHeader(NamedTuple):
    format: str
    stored_hw: tuple[int, int]
    orientation: int  # EXIF's 1 to 8
    has_more_images: bool = False  # pages or animation frames, of which only the first is read

    @property
    def oriented_hw(self) -> tuple[int, int]:
        return self.stored_hw[::-1] if self.orientation >= 5 else self.stored_hw


def read_header(path: ImageFile) -> ImageHeader:
    """Raise `ImageError` for a file that is missing, truncated, too large or not an image."""
    with open_image_file(path) as file:
        header, undecoded_image = parse_header(file)
        if isinstance(undecoded_image, Image.Image):
            (undecoded_image.verify if header.format == "PNG" else undecoded_image.load)()
        return header


@contextmanager
def open_image_file(path: ImageFile) -> Iterator[BinaryIO]:
    """Open an image file, and convert any exception in the block to `ImageError`."""
    name = f"in {len(path):,} bytes" if isinstance(path, bytes) else path
    try:
        with io.BytesIO(path) if isinstance(path, bytes) else open(path, "rb", 4096) as file:
            yield file
    except UnidentifiedImageError:
        raise ImageError(name, "it is not an image in a known format") from None
    except Exception as error:  # decoders raise many types on damaged files
        raise ImageError(name, getattr(error, "strerror", None) or str(error)) from error


def parse_header(file: BinaryIO) -> tuple[ImageHeader, Image.Image | TiffPage | None]:
    """Return the header and the undecoded image, which is None for a complete JPEG."""
    byte_count = file.seek(0, os.SEEK_END)
    file.seek(0)
    if not byte_count:
        raise ValueError("the file is empty")
    if byte_count > MAX_IMAGE_BYTES:
        raise ValueError(f"the file is larger than the limit of {MAX_IMAGE_BYTES >> 30} GiB")
    image: Image.Image | TiffPage | None = None
    if file.read(4) in TiffImagePlugin.PREFIXES:
        from eyolox.imaging import tiff

        image = tiff.TiffPage(file, byte_count)
        header = ImageHeader("TIFF", image.oriented_hw, 1, image.has_more_images)  # is oriented
    elif jpeg := _parse_jpeg_header(file, byte_count):
        header = jpeg
    else:
        image = _open_with_pillow(file)
        orientation = _parse_orientation(image.info.get("exif"))
        is_animated = getattr(image, "is_animated", False)
        header = ImageHeader(image.format or "", image.size[::-1], orientation, is_animated)
    height, width = header.stored_hw
    if height * width > MAX_PIXELS:
        raise ValueError(f"{width}×{height} is more than the limit of {MAX_PIXELS:,} pixels")
    return header, image


def _open_with_pillow(file: BinaryIO) -> Image.Image:
    file.seek(0)
    signature = file.read(4)
    file.seek(0)
    # Image.open would apply Pillow's pixel limit, which aerial images exceed.
    if signature == b"\x89PNG":
        return PngImagePlugin.PngImageFile(file)
    return Image.open(file, formats=list_pillow_formats())


@cache
def list_pillow_formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in Image.ID if name not in _UNSUPPORTED_FORMATS)


def _parse_jpeg_header(file: BinaryIO, byte_count: int) -> ImageHeader | None:
    """Return None unless `file` is a complete JPEG. Pillow would slow the loading of COCO."""
    file.seek(0)
    if file.read(2) != b"\xff\xd8":
        return None
    stored_hw, exif = (0, 0), None
    for _ in range(_MAX_JPEG_SEGMENTS):
        prefix, marker, length = _JPEG_SEGMENT.unpack(file.read(4).ljust(4))
        if prefix != 0xFF or marker == 0xFF or length < 2:
            return None
        if marker == _JPEG_SCAN:
            is_complete = all(stored_hw) and _has_end_marker(file, byte_count)
            return ImageHeader("JPEG", stored_hw, _parse_orientation(exif)) if is_complete else None
        payload = file.read(length - 2)
        if marker in _JPEG_FRAMES and len(payload) >= 5:
            stored_hw = struct.unpack_from(">HH", payload, 1)
        elif marker == _JPEG_EXIF and exif is None and payload.startswith(b"Exif\0"):
            exif = payload
    return None


def _has_end_marker(file: BinaryIO, byte_count: int) -> bool:
    scan_start = file.tell()
    file.seek(max(byte_count - _JPEG_TAIL_BYTES, scan_start))
    if _JPEG_END in file.read():
        return True
    file.seek(scan_start)  # phones append metadata after the end marker
    return _JPEG_END in file.read()


def _parse_orientation(exif_bytes: bytes | None) -> int:
    """Return 1 for missing or corrupt EXIF data, as viewers and labelling tools assume."""
    if not exif_bytes:
        return 1
    exif = Image.Exif()
    try:
        exif.load(exif_bytes)
        orientation = exif.get(ExifTags.Base.Orientation, 1)
    except SyntaxError, struct.error:
        return 1
    return int(orientation) if orientation in range(1, 9) else 1
