"""The rules that assign files to splits, from list files and directory names."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import cache

from eyolox.data import names
from eyolox.data.context import ReadContext
from eyolox.data.file_index import FileIndex, Listing
from eyolox.data.image_lookup import get_directory_keys, get_path_components
from eyolox.data.names import SPLITS, format_list, get_stem, parse_sibling_splits, search_split
from eyolox.data.problems import LabelError
from eyolox.filesystem import find_common_directory


def build_split_lookup(index: FileIndex) -> Callable[[str], str | None]:
    """Return a function that maps a directory to the split that its innermost component names."""
    split_by_name: dict[str, str] = {}  # for partial matches, which depend on their siblings
    for siblings in index.subdirectories.values():
        subsets = [name for name in siblings if get_directory_keys([name])]
        splits = parse_sibling_splits(subsets)
        if len(splits) == len(subsets) or sum(split != "test" for split in splits.values()) > 1:
            split_by_name |= splits

    @cache
    def get_split(directory: str) -> str | None:
        components = [
            c for c in get_path_components(index.root, directory) if get_directory_keys([c])
        ]
        if len(components) > 1 and components[0] == index.root.name:  # root counts only on its own
            del components[0]
        candidates = (
            split_by_name.get(component) or names.parse_split(component)
            for component in components[::-1]
        )
        return next(filter(None, candidates), None)

    return get_split


def find_split_lists(index: FileIndex, is_list: Callable[[str], bool]) -> dict[str, str]:
    """Map the txt files that are named after a split, and satisfy `is_list`, to that split."""
    by_directory: dict[str, dict[str, str]] = defaultdict(dict)
    for path in index.iter_files(".txt"):
        if search_split(get_stem(path)) and is_list(path):
            by_directory[os.path.dirname(path)][get_stem(path)] = path
    groups = by_directory.values()
    return {paths[stem]: s for paths in groups for stem, s in parse_sibling_splits(paths).items()}


def reject_folds(list_paths: Collection[str], split_lists: Listing) -> None:
    """Raise for cross-validation folds, whose union would validate on training images."""
    train_list_count = sum(search_split(get_stem(path)) == "train" for path in list_paths)
    if train_list_count > 1 and not set(split_lists.get("train", ())).isdisjoint(
        split_lists.get("val", ())
    ):
        list_names = format_list(map(os.path.basename, list_paths))
        reason = f"the lists {list_names} put images in both train and val; keep one list for each"
        raise LabelError(find_common_directory(list_paths), reason)


def assign_splits(context: ReadContext, split_lists: Listing, paths: Iterable[str]) -> Listing:
    """Assign `paths` by the lists, then by directory. The remainder is train, if that is empty."""
    splits: dict[str, list[str]] = defaultdict(
        list, {k: list(v) for k, v in split_lists.items() if v}
    )
    listed_paths, get_split = set[str]().union(*splits.values()), build_split_lookup(context.index)
    unassigned_paths: list[str] = []
    for path in paths:
        if path not in listed_paths:
            split = get_split(os.path.dirname(path))
            (splits[split] if split and not split_lists.get(split) else unassigned_paths).append(
                path
            )

    if (trainval_paths := splits.pop("trainval", [])) and not (
        "train" in splits and "val" in splits
    ):
        val_paths = set(splits.get("val", ()))
        splits["train"] = [path for path in trainval_paths if path not in val_paths] + splits[
            "train"
        ]
    elif trainval_paths:
        assigned_paths = {*splits["train"], *splits["val"]}
        unassigned_paths += [path for path in trainval_paths if path not in assigned_paths]
    if not splits.get("train"):
        splits["train"] = unassigned_paths
    elif unassigned_paths:
        context.mark_unused(unassigned_paths)
        file_names = format_list(map(os.path.basename, unassigned_paths))
        reason = f"labelled images that are in no split are left out: {file_names}"
        context.problems.add_warning(
            find_common_directory(unassigned_paths) or context.index.root, reason
        )
    return {name: list(dict.fromkeys(splits[name])) for name in SPLITS if splits.get(name)}


def warn_unlabelled(context: ReadContext, paths: Iterable[str], action: str) -> None:
    by_directory = defaultdict(list)
    for directory, name in map(os.path.split, paths):
        by_directory[directory].append(name)
    for directory, file_names in by_directory.items():
        reason = f"images without a label file are {action}: {format_list(file_names)}"
        context.problems.add_warning(directory, reason)
