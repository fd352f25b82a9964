"""The perceptual descriptor of an image: a small grey thumbnail, cached by directory."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from glob import escape, iglob
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from eyolox.errors import EyoloxError
from eyolox.filesystem import evict_entries, get_cache_directory, write_atomically
from eyolox.imaging.images import ImageBGR, read_image_reduced
from eyolox.resource_limits import get_cpu_count

THUMBNAIL_PX = 48
MAX_CACHE_BYTES = 2 << 30
DECODED_HW = (128, 128)  # enough pixels for each one of the thumbnail to be an average
_VERSION = 2  # increment when `_read_thumbnail` returns different pixels
_ENTRY_TYPE = np.dtype([("key", "V16"), ("pixels", np.uint8, (THUMBNAIL_PX, THUMBNAIL_PX))])

Thumbnails = NDArray[np.uint8]  # (image, THUMBNAIL_PX, THUMBNAIL_PX), whatever the aspect ratio


def read_thumbnails(paths: Sequence[str]) -> Thumbnails:
    """Return a thumbnail for each path. That of an unreadable file is black."""
    thumbnails = np.zeros((len(paths), THUMBNAIL_PX, THUMBNAIL_PX), np.uint8)
    indices_by_directory = defaultdict(list)
    for index, path in enumerate(paths):
        indices_by_directory[os.path.dirname(path)].append(index)
    with (
        ThreadPoolExecutor(min(get_cpu_count(), 8)) as pool,
        tqdm(None, "Reading images", len(paths), leave=False, delay=1, disable=None) as bar,
    ):
        for directory, indices in indices_by_directory.items():
            array = load_array(name := _hash_values(_VERSION, directory).hex())
            entries = (
                {}
                if array is None
                else dict(zip(array["key"].tolist(), array["pixels"], strict=True))
            )
            paths_by_key = [(_compute_file_key(paths[index]), paths[index]) for index in indices]
            missing_paths = {key: path for key, path in paths_by_key if key not in entries}
            bar.update(len(indices) - len(missing_paths))
            results = pool.map(_read_thumbnail, missing_paths.values(), buffersize=64)
            for key, pixels in zip(missing_paths, results, strict=True):
                entries[key] = pixels
                bar.update()
            thumbnails[indices] = [entries[key] for key, _ in paths_by_key]
            if missing_paths:  # the entries of changed and deleted files are dropped
                keys = set(map(_compute_file_key, iglob(os.path.join(escape(directory), "*"))))
                store_array(
                    name, np.array([e for e in entries.items() if e[0] in keys], _ENTRY_TYPE)
                )
    with suppress(OSError):  # another process is evicting too
        cache_files = get_cache_directory("thumbnails").iterdir()
        evict_entries(cache_files, lambda sizes: sum(sizes[:-1]) > MAX_CACHE_BYTES)
    return thumbnails


def load_array(name: str) -> NDArray[Any] | None:
    """Return None if the cached array is absent or damaged."""
    with suppress(OSError, ValueError, EOFError):
        return np.load(get_cache_directory("thumbnails") / f"{name}.npy")
    return None


def store_array(name: str, array: NDArray[Any]) -> None:
    """Without a writable cache, the array is computed again next time."""
    path = get_cache_directory("thumbnails") / f"{name}.npy"
    with suppress(EyoloxError), write_atomically(path) as temporary_path:
        np.save(temporary_path, array)


def _read_thumbnail(path: str) -> NDArray[np.uint8]:
    try:
        image, _ = read_image_reduced(path, DECODED_HW)
    except EyoloxError:  # the command that needs its pixels reports it
        return np.zeros((THUMBNAIL_PX, THUMBNAIL_PX), np.uint8)
    return make_thumbnail(image)


def make_thumbnail(image: ImageBGR) -> NDArray[np.uint8]:
    grey_image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    size_wh = THUMBNAIL_PX, THUMBNAIL_PX
    return np.asarray(cv2.resize(grey_image, size_wh, interpolation=cv2.INTER_AREA), np.uint8)


def _hash_values(*values: object) -> bytes:
    return hashlib.sha256(ascii(values).encode()).digest()[:16]


def _compute_file_key(path: str) -> bytes:
    """The change time exposes a file that was replaced by one of equal size and mtime."""
    with suppress(OSError):
        stat = os.stat(path)
        return _hash_values(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return bytes(16)
