"""The rules that select the class names for each directory of YOLO labels."""

import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import Annotated

import msgspec

from eyolox.data.context import ReadContext
from eyolox.data.file_index import is_within
from eyolox.data.formats import parsing
from eyolox.data.formats.yolo_config import (
    CONFIG_SUFFIXES,
    MAX_CONFIG_BYTES,
    STANDARD_STEMS,
    Config,
    Names,
    is_config,
    read_config,
    read_names,
)
from eyolox.data.image_lookup import select_best
from eyolox.data.names import (
    LABEL_DIRECTORY_NAMES,
    format_list,
    get_class_key,
    get_stem,
    normalize_class_name,
    parse_split,
)
from eyolox.data.problems import LabelError, ProblemList

_CLASS_LIST_NAMES = ("classes.txt", "labels.txt", "names.txt", "class_names.txt")
_NOTES_NAME = "notes.json"  # Label Studio's class list, which has explicit ids
_NOT_COMPARED = "not compared with the config"


class _Category(msgspec.Struct):
    id: int
    name: Annotated[str, msgspec.Meta(pattern=r"\S")]


class _Notes(msgspec.Struct):
    categories: list[_Category]


def resolve_class_names(
    context: ReadContext, config: Config, directories: set[str]
) -> dict[str, Names]:
    """Return `config.names`, else the nearest class list: LabelImg writes one in each directory."""
    ancestors = {str(parent) for path in directories for parent in (path, *Path(path).parents)}
    class_lists = _read_class_lists(context, ancestors if config.names else None)
    if config.path:
        class_lists |= _read_nested_configs(context, config, ancestors)
    descendant_lists = defaultdict(list)
    for path in class_lists:
        for depth, parent in enumerate(Path(path).parents[: 1 if config.names else None]):
            descendant_lists[parent].append((depth, path))
    nearest_lists = {}
    for directory in sorted(directories):
        parents = (Path(directory), *Path(directory).parents)
        paths = select_best(next(filter(None, map(descendant_lists.get, parents)), []))
        paths.sort(key=lambda path: os.path.basename(path) != _NOTES_NAME)
        nearest_lists[directory] = {path: class_lists[path] for path in paths}
    # The config may rename a list that covers all labels, but not those of merged exports.
    can_rename = len({str([*lists.values()]) for lists in nearest_lists.values()}) == 1
    renaming_path, classes = config.path if can_rename else "", {}
    for directory, lists in nearest_lists.items():
        lists = {config.path: config.names} | lists if config.names else lists
        classes[directory] = _select_list(lists, renaming_path, context.problems) if lists else {}
    return classes


def _read_nested_configs(
    context: ReadContext, config: Config, directories: set[str]
) -> dict[str, Names]:
    """Read the configs in `directories` other than those that contain `config`."""
    class_lists = {}
    for directory in sorted(d for d in directories if not is_within(config.path, d)):
        is_inside = is_within(directory, str(context.index.root))
        matches = (Path(directory).glob(f"*{suffix}") for suffix in CONFIG_SUFFIXES)
        for path in sorted(str(path) for paths in matches for path in paths if path.is_file()):
            if (is_inside or get_stem(path) in STANDARD_STEMS) and is_config(path):
                try:
                    class_lists[path] = read_config(path).names
                except LabelError as error:
                    context.problems.add_warning(path, f"{_NOT_COMPARED}: {error.problem.cause}")
    return {path: names for path, names in class_lists.items() if names}


def _select_list(candidates: dict[str, Names], renaming_path: str, problems: ProblemList) -> Names:
    """Return the first of `candidates`, or raise if another assigns conflicting class ids."""
    (path, names), *other_lists = candidates.items()
    notes_paths = {path for path in candidates if os.path.basename(path) == _NOTES_NAME}
    keys = {index: get_class_key(name) for index, name in names.items()}
    for other_path, other_names in other_lists:
        if keys == {index: get_class_key(name) for index, name in other_names.items()}:
            continue
        mismatch = (
            f"{path} has {_format_names(names)}, but {other_path} has {_format_names(other_names)}"
        )
        ids_differ = any(n in names.values() and names.get(i) != n for i, n in other_names.items())
        is_reordered = path in notes_paths and {*names.values()} == {*other_names.values()}
        is_renamed = path == renaming_path and (not ids_differ or notes_paths - {other_path})
        is_extended = is_config(path) and other_names.items() <= names.items()
        if not (is_reordered or is_renamed or is_extended):
            hint = "keep one, and renumber the labels that follow the other"
            raise LabelError(path, f"the class lists differ: {mismatch}; {hint}")
        problems.add_warning(path, f"{mismatch}; the first is used")

    if duplicates := [name for name, count in Counter(names.values()).items() if count > 1]:
        reason = f"several classes are called {format_list(duplicates)}, so their ids are appended"
        problems.add_warning(path, reason)
    return {i: f"{name} ({i})" if name in duplicates else name for i, name in names.items()}


def _read_class_lists(context: ReadContext, directories: set[str] | None) -> dict[str, Names]:
    """If `directories` is set, read only the text lists in those, and warn instead of raising."""
    class_lists, index = {}, context.index
    for path in filter(_is_class_list, index.iter_files(".txt", ".names", ".labels")):
        try:
            if directories is None or os.path.dirname(path) in directories:
                class_lists[path] = read_names(path)
        except LabelError as error:
            if directories is None:
                raise
            context.problems.add_warning(path, f"{_NOT_COMPARED}: {error.problem.cause}")
    for path in index.iter_files(".json"):
        if os.path.basename(path) == _NOTES_NAME and '"categories"' in parsing.peek_text(path):
            class_lists[path] = _read_notes(path)
    is_subset = parse_split(index.root.name) or index.root.name.lower() in LABEL_DIRECTORY_NAMES
    if is_subset and not class_lists:
        for path in sorted(map(str, index.root.parent.iterdir())):
            if os.path.basename(path).lower() == "data.yaml":
                class_lists[path] = read_config(path).names
            elif _is_class_list(path):
                class_lists[path] = read_names(path)
    return {path: names for path, names in class_lists.items() if names}


def _read_notes(path: str) -> Names:
    with parsing.read_file(path, MAX_CONFIG_BYTES) as data:
        try:
            notes = msgspec.json.decode(parsing.decode_text(data), type=_Notes, strict=False)
        except msgspec.DecodeError as error:
            raise LabelError(path, f"not Label Studio's list of classes: {error}") from error
    return dict(sorted((c.id, normalize_class_name(c.name)) for c in notes.categories))


def _format_names(names: Names) -> str:
    return format_list((f"{class_id}: {name}" for class_id, name in names.items()), 20)


def _is_class_list(path: str) -> bool:
    name = os.path.basename(path).lower()
    return name.endswith((".names", ".labels")) or name in _CLASS_LIST_NAMES
