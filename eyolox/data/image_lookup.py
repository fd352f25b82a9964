"""The rules that resolve a label's image reference to a file."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from eyolox.data import names
from eyolox.data.file_index import FileIndex
from eyolox.data.names import GENERIC_NAMES, fold_case, get_directory_key, get_stem, get_suffix
from eyolox.filesystem import get_relative_path
from eyolox.imaging.images import IMAGE_SUFFIXES

_MAX_FULL_SEARCH_DIRECTORIES = 8


class ImageLookupError(LookupError):
    """A reference matches no image, or all of `matches`."""

    def __init__(self, index: FileIndex, matches: Sequence[str] = ()) -> None:
        ambiguity = f"it could mean any of {names.format_list(matches)}; keep one"
        super().__init__(ambiguity if matches else f"there is no such image in {index.root}")
        self.matches = matches


@dataclass
class ImageFinder:
    index: FileIndex
    # The first reference to an unindexed image that has an indexed same-stem image, and that image.
    shadowed_image: tuple[str, str] | None = None

    @cached_property
    def images_by_stem(self) -> dict[str, dict[str, list[str]]]:
        """Case-folded stem → directory → file names."""
        table: dict[str, dict[str, list[str]]] = defaultdict(dict)
        for directory, file_names in self.index.images.items():
            for name in file_names:
                table[fold_case(get_stem(name))].setdefault(directory, []).append(name)
        return table

    @cached_property
    def _directories_by_key(self) -> dict[str, list[str]]:
        table = defaultdict(list)
        for directory in self.index.images:
            for key in _tokenize_path(self.index.root, directory)[0]:
                table[key].append(directory)
        return table

    def resolve_reference(self, reference: str, directory: str, file_stem: str = "") -> str:
        """Return the image at `directory/reference` or, if that path is stale, the nearest match.

        `file_stem` is that of a label file which is named after a subset, as `instances_val2` is.
        """
        reference = reference.strip().replace("\\", "/")
        if os.path.isfile(path := os.path.join(directory, reference)):
            path = os.path.normpath(path)
            if not self.shadowed_image and os.path.dirname(path) not in self.index.images:
                for parent, files in self.images_by_stem.get(fold_case(get_stem(path)), {}).items():
                    self.shadowed_image = path, os.path.join(parent, files[0])
            return path
        for variant in (reference, unquote(reference).rpartition("?d=")[2]):  # Label Studio's URLs
            name = variant.rpartition("/")[2]
            suffix = get_suffix(name)
            stem, suffix = (get_stem(name), suffix) if suffix in IMAGE_SUFFIXES else (name, "")
            if match := self._find_nearest(stem, suffix, variant, directory, file_stem):
                return match
        raise ImageLookupError(self.index)

    def find_labelled_image(self, label_path: str, reference: str = "") -> str:
        """Return the image with the stem of `label_path`, else the one that `reference` names."""
        directory, stem = os.path.dirname(label_path), get_stem(label_path)
        reference = reference.replace("\\", "/") or stem
        match = self._find_nearest(stem, "", reference, directory)
        return match or self.resolve_reference(reference, directory)

    def _find_nearest(
        self, stem: str, suffix: str, reference: str, directory: str, file_stem: str = ""
    ) -> str | None:
        """Rank the images that have `stem` by directory, because names such as 0001.jpg recur."""
        candidates, directories_by_key = (
            self.images_by_stem.get(fold_case(stem), {}),
            self._directories_by_key,
        )
        name, *parents = reversed(reference.split("/"))
        keys, tokens = _tokenize_path(self.index.root, directory)
        if subset_name := fold_case(file_stem).removeprefix("instances_"):
            key = get_directory_key(subset_name)
            subset_key = key if key in directories_by_key else names.search_split(file_stem)
            keys, tokens = keys | {subset_key} if subset_key else keys, tokens | {subset_name}

        def rank_images(directories: Iterable[str]) -> Iterator[tuple[tuple[int, ...], str]]:
            for other_directory in directories:
                components = other_directory.split(os.sep)
                pairs = zip(parents, reversed(components), strict=False)
                equal_pairs = takewhile(
                    lambda pair: fold_case(pair[0]) == fold_case(pair[1]), pairs
                )
                common_parents = [parent for parent, _ in equal_pairs]
                other_keys, other_tokens = _tokenize_path(self.index.root, other_directory)
                overlap = len(get_directory_keys(common_parents)) if common_parents else 0
                if (
                    not overlap
                    and other_keys - keys
                    and directories_by_key.keys() & (keys - other_keys)
                ):
                    continue  # train/1.jpg must not substitute for a missing val/1.jpg
                rank = (
                    -overlap,
                    len(keys ^ other_keys),
                    -len(common_parents),
                    len(tokens ^ other_tokens),
                )
                is_mask = fold_case(components[-1]) == "masks"
                for file in candidates.get(other_directory, ()):
                    if suffix in ("", get_suffix(file)):
                        is_inexact = name != file and name != get_stem(file)
                        is_other_name = name != file and fold_case(name) != fold_case(file)
                        yield (
                            (*rank, is_inexact, is_other_name, is_mask),
                            os.path.join(other_directory, file),
                        )

        matches = []
        if len(candidates) > _MAX_FULL_SEARCH_DIRECTORIES:  # as with a directory for each video
            groups = [
                directories_by_key[k]
                for k in sorted(keys | get_directory_keys(parents))
                if k in directories_by_key
            ]
            matches = select_best(rank_images(sorted(groups, key=len)[0])) if groups else []
        matches = matches or select_best(rank_images(candidates))
        if len(matches) > 1 and len(set(map(os.path.realpath, matches))) > 1:
            raise ImageLookupError(self.index, matches)
        return matches[0] if matches else None


def compute_distance(root: Path, directory: str, other_directory: str) -> tuple[int, ...]:
    """Count the differing keys, then names: `val1` is nearer to `val2` than to `train1`."""
    pairs = zip(_tokenize_path(root, directory), _tokenize_path(root, other_directory), strict=True)
    return tuple(len(a ^ b) for a, b in pairs)


def select_best(ranked_paths: Iterable[tuple[object, str]]) -> list[str]:
    """Return the paths that share the lowest rank."""
    sorted_paths = sorted(ranked_paths)
    return [path for rank, path in sorted_paths if rank == sorted_paths[0][0]]


def get_directory_keys(components: Iterable[str]) -> frozenset[str]:
    """Return the keys of the path components that distinguish subsets of a dataset."""
    return frozenset(map(get_directory_key, components)) - GENERIC_NAMES


def get_path_components(root: Path, directory: str) -> list[str]:
    """Return the components of `directory`, starting with the name of `root`."""
    return [c for c in get_relative_path(directory, root.parent).split(os.sep) if c != ".."]


@lru_cache(maxsize=1 << 16)
def _tokenize_path(root: Path, directory: str) -> tuple[frozenset[str], frozenset[str]]:
    """Return the keys and the case-folded names of the distinguishing components."""
    components = get_path_components(root, directory)
    return get_directory_keys(components), frozenset(map(fold_case, components)) - GENERIC_NAMES
