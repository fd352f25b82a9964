"""Parsing and normalisation of split, directory, class and file names."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from string import ascii_lowercase
from typing import Literal, get_args

LabelFormat = Literal["coco", "voc", "yolo", "labelme"]
LABEL_FORMATS: tuple[str, ...] = get_args(LabelFormat)
type DataSource = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]  # several are joined
SPLITS = ("train", "val", "test")
IMAGE_DIRECTORY_NAMES = {"image", "images", "img", "imgs", "jpegimages", "photos", "pictures"}
LABEL_DIRECTORY_NAMES = {"label", "labels", "annotation", "annotations", "ann", "anns", "xmls"}
GENERIC_NAMES = IMAGE_DIRECTORY_NAMES | LABEL_DIRECTORY_NAMES

_IGNORED_TOKENS = GENERIC_NAMES | {"obj", "data", "set", "dataset", "split", "list"}
_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "trainval": "trainval",
}


def list_data_paths(data: DataSource) -> list[str]:
    return [os.fspath(path) for path in ([data] if isinstance(data, str | os.PathLike) else data)]


def resolve_data_paths(data: DataSource) -> str | tuple[str, ...]:
    """Return absolute paths, as a run records them: a single one is a string."""
    paths = tuple(os.path.realpath(os.path.expanduser(path)) for path in list_data_paths(data))
    return paths[0] if len(paths) == 1 else paths


def fold_case(text: str) -> str:
    """Case-fold and normalise to NFC, because macOS decomposes accents in file names."""
    return unicodedata.normalize("NFC", text).casefold()


def get_suffix(path: str) -> str:
    return path[path.rfind(".") :].lower()


def get_stem(path: str) -> str:
    return path.rpartition(os.sep)[2].rpartition(".")[0]


@lru_cache(maxsize=4096)
def parse_split(name: str) -> str | None:
    """Return the split that all of `name` denotes: `valid`, `val2017`, `obj_Validation_data`."""
    tokens = [token for token in _tokenize_name(name) if token not in _IGNORED_TOKENS]
    return _SPLIT_ALIASES.get("".join(tokens))


@lru_cache(maxsize=4096)
def search_split(name: str) -> str | None:
    """Return the last split that occurs as a token of `name`, as in `instances_val2017`."""
    splits = [_SPLIT_ALIASES[token] for token in _tokenize_name(name) if token in _SPLIT_ALIASES]
    return "trainval" if splits[-2:] == ["train", "val"] else next(reversed(splits), None)


def parse_sibling_splits(names: Collection[str]) -> dict[str, str]:
    """Map the names of sibling list files or directories to splits.

    A partial match counts only beside a train split, and only if it starts with the split's name
    (`val_day`) or no sibling is a full match for that split. This excludes VOC's `cat_val`.
    """
    matches = {name: split for name in names if (split := parse_split(name))}
    partial_matches = {
        name: split
        for name in names
        if name not in matches and (split := search_split(name))
        if split not in matches.values() or _tokenize_name(name)[0] in _SPLIT_ALIASES
    }
    return matches | partial_matches if "train" in (matches | partial_matches).values() else matches


def resolve_split_name(name: str | None, split_names: Collection[str]) -> str | None:
    """Return the entry of `split_names` that `name` denotes. None selects the evaluation split."""
    candidates = ["val", "test"] if name is None else [name, parse_split(name) or name]
    if name is None and len(split_names) == 1:
        candidates += split_names
    return next((split for split in candidates if split in split_names), None)


def select_training_name(split_names: Iterable[str]) -> str:
    """Return the split that a model trains on. The test split is the last choice."""
    return min(split_names, key=lambda name: (name != "train", name == "test"))


@lru_cache(maxsize=4096)
def get_directory_key(name: str) -> str:
    """Return a key that is equal for aliases of a directory name, such as `Valid` and `val`."""
    return parse_split(name) or fold_case(name)


def normalize_class_name(text: object) -> str:
    return unicodedata.normalize("NFC", " ".join(str(text).replace("\0", " ").split()))


def get_class_key(name: str) -> str:
    """Return a case-insensitive key. Single letters keep their case: `a` is not `A`."""
    return fold_case(name) if len(name) > 1 else name


def match_classes(names: Sequence[str], known_names: Sequence[str]) -> list[int | None]:
    """Return each name's index in `known_names`: an exact match, else a unique caseless one."""
    index_by_name = {name: index for index, name in reversed(list(enumerate(known_names)))}
    by_key: dict[str, int | None] = {}
    for name in index_by_name.keys() - names:
        by_key[get_class_key(name)] = None if get_class_key(name) in by_key else index_by_name[name]
    return [index_by_name.get(name, by_key.get(get_class_key(name))) for name in names]


def find_mirrored_classes(names: Sequence[str]) -> list[str]:
    """Return the names that become another of `names` when left and right are swapped."""
    sides = {"left": "right", "l": "r", "左": "右"}
    sides |= {right: left for left, right in sides.items()}

    def swap_sides(key: str) -> str:
        pattern = r"left|right|左|右|(?<![a-z])[lr](?![a-z])"
        return re.sub(pattern, lambda match: sides[match[0]], key)

    keys = [fold_case(re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name)) for name in names]
    known_keys = set(keys)
    if known_keys & {*ascii_lowercase} - {"l", "r"}:  # L and R are then letters, or component types
        known_keys -= {"l", "r"}
    return [n for n, key in zip(names, keys, strict=True) if key != swap_sides(key) in known_keys]


def format_list(items: Iterable[object], max_count: int = 8) -> str:
    """Format `items` as `a, b, c and 12 more`."""
    texts = [str(item) for item in items]
    omitted_count = len(texts[max_count:])
    return ", ".join(texts[:max_count]) + (f" and {omitted_count:,} more" if omitted_count else "")


def _tokenize_name(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", fold_case(re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name)))
