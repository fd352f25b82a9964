"""Code shared by VOC and LabelMe, which have a file for each image and a name on each object."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

from eyolox.data.context import ReadContext
from eyolox.data.file_index import FileIndex, is_within
from eyolox.data.formats import parsing, splits
from eyolox.data.image_lookup import ImageFinder, ImageLookupError, compute_distance, select_best
from eyolox.data.names import fold_case, format_list, get_class_key, get_stem, parse_split
from eyolox.data.problems import MissingFile, ProblemList
from eyolox.data.validation import RawImage, RawSplit
from eyolox.imaging.images import IMAGE_SUFFIXES

RECORD_FORMAT = "object {}"
_ENTRY_SUFFIXES = (*IMAGE_SUFFIXES, ".xml", ".json")


@dataclass
class Document:
    """One image's parsed label file."""

    finder: ImageFinder
    path: str
    filename: str = ""
    prefers_filename: bool = False  # LabelMe opens `filename`; VOC's tools use the stem of `path`
    declared_hw: tuple[int, int] = (0, 0)
    # Record number, class name, x1 y1 x2 y2, difficult
    objects: list[tuple[int, str, Sequence[float], bool]] = field(default_factory=list)
    dropped_counts: Counter[str] = field(default_factory=Counter)  # records not in `objects`
    problems: ProblemList = field(default_factory=ProblemList)
    missing_image_hint: str = ""


def find_documents(index: FileIndex, suffix: str, has_format: Callable[[str], bool]) -> list[str]:
    """Return all `suffix` files of directories in the format, so that corrupt ones are reported."""
    groups = (list(group) for _, group in groupby(index.iter_files(suffix), os.path.dirname))
    return [path for paths in groups if any(map(has_format, paths[:20])) for path in paths]


def read_documents(context: ReadContext, documents: dict[str, Document]) -> list[RawSplit]:
    label_paths, stems = list(documents), {fold_case(get_stem(path)) for path in documents}

    def is_list(path: str) -> bool:
        """Exclude notes, and VOC's lists for the class `train`, with a flag after each name."""
        lines = fold_case(parsing.peek_text(path)).replace("\\", "/").splitlines()
        names = (line.rpartition("/")[2] for line in lines)
        has_known_entry = any({name.strip(), get_stem(name)} & stems for name in names)
        return has_known_entry or bool(parse_split(get_stem(path)))

    split_lists: dict[str, list[str]] = defaultdict(list)
    for list_path, split in (
        split_by_list_path := splits.find_split_lists(context.index, is_list)
    ).items():
        scope_directory = _get_list_scope(list_path)
        if candidates := [path for path in label_paths if is_within(path, scope_directory)]:
            paths = resolve_list(context.finder, list_path, candidates, documents)
            if split == "test" and set(candidates).isdisjoint(paths):  # as in VOC 2012
                context.problems.add_warning(list_path, "not read: its images have no labels")
            else:
                split_lists[split] += paths
    splits.reject_folds(split_by_list_path, split_lists)
    paths_by_split = splits.assign_splits(context, split_lists, label_paths)
    for path in set(label_paths).difference(*paths_by_split.values()):
        with suppress(ImageLookupError):
            image_path = context.finder.find_labelled_image(path, documents[path].filename)
            context.mark_unused([image_path])
    class_names = merge_class_names(documents.values(), context.problems)
    raw_splits = [
        build_raw_split(name, (documents[path] for path in paths), class_names)
        for name, paths in paths_by_split.items()
    ]
    if not split_lists:  # with lists, `resolve_list` reports the unlabelled images
        used_paths = {image.path for raw in raw_splits for image in raw.images}
        unused_paths = (path for path in context.index.iter_images() if path not in used_paths)
        splits.warn_unlabelled(context, unused_paths, "left out")
    return raw_splits


def _get_list_scope(list_path: str) -> str:
    """Return the directory whose label files the list may name. `ImageSets/Layout` has none."""
    return re.sub(r"(?i)[/\\]imagesets([/\\]main)?$", "", os.path.dirname(list_path))


