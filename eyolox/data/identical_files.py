"""Detection of byte-identical files, which decodes no image and so suits every load."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

_TAIL_BYTES = 1024


def group_identical_files(paths: Sequence[str]) -> list[list[int]]:
    """Return the groups of two or more indices whose files are byte-identical."""
    groups = [list(range(len(paths)))]
    # The keys are in order of cost, and each is computed only for the remaining candidates.
    for key in (os.path.getsize, _hash_tail, _hash_file):
        groups = [subgroup for group in groups for subgroup in _group_by(group, paths, key)]
    return groups


def _group_by(
    indices: Iterable[int], paths: Sequence[str], key: Callable[[str], Hashable]
) -> list[list[int]]:
    groups = defaultdict(list)
    for index in indices:
        groups[key(paths[index])].append(index)
    return [group for group in groups.values() if len(group) > 1]


def _hash_tail(path: str) -> int:
    with open(path, "rb", buffering=0) as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return hash(file.read())


def _hash_file(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return hashlib.sha256(file.read()).digest()
