"""Replacement of many problems by the one cause that they share."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from zipfile import ZipFile

from eyolox.data.file_index import FileIndex, is_within
from eyolox.data.formats.parsing import peek_text
from eyolox.data.names import get_suffix
from eyolox.data.problems import MissingFile, Problem
from eyolox.filesystem import get_relative_path

_MAX_COMPARED_NAMES = 2000
# Suffix, pattern and description of the label formats that have no reader.
_UNSUPPORTED_FORMATS = (
    (".txt", r"(?m)^(-?[\d.]+[ ,]+){8}[^\W\d]\S*( +\d)?\s*$", "DOTA's oriented boxes"),
    (".txt", r"(?m)^[^\W\d]\S*( -?[\d.]+){14,15}\s*$", "KITTI labels"),
    (".xml", r"<robndbox>", "roLabelImg's rotated boxes (<robndbox>)"),
    (".xml", r"<(pt|segm|imagesize)>", "LabelMe XML, as CVAT's LabelMe export writes"),
    (".xml", r"<annotations>", "CVAT's own XML"),
    (".json", r'(?s)\A\[.*"(from_name|rectanglelabels)"', "Label Studio's own JSON"),
    (".json", r'(?s)\A\[.*"coordinates"', "CreateML JSON"),
    (".json", r'"shape_attributes"', "VIA JSON"),
    (".csv", r"(?i)\A.*\bx_?min\b", "boxes in CSV"),
)
UNSUPPORTED_SUFFIXES = {suffix for suffix, _, _ in _UNSUPPORTED_FORMATS}


def describe_unsupported_format(path: str) -> str | None:
    for suffix, pattern, name in _UNSUPPORTED_FORMATS:
        if suffix == get_suffix(path) and re.search(pattern, peek_text(path, 1 << 14)):
            hint = "export or convert the labels to COCO JSON, Pascal VOC XML or YOLO txt"
            return f"it holds {name}, a format that is not read; {hint}"
    return None


def merge_format_errors(problems: Sequence[Problem]) -> list[Problem]:
    """Return one error for each unsupported format among the rejected files, else `problems`."""
    paths_by_reason = defaultdict(list)
    for path in dict.fromkeys(p.file for p in problems if p.severity == "error"):
        if os.path.isfile(path) and os.access(path, os.R_OK):
            paths_by_reason[describe_unsupported_format(path)].append(path)
    errors = [
        Problem("error", paths[0], f"and {len(paths) - 1:,} more" if paths[1:] else "", reason)
        for reason, paths in paths_by_reason.items()
        if reason
    ]
    return errors or list(problems)


def merge_missing_images(
    problems: Iterable[Problem],
    index: FileIndex,
    resolved_origins: Collection[str] = (),
    skippable: bool = True,
) -> list[Problem]:
    """Return `problems`, with a single one for each origin of which no image was found."""
    groups, merged_problems = defaultdict(list), []
    for problem in problems:
        if isinstance(problem, MissingFile) and problem.origin not in resolved_origins:
            groups[problem.origin].append(problem)
        else:
            merged_problems.append(problem)
    for origin, (first, *others) in groups.items():
        if not (origin and others):
            merged_problems += first, *others
            continue
        example = _describe_nearest_image(index, first.reference, origin)
        reason = f"none of its {len(others) + 1:,} images is in {index.root}: {example}{first.hint}"
        is_skippable = skippable and first.skippable
        merged_problems.append(
            replace(first, file=origin, record="", cause=reason, skippable=is_skippable)
        )
    return merged_problems


def merge_zip_name_errors(problems: Sequence[Problem], archive: Path) -> list[Problem]:
    """Return one error if non-ASCII names are missing from a zip file whose names are not UTF-8."""
    missing_files = (problem for problem in problems if isinstance(problem, MissingFile))
    # A name that comes from the label file's own name was decoded as its image's was.
    names = (p.reference for p in missing_files if Path(p.reference).stem != Path(p.file).stem)
    if name := next((name for name in names if not name.isascii()), None):
        try:
            ZipFile(archive, metadata_encoding="utf-8").close()
        except UnicodeDecodeError:
            reason = (
                f"its file names are in a Windows code page, not UTF-8, so {name} is not found; "
                "unpack it first, on the system that wrote it or with a tool that takes the code "
                "page, and give the directory"
            )
            return [Problem("error", str(archive), "", reason)]
    return list(problems)


def _describe_nearest_image(index: FileIndex, reference: str, origin: str) -> str:
    directory = origin if os.path.isdir(origin) else os.path.dirname(origin)
    paths = sorted(index.iter_images(), key=lambda path: not is_within(path, directory))
    path_by_name = {os.path.basename(path): path for path in islice(paths, _MAX_COMPARED_NAMES)}
    name = reference.replace("\\", "/").rpartition("/")[2]
    for match in get_close_matches(name, path_by_name, n=1, cutoff=0):
        path = get_relative_path(path_by_name[match], index.root)
        return f"it expects {reference}, and the most similar name there is {path}"
    return f"it expects {reference}, and there are no images"