def resolve_list(
    finder: ImageFinder, list_path: str, candidates: Sequence[str], documents: dict[str, Document]
) -> list[str]:
    """Return each line's key in `documents`. An unresolved line adds a document with the error."""
    by_stem = defaultdict(list)
    for path in candidates:
        by_stem[fold_case(get_stem(path))].append(path)
    subset_directory = os.path.join(_get_list_scope(list_path), get_stem(list_path))

    def rank_match(path: str, entry: str) -> tuple[object, str]:
        has_prefix = fold_case(Path(path).with_suffix("").as_posix()).endswith(f"/{entry}")
        distance = compute_distance(finder.index.root, os.path.dirname(path), subset_directory)
        return (not has_prefix, distance), path

    keys = []
    for line_number, line in parsing.read_lines(list_path):
        entry = fold_case(line.replace("\\", "/"))
        if entry.endswith(_ENTRY_SUFFIXES) and entry not in by_stem:
            entry = entry.rpartition(".")[0]
        if len(matches := by_stem.get(entry.rpartition("/")[2], [])) > 1:
            matches = select_best(rank_match(path, entry) for path in matches)
        if len(matches) != 1:
            reason = f"could mean any of {format_list(matches)}" if matches else "has no label file"
            matches = [f"{list_path}:{line_number}"]
            documents[matches[0]] = placeholder_document = Document(finder, "", line)
            fields = list_path, f"line {line_number}", f"{line} {reason}"
            placeholder_document.problems.append(MissingFile("error", *fields, reference=line))
        keys += matches
    return list(dict.fromkeys(keys))


def merge_class_names(documents: Iterable[Document], problems: ProblemList) -> dict[str, str]:
    """Map each object name to its most frequent capitalisation, such as `Cat` to `cat`."""
    counts: Counter[str] = Counter()
    first_paths: dict[str, str] = {}
    for document in documents:
        for _, name, _, _ in document.objects:
            counts[name] += 1
            first_paths.setdefault(name, document.path)
    name_by_key: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (counts[name], name), reverse=True):
        if (canonical_name := name_by_key.setdefault(get_class_key(name), name)) != name:
            problems.add_warning(first_paths[name], f"the class {name} is read as {canonical_name}")
    return {name: name_by_key[get_class_key(name)] for name in counts}


def _find_image(document: Document) -> str:
    path = os.path.join(os.path.dirname(document.path), document.filename.replace("\\", "/"))
    if not (document.prefers_filename and os.path.isfile(path := os.path.normpath(path))):
        return document.finder.find_labelled_image(document.path, document.filename)
    if get_stem(path) != get_stem(document.path):
        same_stem_path = document.finder.find_labelled_image(document.path, document.filename)
        if not os.path.samefile(same_stem_path, path):
            raise ImageLookupError(document.finder.index, [path, same_stem_path])
    return path


def build_raw_split(name: str, documents: Iterable[Document], classes: dict[str, str]) -> RawSplit:
    """`classes` is the result of `merge_class_names`."""
    raw = RawSplit(name, RECORD_FORMAT, "xyxy")
    raw.classes = {label: index for index, label in enumerate(sorted(set(classes.values())))}
    sources: dict[str, str] = {}
    mismatches = []
    for document in documents:
        path = document.path
        image = RawImage(document.filename or get_stem(path), path, "", document.declared_hw)
        index = raw.add_image(image)
        raw.dropped_counts.update(document.dropped_counts)
        image.is_rejected = bool(document.problems)
        raw.problems += (replace(problem, skippable=True) for problem in document.problems)
        try:
            if path:
                image.path = _find_image(document)
                image.name = os.path.basename(image.path)
                declared_name = document.filename.replace("\\", "/").rpartition("/")[2]
                declared_stems = fold_case(declared_name), fold_case(get_stem(declared_name))
                if declared_name and fold_case(get_stem(image.name)) not in declared_stems:
                    mismatches.append(
                        (path, f"it names {declared_name}, but is read for {image.name}")
                    )
                if (first_source := sources.setdefault(image.path, path)) != path:
                    raw.reject_image(
                        image, f"{first_source} labels the same image; keep one of the two"
                    )
        except ImageLookupError as error:
            raw.reject_reference(image, error, hint=document.missing_image_hint)
        for number, label, box, difficult in document.objects:
            raw.boxes.fromlist([index, number, raw.classes[classes[label]], *box, 0, 0, difficult])
    if mismatches:
        (path, reason), *other_mismatches = mismatches
        message_suffix = (
            f"; so are {len(other_mismatches):,} more, each for the image of its own name"
        )
        raw.problems.add_warning(path, reason + message_suffix if other_mismatches else reason)
    return raw
