"""The record by which a model recognizes its training and held-out images, wherever they are."""

import base64
import hashlib
import os
import posixpath
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from eyolox.data.dataset import Split
from eyolox.data.thumbnails import THUMBNAIL_PX, Thumbnails, read_thumbnails
from eyolox.filesystem import escape_surrogates, get_relative_path

UNKNOWN, TRAINING, VALIDATION = range(3)  # split ids
# Distances estimate the RMS difference of two images at 16×16, in grey levels at a fixed contrast.
MAX_DISTANCE = 3  # recompression and resizing stay below this
_MAX_DISTANCE_RATIO = 0.4
_MIN_MATCHED_FRACTION = 0.8  # two samples of one scene stay below two thirds
_NOMINAL_CONTRAST, _MIN_CONTRAST = 50, 10  # standard deviations
_GRID_SIZE, _DIMENSION_COUNT = 16, 32
# Part of the stored format. A hash, because a random generator's stream may change.
_PROJECTION_BYTES = hashlib.shake_256(b"eyolox").digest(_GRID_SIZE**2 * _DIMENSION_COUNT)
_PROJECTION = np.frombuffer(_PROJECTION_BYTES, np.uint8).reshape(_GRID_SIZE**2, -1) % 2 * 2.0 - 1


class SplitFingerprints(msgspec.Struct, frozen=True):
    """Each entry is 32 random projections of a thumbnail, too few to reconstruct it.

    In format versions 1 and 2, `trained_on` is empty, and `held_out` has a relative path, a tab
    and a file size for each image. An export of such a checkpoint has digests of these.
    """

    held_out: tuple[str, ...] = ()
    trained_on: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.held_out or self.trained_on)

    def with_images(self, train: Split, val: Split) -> SplitFingerprints:
        """Add the images of a run. A val split that the dataset defines is not recorded."""
        trained_on = (*self.trained_on, *_encode_images(train.paths))
        held_out = _encode_images(val.paths) if val.is_held_out else ()
        return SplitFingerprints(held_out, tuple(dict.fromkeys(trained_on)))

    def find_split_ids(self, split: Split, *, is_strict: bool = True) -> NDArray[np.int64]:
        """Return each image's recorded split, or `UNKNOWN`.

        New images from a fixed camera are near the recorded ones too. With `is_strict`, they stay
        unknown, at the risk of missing such images if they have been saved again.
        """
        entries = np.unique(_decode_entries(self.held_out), axis=0)
        held_out_count = len(entries)
        training_entries = _decode_entries(sorted({*self.trained_on} - {*self.held_out}))
        entries = np.concatenate([entries, training_entries])
        split_ids = np.where(self._match_legacy_keys(split, is_strict), VALIDATION, UNKNOWN)
        if len(entries):
            indices = _match_vectors(_compute_vectors(split.paths), entries, is_strict)
            split_ids[indices >= 0] = VALIDATION
            split_ids[indices >= held_out_count] = TRAINING
        is_recorded = self.has_hold_out(split_ids) if is_strict else split_ids.any()
        if is_recorded and not self.trained_on:  # any other image may have been trained on
            split_ids[split_ids == UNKNOWN] = TRAINING
        return split_ids

    def decode_vectors(self) -> NDArray[np.float16]:
        """Return the fingerprints of all recorded images."""
        return _decode_entries(self.trained_on + self.held_out)

    def has_hold_out(self, split_ids: NDArray[np.int64]) -> bool:
        """Return whether `split_ids` includes at least half of the held-out images."""
        return 0 < len(self.held_out) <= 2 * int(np.sum(split_ids == VALIDATION))

    def find_training_copies(self, paths: Sequence[str]) -> NDArray[np.bool_]:
        """Return a mask of the images that are almost identical to a training image."""
        if not self.trained_on:
            return np.zeros(len(paths), bool)
        distances, _ = _find_nearest(_compute_vectors(paths), _decode_entries(self.trained_on))
        return distances[:, 0] < MAX_DISTANCE

    def _match_legacy_keys(self, split: Split, is_strict: bool) -> NDArray[np.bool_]:
        """Match by name and size, which survive a move; then by path, which survives a save."""
        keys = [hash_legacy_key(key).split("\t") for key in self.held_out if "\t" in key]
        if not keys:
            return np.zeros(len(split), bool)
        files = zip(get_relative_paths(split), map(os.path.getsize, split.paths), strict=True)
        images = np.array([hash_legacy_key(f"{path}\t{size}").split("\t") for path, size in files])
        name_digests, path_digests = zip(*keys, strict=True)
        is_match = np.isin(images[:, 0], name_digests)
        is_same_dataset = is_match.any() or not is_strict
        return is_match | (np.isin(images[:, 1], path_digests) & is_same_dataset)


