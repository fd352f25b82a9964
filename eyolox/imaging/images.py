"""Image I/O and resizing. Every decoded image is uint8 BGR, height × width × 3."""

import os
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import TiffImageFile

from eyolox.errors import EyoloxError
from eyolox.filesystem import write_atomically
from eyolox.imaging.bit_depth import convert_to_8_bits
from eyolox.imaging.header import ImageFile, open_image_file, parse_header
from eyolox.imaging.sizes import compute_resize_ratio, compute_resized_shape

WRITABLE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".avif"}
)
IMAGE_SUFFIXES = WRITABLE_SUFFIXES | {".jpe", ".jp2", ".j2k", ".pgm", ".ppm", ".pnm", ".tga"}

ImageBGR = NDArray[np.uint8]

_JPEG_REDUCTIONS = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
    1: cv2.IMREAD_COLOR,
}
_FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # by EXIF orientation, after any transpose
_MIN_CONTRAST = 32  # grey levels


def read_image(path: ImageFile, *, apply_exif: bool = True) -> ImageBGR:
    """Decode a file. An ordinary JPEG or PNG gives the same pixels as `cv2.imread`."""
    return read_image_reduced(path, None, apply_exif=apply_exif)[0]


def read_image_reduced(
    path: ImageFile, fit_hw: tuple[int, int] | None, *, apply_exif: bool = True
) -> tuple[ImageBGR, tuple[int, int]]:
    """Return the image and its full (height, width), for later downscaling to `fit_hw`.

    A large JPEG is decoded at 1/2, 1/4 or 1/8 size, but never below the downscaled size.
    """
    with open_image_file(path) as file:
        header, undecoded_image = parse_header(file)
        full_hw = header.oriented_hw if apply_exif else header.stored_hw
        if undecoded_image is None:
            step = 1 if fit_hw is None else min(compute_reduction_factor(full_hw, fit_hw), 8)
            image = _decode_file(file, _JPEG_REDUCTIONS[step] | cv2.IMREAD_IGNORE_ORIENTATION)
        elif header.format == "PNG":  # Pillow would truncate 16-bit colour to its high byte
            image = to_bgr(_decode_file(file, cv2.IMREAD_UNCHANGED))
        elif isinstance(undecoded_image, Image.Image):
            image = to_bgr(_convert_pillow_image(undecoded_image))
        elif undecoded_image.has_direct_color:
            image = _apply_exif_orientation(
                to_bgr(undecoded_image.read_bands()), undecoded_image.orientation
            )
        elif undecoded_image.is_cmyk:
            file.seek(0)
            image = to_bgr(_convert_pillow_image(TiffImageFile(file)))
        else:
            image = to_bgr(_decode_file(file, cv2.IMREAD_UNCHANGED))
    return _apply_exif_orientation(image, header.orientation if apply_exif else 1), full_hw


def to_bgr(image: NDArray[Any] | Image.Image) -> ImageBGR:
    """Convert a PIL image (with EXIF orientation), or a grey, BGR or BGRA array of any depth.

    A uint8 BGR array is returned without a copy.
    """
    if isinstance(image, Image.Image):
        image = _convert_pillow_image(ImageOps.exif_transpose(image))
    pixels = image[..., None] if image.ndim == 2 else image
    if pixels.ndim != 3 or pixels.shape[2] > 4 or not pixels.size or image.dtype.kind not in "buif":
        raise EyoloxError(
            "Expected an image of height × width, with 1 to 4 channels last, "
            f"but got {image.dtype} of shape {image.shape}."
        )
    has_alpha = pixels.shape[2] in (2, 4)
    color = convert_to_8_bits(pixels[..., :-1] if has_alpha else pixels)
    if color.shape[2] == 1:
        color = np.repeat(color, 3, axis=2)
    color = np.ascontiguousarray(color)
    return _composite_alpha(color, pixels[..., -1]) if has_alpha else color


