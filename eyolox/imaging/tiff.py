"""TIFF decoding. Bands may be colour, alpha, or other data such as near-infrared."""

from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile


class TiffPage:
    """The first image in a TIFF file."""

    def __init__(self, file: BinaryIO, byte_count: int) -> None:
        file.seek(0)
        pages: Any = TiffFile(file, name="image.tif").pages
        page = pages.first
        self.has_more_images = any(not (p.is_reduced or p.is_mask) for p in islice(pages, 1, None))
        end_offsets = np.add(page.dataoffsets, page.databytecounts)
        if end_offsets.max() > byte_count:
            raise ValueError("the file is truncated")
        self._page, self.orientation = page, int(page.tags.valueof("Orientation", 1))
        stored_hw = page.imagelength, page.imagewidth
        self.oriented_hw = stored_hw[::-1] if self.orientation >= 5 else stored_hw
        self.is_cmyk = page.photometric == PHOTOMETRIC.SEPARATED
        # Other photometric types, such as palette and CMYK, need OpenCV or Pillow.
        self.has_direct_color = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK)
        self.has_direct_color &= page.bitspersample >= 8

    def read_bands(self) -> NDArray[Any]:
        """Return BGR from the first three bands, or grey, then any alpha; without rotation."""
        page = self._page
        planes = page.asarray(squeeze=False)[:, 0]  # (separate band, height, width, mixed band)
        bands = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
        if bands.dtype != np.uint8:  # `convert_to_8_bits` skips zeros
            with suppress(ValueError):  # `page.nodata` rejects the usual float32 minimum
                bands[bands == float(page.tags.valueof("GDAL_NODATA", 0))] = 0
        first_extra_index = bands.shape[2] - len(page.extrasamples)
        extra_samples = enumerate(page.extrasamples, first_extra_index)
        alpha_indices = [
            index for index, type_ in extra_samples if type_ != EXTRASAMPLE.UNSPECIFIED
        ][:1]
        if first_extra_index == 4:  # OpenCV writes alpha without the ExtraSamples tag
            alpha_indices = [3]
        color_indices = [index for index in range(bands.shape[2]) if index not in alpha_indices]
        return bands[
            ...,
            (color_indices[2::-1] if len(color_indices) >= 3 else color_indices[:1])
            + alpha_indices,
        ]
