"""YOLO dataset configuration: `data.yaml`, Darknet's `obj.data`, and class list files."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from eyolox.data import names as name_rules
from eyolox.data.file_index import FileIndex
from eyolox.data.formats import parsing
from eyolox.data.image_lookup import select_best
from eyolox.data.names import get_stem, get_suffix, normalize_class_name, parse_split, search_split
from eyolox.data.problems import LabelError, MissingFile, ProblemList

MAX_CONFIG_BYTES = parsing.MIB
MAX_YAML_DEPTH = 32
MAX_CLASSES = 100_000
CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
_ROBOFLOW_PATH = r"\.\./(train|valid|test)/images"
STANDARD_STEMS = ("data", "dataset", "obj")
_CLASS_KEYS = re.compile(r"""(^|[{,])[ \t]*["']?(names|nc)["']?\s*[:=]""", re.I | re.M)

Names = dict[int, str]


@dataclass
class Config:
    path: str = ""
    base_path: str = ""  # the `path` key, to which the other paths are relative
    has_keypoints: bool = False
    exporter_pattern: str = ""  # of the paths that Roboflow or CVAT writes for any layout
    names: Names = field(default_factory=dict)
    class_count: int | None = None
    splits: dict[str, list[str]] = field(default_factory=dict)  # paths, as written
    _listings: dict[Path, dict[str, list[str]]] = field(default_factory=dict)

    def resolve_path(self, reference: str) -> tuple[str | None, str | None, bool]:
        """Return the literal path and the relocated path, each if it exists, and a flag.

        The flag is true if the literal path exists only relative to the working directory.
        """
        directory = Path(self.path).parent
        path = Path(self.base_path.replace("\\", "/"), reference.replace("\\", "/"))
        literal_path = next(filter(os.path.exists, (directory / path, path)), None)
        uses_cwd = literal_path is not None and literal_path != directory / path
        moved_path = self.find_moved_path(directory, path)
        if moved_path and self._is_exporter_path(reference):
            literal_path = moved_path
        literal_result, moved_result = (
            os.path.abspath(p) if p else None for p in (literal_path, moved_path)
        )
        return literal_result, moved_result, uses_cwd

    def find_moved_path(self, directory: Path, path: Path) -> Path | None:
        """Return the longest suffix of `path` that exists in `directory`."""
        parts = [part for part in path.parts if part not in ("..", path.anchor)]
        # A suffix keeps the split's name: `images` must not substitute for `valid/images`.
        split_indices = [i for i in range(len(parts))[-2:] if parse_split(Path(parts[i]).stem)]
        start_indices = range(max(split_indices, default=len(parts) - 1) + 1)
        matches = (self._find_path(directory, parts[index:]) for index in start_indices)
        return next(filter(None, matches), None)

    def locate_splits(self, problems: ProblemList) -> tuple[dict[str, list[str]], list[str]]:
        """Return each split's directories, list files and images, and those written as absolute.

        Literal paths take precedence.
        """
        sources, absolute_paths = defaultdict(list), []
        first_references: dict[str, tuple[str, bool]] = {}
        for split, reference in ((s, r) for s, paths in self.splits.items() for r in paths):
            literal_path, moved_path, uses_cwd = self.resolve_path(reference)
            raw_path, reason = os.path.join(self.base_path, reference), ""
            if (path := literal_path or moved_path) is None:
                # Roboflow lists the splits that it omits.
                if split == "train" or not (
                    reference.startswith("../") and self._is_exporter_path(reference)
                ):
                    fields = self.path, split, f"{reference} was not found"
                    problems.append(MissingFile("warning", *fields, reference=reference))
                continue
            if literal_path and os.path.isabs(raw_path):
                absolute_paths.append(path)
            if literal_path is None:
                reason = f"{raw_path} doesn't exist, so {path} is read"
            elif moved_path and not os.path.samefile(literal_path, moved_path):
                reason = f"{literal_path} is read as written, not {moved_path}"
            elif uses_cwd and not moved_path:
                reason = f"{raw_path} is not beside this file, so the working directory's is read"
                reason += f": {path}"
            if reason:
                problems.add_warning(self.path, reason, split)
            first_path, is_exact = first_references.setdefault(path, (raw_path, bool(literal_path)))
            is_other_path = os.path.normpath(first_path) != os.path.normpath(raw_path)
            if is_other_path and not (literal_path and is_exact):
                reason = f"{first_path} and {raw_path} would both be read from {path}"
                raise LabelError(self.path, f"{reason}; correct the paths", split)
            sources[split].append(path)
        return sources, absolute_paths

    def _is_exporter_path(self, reference: str) -> bool:
        return not self.base_path and bool(re.fullmatch(self.exporter_pattern, reference))

    def _find_path(self, path: Path, components: Iterable[str]) -> Path | None:
        """Return `path / parts` if it exists, matching each component by its directory key."""
        for component in components:
            if not os.path.exists(path / component):
                if path not in self._listings:
                    self._listings[path] = defaultdict(list)
                    for name in os.listdir(path) if path.is_dir() else ():
                        self._listings[path][name_rules.get_directory_key(name)].append(name)
                if (
                    len(matches := self._listings[path][name_rules.get_directory_key(component)])
                    != 1
                ):
                    return None
                component = matches[0]
            path /= component
        return path


def is_config(path: str) -> bool:
    return get_suffix(path) in CONFIG_SUFFIXES and (
        get_stem(path).lower() == "data"
        or bool(_CLASS_KEYS.search(parsing.peek_text(path, parsing.MIB)))
    )


def find_config(index: FileIndex) -> str | None:
    """Return the outermost configuration file."""
    ranked_paths = []
    for path in filter(is_config, index.iter_files(*CONFIG_SUFFIXES)):
        is_custom = get_stem(path).lower() not in STANDARD_STEMS
        ranked_paths.append(((path.count(os.sep), is_custom, get_suffix(path) == ".data"), path))
    if len(paths := select_best(ranked_paths)) > 1:
        raise LabelError(index.root, f"give the path of one of {name_rules.format_list(paths)}")
    return paths[0] if paths else None


def read_config(path: str) -> Config:
    if is_darknet := get_suffix(path) == ".data":
        pairs = (line.partition("=") for _, line in parsing.read_lines(path, MAX_CONFIG_BYTES))
        entries = {key: value.strip() for key, _, value in pairs if not key.startswith("#")}
    else:
        entries = _read_yaml(path)
    entries = {
        key.strip().lower(): value
        for key, value in entries.items()
        if not (isinstance(value, str) and value.lower() in ("", "~", "null", "none"))
    }
    entries.pop("eval", None)  # in Darknet, this is a metric and not a split
    base_path = "".join(_parse_strings(path, "path", entries.get("path", [])))
    is_roboflow = "roboflow" in entries or Path(path).with_name("README.roboflow.txt").exists()
    pattern = "data/.*" if is_darknet else _ROBOFLOW_PATH if is_roboflow else ""
    config = Config(path, base_path, "kpt_shape" in entries, pattern)
    for key, value in entries.items():
        split = parse_split(key) if key.isalpha() else None
        # A key such as `train_day` is a split if its value is a path; `train_batch` is not.
        if not split and isinstance(value, str) and any(config.resolve_path(value)):
            split = search_split(key)
        if split:
            config.splits.setdefault(split, []).extend(_parse_strings(path, key, value))

    names: object = entries.get("names", [])
    if isinstance(names, str):
        literal_path, moved_path, _ = config.resolve_path(names)
        if os.path.isfile(names_path := literal_path or moved_path or ""):
            config.names = read_names(names_path)
        elif not is_darknet:
            raise LabelError(path, "expected a list of class names, or a file of them", "names")
    else:
        ids = [_parse_int(path, "names", key) for key in names] if isinstance(names, dict) else None
        names = list(names.values()) if isinstance(names, dict) else names
        values = _parse_strings(path, "names", names)
        items = zip(ids or range(len(values)), map(normalize_class_name, values), strict=True)
        config.names = dict(sorted(items))
        if "" in config.names.values():
            raise LabelError(path, "a class has no name", "names")
    if declared_count := entries.get("nc", entries.get("classes") if is_darknet else None):
        config.class_count = _parse_int(path, "nc", declared_count)
        if config.names and config.class_count != len(config.names):
            reason = f"it declares {config.class_count} classes, but names {len(config.names)}"
            raise LabelError(path, reason)
    return config


def read_names(path: str) -> Names:
    """Read one class name a line. `# text` and `##` start comments; `#1` and `#` are classes."""
    names = []
    for line_number, line in parsing.read_lines(path, MAX_CONFIG_BYTES):
        if re.match(r"#[^\W\d]", line):
            hint = "put a space after the # of a comment, or name the classes in a data.yaml"
            reason = f"{line} could be a comment or a class; {hint}"
            raise LabelError(path, reason, f"line {line_number}")
        if not re.match(r"#[#\s]", line):
            names.append(normalize_class_name(line))
    return dict(enumerate(names))


class _UniqueKeyLoader(yaml.BaseLoader):
    """PyYAML keeps the last value of a repeated key, as concatenated files have."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, True)
        for key, value in self.construct_pairs(node, True):
            if mapping[key] != value:
                raise yaml.YAMLError(f"the key {key} is repeated with different values")
        return mapping


def _read_yaml(path: str) -> dict[str, Any]:
    """Load all scalars as strings, so that classes named `no` or `007` keep their names."""
    with parsing.read_file(path, MAX_CONFIG_BYTES) as data:
        source = parsing.decode_text(data).replace("\t", "  ").replace("\N{NO-BREAK SPACE}", " ")
    try:
        depth = 0
        for event in yaml.parse(source, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            tag = getattr(event, "tag", None)
            if depth > MAX_YAML_DEPTH:
                raise LabelError(path, f"it is nested beyond the limit of {MAX_YAML_DEPTH} levels")
            if isinstance(event, yaml.AliasEvent):
                raise LabelError(path, f"YAML aliases such as *{event.anchor} are not allowed")
            if tag and not re.fullmatch(r"tag:yaml.org,2002:(str|int|seq|map)", tag):
                raise LabelError(path, f"YAML tags such as {tag} are not allowed")
        entries = yaml.load(source, _UniqueKeyLoader)
    except yaml.YAMLError as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise LabelError(path, f"not valid YAML: {reason}") from error
    if not isinstance(entries, dict):
        raise LabelError(path, "expected entries such as `train:`, `val:` and `names:`")
    return entries


def _parse_strings(path: str, key: str, value: object) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in values):
        raise LabelError(path, "expected a string or a flat list of strings", key)
    return [str(item).strip() for item in values]


def _parse_int(path: str, key: str, value: object) -> int:
    if not isinstance(value, str) or not re.fullmatch(r"[0-9]{1,5}(\.0*)?", value.strip()):
        raise LabelError(path, f"expected an integer from 0 to {MAX_CLASSES - 1:,}", key)
    return int(float(value))