def write_image(path: str | os.PathLike[str], image_bgr: ImageBGR) -> None:
    """Write the image atomically, in the format of the suffix of `path`."""
    path = Path(path)
    if path.suffix.lower() not in WRITABLE_SUFFIXES:
        raise EyoloxError(f"Cannot write {path}: use an image suffix, such as .jpg or .png.")
    is_encoded, encoded_bytes = cv2.imencode(
        path.suffix.lower().replace(".jfif", ".jpg"), image_bgr
    )
    if not is_encoded:
        raise EyoloxError(f"Cannot write {path}: the format cannot hold this image. Use .png.")
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(encoded_bytes.tobytes())


def resize_to_fit(image: ImageBGR, size_hw: tuple[int, int]) -> tuple[ImageBGR, float]:
    """Return a copy that is scaled up or down to fit `size_hw`, and the scale."""
    height, width = compute_resized_shape(image.shape, size_hw)
    resized_image = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    return np.asarray(resized_image, np.uint8), compute_resize_ratio(image.shape, size_hw)


def downscale_to_fit(
    image: ImageBGR, size_hw: tuple[int, int], full_hw: tuple[int, int] | None = None
) -> ImageBGR:
    """Like `resize_to_fit`, but averaging pixel blocks first, as reduced JPEG decoding does.

    `full_hw` is the size of `image` before any reduced decoding.
    """
    height, width = compute_resized_shape(full_hw or image.shape, size_hw)
    if (step := compute_reduction_factor(image.shape, size_hw)) > 1:
        if any(padding := [-length % step for length in image.shape[:2]]):
            padded_image = cv2.copyMakeBorder(
                image, 0, padding[0], 0, padding[1], cv2.BORDER_REPLICATE
            )
            image = np.asarray(padded_image, np.uint8)
        for iteration in range(step.bit_length() - 1):  # much faster than one large step
            # OpenCV rounds halves up. Inverting every second step cancels that bias.
            image = ~_halve_image(~image) if iteration % 2 else _halve_image(image)
    return np.asarray(cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR), np.uint8)


def resize_for_training(image: ImageBGR, size_hw: tuple[int, int], antialias: bool) -> ImageBGR:
    return downscale_to_fit(image, size_hw) if antialias else resize_to_fit(image, size_hw)[0]


def compute_reduction_factor(image_hw: tuple[int, ...], size_hw: tuple[int, int]) -> int:
    """Return the largest power of two by which `image_hw` can be reduced and fill `size_hw`."""
    return 1 << max(int(1 / compute_resize_ratio(image_hw, size_hw)).bit_length() - 1, 0)


def _halve_image(image: ImageBGR) -> ImageBGR:
    halved_image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return np.asarray(halved_image, np.uint8)


def _decode_file(file: BinaryIO, flags: int) -> NDArray[Any]:
    file.seek(0)
    if (pixels := cv2.imdecode(np.frombuffer(file.read(), np.uint8), flags)) is None:
        raise ValueError("the file is damaged or truncated")
    return pixels


def _convert_pillow_image(image: Image.Image) -> NDArray[Any]:
    if image.mode.startswith(("I", "F")):  # grey, deeper than 8 bits
        return np.asarray(image)
    if image.has_transparency_data:
        return cv2.cvtColor(np.asarray(image.convert("RGBA")), cv2.COLOR_RGBA2BGRA)
    return cv2.cvtColor(np.asarray(image.convert("RGB")), cv2.COLOR_RGB2BGR)


def _apply_exif_orientation(image: NDArray[Any], orientation: int) -> ImageBGR:
    if orientation >= 5:
        image = cv2.transpose(image)
    if orientation in _FLIP_CODES:
        image = cv2.flip(image, _FLIP_CODES[orientation])
    return image


def _composite_alpha(color: ImageBGR, alpha: NDArray[Any]) -> ImageBGR:
    """Composite on white, black or grey: whichever contrasts with the most opaque pixels."""
    if alpha.min() == alpha.max():
        return color
    opacity = alpha.astype(np.float32) / float(alpha.max())
    visible_pixels = cv2.cvtColor(color, cv2.COLOR_BGR2GRAY)[opacity > 0.5].astype(np.int16)
    background = min(
        (255, 0, 128), key=lambda v: int((abs(visible_pixels - v) < _MIN_CONTRAST).sum())
    )
    blended_image = cv2.blendLinear(color, np.full_like(color, background), opacity, 1 - opacity)
    return np.asarray(blended_image, np.uint8)
