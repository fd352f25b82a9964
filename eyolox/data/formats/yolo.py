"""YOLO txt: a file for each image, with a class and normalised coordinates on each line."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

from eyolox.data import names
from eyolox.data.box_usage import REJECTED
from eyolox.data.context import ReadContext
from eyolox.data.diagnosis import merge_missing_images
from eyolox.data.file_index import is_within
from eyolox.data.formats import parsing, splits, yolo_config
from eyolox.data.formats.yolo_config import CONFIG_SUFFIXES, MAX_CLASSES, Config, Names
from eyolox.data.formats.yolo_copies import list_image_and_label_directories, reject_modified_copies
from eyolox.data.formats.yolo_lines import LineReader, split_fields
from eyolox.data.formats.yolo_names import resolve_class_names
from eyolox.data.image_lookup import ImageLookupError, compute_distance, select_best
from eyolox.data.names import fold_case, format_list, get_stem, get_suffix
from eyolox.data.problems import LabelError, MissingFile, Problem
from eyolox.data.validation import CLASS_COLUMN, RawImage, RawSplit
from eyolox.imaging.images import IMAGE_SUFFIXES

SUFFIX = ".txt"
_LABEL_LINE = re.compile(r"^[ \t]*\d[\d.]*([ \t,;]+[-+]?[\d.]+(e[-+]?\d+)?){4}", re.I | re.M)
_IMAGE_LINE = re.compile(rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\s*$", re.I | re.M)

_Labels = dict[str, tuple[str, str]]  # image path → label path, and an error if it is ambiguous


def find_labels(context: ReadContext) -> list[str]:
    """Return at most one label file. `read_splits` finds the others, which may be outside root."""
    for path in context.index.iter_files(SUFFIX):
        if (not context.index.images or _find_images(context, path)) and is_label_file(path):
            return [path]
    return []


def read_splits(context: ReadContext, label_paths: Sequence[str]) -> list[RawSplit]:
    config_path = next((path for path in label_paths if get_suffix(path) in CONFIG_SUFFIXES), None)
    config_path = config_path or yolo_config.find_config(context.index)
    config = yolo_config.read_config(config_path) if config_path else Config()
    trees, problems = {str(context.index.root)}, context.problems
    split_lists = _read_listed_images(context, config, trees)
    labels = _pair_labels(context, context.index.iter_files(SUFFIX, trees=trees))
    if not labels and any(problem.severity == "error" for problem in problems):
        return []

    # An image without a label file is a background, unless its directory has no label files.
    labelled_dirs = set(map(os.path.dirname, labels))
    for split, paths in list(split_lists.items()):
        split_lists[split] = _exclude_mask_directories(paths, labels, labelled_dirs)
        if paths and labels.keys().isdisjoint(paths):
            reason = f"no image of the {split} split has a label file"
            reason += f", such as {get_stem(paths[0])}.txt"
            if split == "test":
                problems.add_warning(os.path.dirname(paths[0]), f"{reason}, so it is left out")
            else:
                problems.add_error(os.path.dirname(paths[0]), reason)
            del split_lists[split]
    images = list(context.index.iter_images())
    candidates = (path for path in images if os.path.dirname(path) in labelled_dirs)
    paths_by_split = splits.assign_splits(context, split_lists, candidates)
    used_images = set[str]().union(*paths_by_split.values())
    context.mark_unused(path for i in labels.keys() - used_images for path in (i, labels[i][0]))
    unlabelled_paths = [path for path in images if path not in labels]
    splits.warn_unlabelled(
        context, (p for p in unlabelled_paths if p in used_images), "used as backgrounds"
    )
    splits.warn_unlabelled(
        context, (p for p in unlabelled_paths if p not in used_images), "left out"
    )

    directories = {os.path.dirname(labels[path][0]) for path in used_images & labels.keys()}
    classes = resolve_class_names(context, config, directories)
    raw_splits = [_read_split(*item, labels, classes, config) for item in paths_by_split.items()]
    if classes and not any(classes.values()):
        _reindex_unnamed_classes(raw_splits, config.class_count or 0)
        reason = "no data.yaml, classes.txt or .names file names the classes, so they are numbered"
        problems.add_warning(context.index.root, reason)
    return raw_splits


def _exclude_mask_directories(
    paths: list[str], labels: _Labels, labelled_dirs: set[str]
) -> list[str]:
    """Drop the unlabelled directories in which every file stem matches a labelled image."""
    stems = {get_stem(path) for path in paths if path in labels}
    directories = labelled_dirs | {os.path.dirname(p) for p in paths if get_stem(p) not in stems}
    return [path for path in paths if os.path.dirname(path) in directories]


def is_label_file(path: str) -> bool:
    return bool(_LABEL_LINE.search(parsing.peek_text(path).replace("\r", "\n")))


def _read_listed_images(
    context: ReadContext, config: Config, trees: set[str]
) -> dict[str, list[str]]:
    """Return the images that `config` and list files assign to each split. Extends `trees`."""

    def is_list(path: str) -> bool:
        """Exclude notes, and the empty label file of an image such as `test_1.jpg`."""
        is_match = names.parse_split(get_stem(path)) or _IMAGE_LINE.search(parsing.peek_text(path))
        return bool(is_match) and not is_label_file(path) and not _find_images(context, path)

    sources, absolute_paths = config.locate_splits(context.problems)
    references = [(config.path, path) for path in absolute_paths]
    declared_paths = set(sources).union(*sources.values())
    split_by_list_path = splits.find_split_lists(context.index, is_list)
    split_by_list_path = {
        path: split
        for path, split in split_by_list_path.items()
        if declared_paths.isdisjoint((split, path))
    }
    for path, split in split_by_list_path.items():
        sources.setdefault(split, []).append(path)

    split_lists: dict[str, list[str]] = defaultdict(list)
    used_paths = set[str]().union(*sources.values())
    for split, source in ((split, path) for split, paths in sources.items() for path in paths):
        if os.path.isdir(source):
            _add_trees(context, [source], trees)
            split_lists[split] += context.index.iter_images(source)
        else:
            is_image = get_suffix(source) in IMAGE_SUFFIXES
            paths = [source] if is_image else _read_image_list(context, source, split)
            _add_trees(context, directories := sorted(set(map(os.path.dirname, paths))), trees)
            used_paths.update(directories)
            if source in absolute_paths:
                references += ((config.path, directory) for directory in directories)
            elif not is_image and os.path.isabs(parsing.peek_text(source)):
                references += ((source, directory) for directory in directories)
            if paths:
                split_lists[split] += paths
    reject_modified_copies(context.index.root, references, used_paths)
    splits.reject_folds(split_by_list_path, split_lists)
    return split_lists


def _add_trees(context: ReadContext, directories: Iterable[str], trees: set[str]) -> None:
    """Index the image `directories` outside `trees`, and their parallel `labels` directories."""
    new_trees = []
    for directory in directories:
        for tree in list_image_and_label_directories(directory):
            if not any(is_within(tree, known_tree) for known_tree in trees):
                trees.add(tree)
                new_trees.append(tree)
    context.add_trees(new_trees)


def _read_image_list(context: ReadContext, list_path: str, split: str) -> list[str]:
    paths, directory, finder = [], os.path.dirname(list_path), context.finder
    errors: list[Problem] = []
    subset_name = get_stem(list_path) if names.search_split(get_stem(list_path)) else split
    for line_number, line in parsing.read_lines(list_path):
        # Darknet's paths are relative to the working directory, but CVAT's `data/` is a constant.
        is_cvat = line.startswith("data/") and fold_case(get_stem(line)) in finder.images_by_stem
        if not (is_cvat or os.path.isfile(os.path.join(directory, line))) and os.path.isfile(line):
            line = os.path.abspath(line)
        try:
            paths.append(finder.resolve_reference(line, directory, subset_name))
        except ImageLookupError as error:
            record = f"line {line_number} ({line})"
            fields = list_path, record, str(error), True
            errors.append(
                Problem("error", *fields)
                if error.matches
                else MissingFile("error", *fields, reference=line, origin=list_path)
            )
    context.problems += errors if paths else merge_missing_images(errors, context.index)
    return paths


def _find_images(context: ReadContext, label_path: str) -> Sequence[str]:
    try:
        return [context.finder.find_labelled_image(label_path)]
    except ImageLookupError as error:
        return error.matches


def _pair_labels(context: ReadContext, label_paths: Iterable[str]) -> _Labels:
    """Assign each image the nearest label file with the same stem."""
    images = {path: _find_images(context, path) for path in label_paths}
    candidates = defaultdict(list)
    for path in images:
        for image in images[path]:
            distance = compute_distance(context.index.root, *map(os.path.dirname, (path, image)))
            candidates[image].append((distance, path))
    # A background image must not take labels from an unrelated directory, such as old predictions.
    is_parallel = {
        image: min(ranked_paths)[0][0] == 0 for image, ranked_paths in candidates.items()
    }
    counts = Counter((os.path.dirname(image), value) for image, value in is_parallel.items())
    labels, used_paths = {}, set()
    for image, ranked_paths in candidates.items():
        directory = os.path.dirname(image)
        if is_parallel[image] or counts[directory, True] < counts[directory, False]:
            used_paths.update(paths := select_best(ranked_paths))
            conflicts = paths if len(paths) > 1 else images[paths[0]]
            error = f"{format_list(conflicts)} have the same stem; keep one"
            labels[image] = paths[0], error if len(conflicts) > 1 else ""
    orphans: list[Problem] = []
    for path in images:
        if path not in used_paths and is_label_file(path):
            context.mark_unused(
                [path], "in an unrelated directory" if images[path] else "without an image"
            )
            if images[path]:
                reason = "not read, because its image has a nearer label directory"
                context.problems.add_warning(path, reason)
            else:
                fields = path, "", "not read, because it has no image"
                name, origin = f"{get_stem(path)}.*", os.path.dirname(path)
                severity: Literal["warning", "error"] = "warning" if labels else "error"
                orphans.append(MissingFile(severity, *fields, reference=name, origin=origin))
    resolved_origins = {os.path.dirname(path) for path in images if images[path]}
    context.problems += merge_missing_images(orphans, context.index, resolved_origins)
    return labels


def _read_split(
    name: str, paths: Sequence[str], labels: _Labels, classes: dict[str, Names], config: Config
) -> RawSplit:
    """`classes` holds the class names of each label directory."""
    raw = RawSplit(name, "line {}", "cxcywh", is_normalized=True)
    reader = LineReader(config.has_keypoints)
    for directory in dict.fromkeys(os.path.dirname(labels[p][0]) for p in paths if p in labels):
        for class_name in classes[directory].values():
            raw.add_class(class_name)
    for path in paths:
        source, ambiguity_message = labels.get(path, ("", ""))
        index = raw.add_image(image := RawImage(os.path.basename(path), source or path, path))
        if ambiguity_message:
            raw.reject_image(image, ambiguity_message)
        try:
            lines = parsing.read_lines(source, parsing.MAX_IMAGE_LABEL_BYTES) if source else []
        except LabelError as error:
            raw.reject_image(image, error.problem.cause)
            continue
        class_names = classes.get(os.path.dirname(image.source), {})
        for line_number, line in lines:
            try:
                if fields := split_fields(line):
                    box = reader.parse_box(fields[1:], source, line_number)
                    class_id = raw.add_class(_parse_class(fields[0], class_names))
                    raw.boxes.fromlist([index, line_number, class_id, *box, 0, 0, 0])
            except ValueError as error:
                raw.reject_image(image, str(error), f"line {line_number}")
                raw.dropped_counts[REJECTED] += 1
    reader.report_assumptions(raw.problems)
    return raw


def _parse_class(field: str, class_names: Names) -> str:
    class_id = parsing.parse_number(field, "the class")
    if not class_id.is_integer() or not 0 <= class_id < MAX_CLASSES:
        raise ValueError(f"the class is {field}; expected an integer from 0 to {MAX_CLASSES - 1:,}")
    if class_names and int(class_id) not in class_names:
        valid_classes = format_list(f"{id_} ({name})" for id_, name in class_names.items())
        raise ValueError(f"unknown class {field}; the classes are {valid_classes}")
    return class_names[int(class_id)] if class_names else str(int(class_id))


def _reindex_unnamed_classes(raw_splits: Sequence[RawSplit], declared_count: int) -> None:
    """Re-index unnamed classes, so that each class id equals the number in the label files."""
    count = max([declared_count, *(int(name) + 1 for raw in raw_splits for name in raw.classes)])
    for raw in raw_splits:
        class_ids, rows = list(map(int, raw.classes)), raw.get_box_table()
        rows[:, CLASS_COLUMN] = [class_ids[int(index)] for index in rows[:, CLASS_COLUMN]]
        raw.classes = {str(class_id): class_id for class_id in range(count)}
