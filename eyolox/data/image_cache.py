"""Decoded images in one memory-mapped file, which processes and runs share."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from loguru import logger
from numpy.typing import NDArray
from tqdm import tqdm

from eyolox.data.dataset import ImageRecord
from eyolox.errors import EyoloxError
from eyolox.filesystem import (
    evict_entries,
    get_cache_directory,
    remove_partial_files,
    write_atomically,
)
from eyolox.imaging.header import ImageError
from eyolox.imaging.images import ImageBGR, read_image, resize_for_training
from eyolox.imaging.sizes import compute_resized_shape
from eyolox.resource_limits import get_cpu_count

MAX_ENTRIES = 16
MAX_EVICTABLE_BYTES = 20 << 30  # of the entries besides the newest two: a run's train and val
_RESERVED_BYTES = 256 << 20  # left free on the disk, for checkpoints
_MAX_BUFFER_BYTES = 256 << 20  # of decoded images, while the file is built
_VERSION = 5  # increment when `read_image` returns different pixels

_MappedFile = tuple[NDArray[np.uint8], NDArray[np.int64]]


class ImageCache:
    """A file of the chunks that `make_chunks` returns, followed by each chunk's end offset."""

    def __init__(
        self, records: Sequence[ImageRecord], parameters: object, chunk_count: int, byte_count: int
    ) -> None:
        """`parameters` holds all other inputs of `make_chunks`. `byte_count` may be an estimate."""
        self._records, self._chunk_count, self._byte_count = tuple(records), chunk_count, byte_count
        self.path = get_cache_directory("images") / f"{self._compute_key(parameters)}.pixels"
        self._file = self._map_file() if records else None

    def make_chunks(self, image: ImageBGR) -> list[NDArray[np.uint8]]:
        raise NotImplementedError

    def get_chunk(self, index: int) -> NDArray[np.uint8]:
        if self._file is None:
            self._file = self._map_file()
        data, end_offsets = self._file
        return data[end_offsets[index - 1] if index else 0 : end_offsets[index]]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_file": None}

    def _compute_key(self, parameters: object) -> str:
        digest = hashlib.sha256(repr((_VERSION, parameters)).encode())
        for record in self._records:
            try:
                stat = os.stat(record.path)
            except OSError as error:
                raise ImageError(record.path, str(error.strerror)) from error
            shape = record.height, record.width, record.apply_exif
            identity = os.path.abspath(record.path), stat.st_size, stat.st_mtime_ns, shape
            digest.update(ascii(identity).encode())
        return digest.hexdigest()[:32]

    def _map_file(self) -> _MappedFile:
        """Map the file, after building it if it is missing or corrupt."""
        with suppress(FileNotFoundError, ValueError):
            return self._open_file()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_name("building.lock")):
            with suppress(FileNotFoundError, ValueError):  # another process may have built it
                return self._open_file()
            _free_disk_space(self.path.parent, self._byte_count)
            if (gigabytes := self._byte_count / 1e9) > 1:
                logger.info(f"Caching about {gigabytes:.0f} GB of images in {self.path.parent}")
            self._build_file()
            return self._open_file()

    def _open_file(self) -> _MappedFile:
        """Raise `ValueError` if the file is truncated."""
        os.utime(self.path)  # eviction is by mtime
        contents = np.asarray(np.memmap(self.path, np.uint8, "r"))
        offsets_start = -8 * self._chunk_count  # the int64 offsets follow the data
        data, end_offsets = contents[:offsets_start], contents[offsets_start:].view(np.int64)
        if end_offsets[-1] != len(data) or len(end_offsets) != self._chunk_count:
            raise ValueError(f"{self.path} is damaged")
        return data, end_offsets

    def _build_file(self) -> None:
        max_bytes = max(3 * record.height * record.width for record in self._records)
        buffer_size = min(max(_MAX_BUFFER_BYTES // max_bytes, 1), 64)
        sizes = []
        with (
            write_atomically(self.path) as temporary_path,
            temporary_path.open("wb") as file,
            ThreadPoolExecutor(min(8, get_cpu_count())) as pool,
        ):
            images = pool.map(self._read_chunks, self._records, buffersize=buffer_size)
            image_count = len(self._records)
            for chunks in tqdm(
                images, "Caching images", image_count, leave=False, delay=1, disable=None
            ):
                sizes += [file.write(np.ascontiguousarray(chunk).data) for chunk in chunks]
            file.write(np.cumsum(sizes, dtype=np.int64).data)

    def _read_chunks(self, record: ImageRecord) -> list[NDArray[np.uint8]]:
        image = read_image(record.path, apply_exif=record.apply_exif)
        if image.shape[:2] != (record.height, record.width):
            raise ImageError(record.path, "its size has changed since the labels were read")
        return self.make_chunks(image)


class ResizedImageCache(ImageCache):
    """`cache[i]` is a writable copy of `records[i]`'s image, resized to fit `size_hw`."""

    def __init__(
        self, records: Sequence[ImageRecord], size_hw: tuple[int, int], antialias: bool = False
    ) -> None:
        self._antialias = antialias
        self._size_hw = int(size_hw[0]), int(size_hw[1])
        self._sizes = [compute_resized_shape((r.height, r.width), size_hw) for r in records]
        byte_count = sum(3 * height * width for height, width in self._sizes)
        super().__init__(records, (self._size_hw, antialias), len(records), byte_count)

    def make_chunks(self, image: ImageBGR) -> list[NDArray[np.uint8]]:
        return [resize_for_training(image, self._size_hw, self._antialias)]

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, index: int) -> ImageBGR:
        return self.get_chunk(range(len(self))[index]).reshape(*self._sizes[index], 3).copy()


def _free_disk_space(directory: Path, required_bytes: int) -> None:
    """Evict the least recently used entries. Existing memory maps of them stay valid."""
    remove_partial_files(directory)
    entries = list(directory.glob("*.pixels"))

    def get_missing_bytes() -> int:
        return required_bytes + _RESERVED_BYTES - shutil.disk_usage(directory).free

    def is_over_limit(sizes: list[int]) -> bool:
        is_too_large = sum(sizes[:-1]) > MAX_EVICTABLE_BYTES
        return len(sizes) >= MAX_ENTRIES or is_too_large or get_missing_bytes() > 0

    # Evict nothing if the file would not fit even in an empty cache.
    if get_missing_bytes() <= sum(entry.stat().st_size for entry in entries):
        evict_entries(entries, is_over_limit)
    if (missing_bytes := get_missing_bytes()) > 0:
        raise EyoloxError(
            f"The image cache needs {required_bytes / 1e9:.2f} GB in {directory}, and the disk is "
            f"{missing_bytes / 1e9:.2f} GB short. Set EYOLOX_CACHE to a directory on a larger "
            "disk, or train with --cache none."
        )