def hash_legacy_key(key: str) -> str:
    """Replace a path and a size with two digests. Any other entry is returned unchanged."""
    path, _, size = key.rpartition("\t")
    if not (path and size.isdecimal()):
        return key
    texts = f"{posixpath.basename(path)}\t{size}", path
    return "\t".join(f"#{hashlib.sha256(text.encode()).hexdigest()[:16]}" for text in texts)


def get_relative_paths(split: Split) -> list[str]:
    paths = (get_relative_path(path, split.root) for path in split.paths)
    return [escape_surrogates(path.replace(os.sep, "/")) for path in paths]


def _compute_vectors(paths: Sequence[str]) -> NDArray[np.float16]:
    return project_thumbnails(read_thumbnails(paths))


def project_thumbnails(thumbnails: Thumbnails) -> NDArray[np.float16]:
    """Return each image's fingerprint as a vector."""
    blocks = thumbnails.reshape(len(thumbnails), *(_GRID_SIZE, THUMBNAIL_PX // _GRID_SIZE) * 2)
    pixels = blocks.mean((2, 4)).reshape(len(thumbnails), -1)
    pixels -= pixels.mean(1, keepdims=True)
    pixels *= _NOMINAL_CONTRAST / pixels.std(1, keepdims=True).clip(_MIN_CONTRAST)
    return (pixels @ _PROJECTION / np.sqrt(_PROJECTION.size)).astype("<f2")


def _encode_images(paths: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted(base64.b64encode(v.tobytes()).decode() for v in _compute_vectors(paths)))


def _decode_entries(entries: Iterable[str]) -> NDArray[np.float16]:
    data = b"".join(base64.b64decode(entry) for entry in entries if "\t" not in entry)
    return np.frombuffer(data, "<f2").reshape(-1, _DIMENSION_COUNT)


def _match_vectors(images: NDArray[Any], entries: NDArray[Any], is_strict: bool) -> Any:
    """Return each image's entry, where the two are each other's nearest, and otherwise -1."""
    images, image_indices = np.unique(images, axis=0, return_inverse=True)
    distances, indices = _find_nearest(images, entries)
    rows = np.flatnonzero(distances[:, 0] < MAX_DISTANCE)
    entry_distances, nearest_images = _find_nearest(entries[indices[rows, 0]], images)
    is_match = nearest_images[:, 0] == rows
    # Matches by chance are not much nearer than the second nearest image or entry.
    ratios = distances[rows, 0] / np.minimum(distances[rows, 1], entry_distances[:, 1])
    is_uncertain = is_strict and 0 < is_match.sum() < _MIN_MATCHED_FRACTION * max(
        len(images), len(entries)
    )
    if is_uncertain and np.median(ratios[is_match]) > _MAX_DISTANCE_RATIO:
        is_match &= ratios == 0
    is_matched_image = np.isin(np.arange(len(images)), rows[is_match])
    return np.where(is_matched_image, indices[:, 0], -1)[image_indices]


def _find_nearest(queries: NDArray[Any], references: NDArray[Any]) -> tuple[Any, Any]:
    """Return the distances and indices of the two nearest. A far one has an infinite distance.

    An identical reference needs no second one, and no search, which is slow within one scene.
    """
    from scipy.spatial import KDTree  # slow to import

    index_by_bytes = {vector.tobytes(): index for index, vector in enumerate(references)}
    indices = np.array([[index_by_bytes.get(q.tobytes(), -1)] * 2 for q in queries], int).reshape(
        -1, 2
    )
    distances, is_new = np.tile([0, np.inf], (len(queries), 1)), indices[:, 0] < 0
    distances[is_new], indices[is_new] = KDTree(references).query(
        queries[is_new], 2, distance_upper_bound=MAX_DISTANCE / _MAX_DISTANCE_RATIO
    )
    return distances, indices
