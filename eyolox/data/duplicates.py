"""Groups of images that show the same view, and so are not independent samples."""

import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from eyolox.data.dataset import Split
from eyolox.data.fingerprints import UNKNOWN, SplitFingerprints
from eyolox.data.near_copies import find_near_copies
from eyolox.data.thumbnails import read_thumbnails

_COPY_DISTANCE_RATIO = 0.25  # of the median link
_MAX_COPY_GROUP_SIZE = 4

Group = list[int]  # of image indices


class SimilarityGraph:
    """Links the near copies among `paths`. No result depends on their names or their order."""

    def __init__(self, paths: Sequence[str]) -> None:
        thumbnails = read_thumbnails(paths)
        self.hashes = np.array([zlib.crc32(thumbnail) for thumbnail in thumbnails])
        # Identical thumbnails are searched once, or they would be each other's only candidates.
        contents = thumbnails.reshape(len(paths), -1).view(f"V{thumbnails[0].size}")[:, 0]
        _, indices, self._nodes = np.unique(contents, return_index=True, return_inverse=True)
        self._links = sorted(find_near_copies(thumbnails[indices]))

    def find_groups(
        self, max_sizes: ArrayLike = np.inf, split_ids: ArrayLike = UNKNOWN
    ) -> list[Group]:
        """Merge along the links, nearest first, and return the groups in a pseudo-random order.

        A group contains no two known `split_ids`, and is no larger than its images' `max_sizes`.
        Where that is finite, only the few copies of an image join its known split.
        """
        size_limits, image_split_ids = (
            np.broadcast_to(x, len(self._nodes)) for x in (max_sizes, split_ids)
        )
        groups: list[Group] = [[] for _ in range(self._nodes.max() + 1)]
        for index, node in enumerate(self._nodes):
            groups[node].append(index)
        roots, root_split_ids = (
            list(range(len(groups))),
            [image_split_ids[group[0]] for group in groups],
        )
        max_copy_distance = _COPY_DISTANCE_RATIO * np.median([link[0] for link in self._links] or 0)
        for distance, *nodes in self._links:
            source, target = sorted((roots[node] for node in nodes), key=lambda r: len(groups[r]))
            known_split_ids = {root_split_ids[source], root_split_ids[target]} - {UNKNOWN}
            size, size_limit = (
                len(groups[source]) + len(groups[target]),
                size_limits[groups[source][0]],
            )
            can_merge = size <= size_limit
            if known_split_ids and size_limit < np.inf:
                can_merge = distance <= max_copy_distance and size <= _MAX_COPY_GROUP_SIZE
            if source != target and len(known_split_ids) < 2 and can_merge:
                for index in groups[source]:
                    roots[self._nodes[index]] = target
                groups[target] += groups[source]
                groups[source], root_split_ids[target] = [], next(iter(known_split_ids), UNKNOWN)
        return sorted(map(sorted, filter(None, groups)), key=lambda g: self.hashes[g].min())


def find_leaked_images(split: Split, fingerprints: SplitFingerprints) -> NDArray[np.bool_]:
    """Return a mask of the images that have a near copy in training.

    The training images are those of the dataset, and those that `fingerprints` records.
    """
    is_leaked = fingerprints.find_training_copies(split.paths)
    if split.training_paths:
        thumbnails = read_thumbnails(split.paths), read_thumbnails(split.training_paths)
        is_leaked[[link.query_index for link in find_near_copies(*thumbnails)]] = True
    return is_leaked


def describe_leak(leaked_count: int, split: Split) -> str:
    return (
        f"{leaked_count:,} of the {len(split):,} images in {split.name} have a near copy in "
        "training, such as an augmented copy or a frame of the same scene, so AP on new scenes "
        "may be much lower"
    )
