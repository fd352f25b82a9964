"""Loading a directory, an archive or a label file as a validated `Dataset`."""

import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from itertools import islice
from pathlib import Path
from typing import Any

from loguru import logger

from eyolox.data import diagnosis
from eyolox.data.archive import extract_archive
from eyolox.data.box_usage import BoxUsage, describe_crowds, describe_unusable_split
from eyolox.data.context import FileUsage, ReadContext
from eyolox.data.dataset import Dataset, Split
from eyolox.data.file_index import MODEL_LABELLED, FileIndex, scan_dataset
from eyolox.data.formats import coco, labelme, parsing, voc, yolo
from eyolox.data.formats.yolo_config import CONFIG_SUFFIXES, find_config
from eyolox.data.identical_files import group_identical_files
from eyolox.data.image_lookup import ImageFinder
from eyolox.data.join import find_join_problems, join_datasets
from eyolox.data.names import (
    SPLITS,
    DataSource,
    format_list,
    get_suffix,
    list_data_paths,
    match_classes,
    resolve_data_paths,
    resolve_split_name,
)
from eyolox.data.problems import LabelError, MissingFile, Problem, ProblemList
from eyolox.data.validation import RawSplit, find_oriented_image, validate_split
from eyolox.errors import EyoloxError, OptionError, redact_credentials
from eyolox.filesystem import get_relative_path

_READERS = {"coco": coco, "voc": voc, "yolo": yolo, "labelme": labelme}
_FORMAT_BY_SUFFIX = {".json": "coco", ".xml": "voc", ".txt": "yolo", ".names": "yolo"}
_FORMAT_BY_SUFFIX |= dict.fromkeys(CONFIG_SUFFIXES, "yolo")
_MAX_LISTED_ERRORS, _MAX_LOGGED_WARNINGS = 40, 10
_NO_BOXES = "the labels hold no box"

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Inspection:
    """The usable subset of a dataset, with all errors and warnings."""

    dataset: Dataset
    problems: tuple[Problem, ...]
    boxes: dict[str, BoxUsage] = field(default_factory=dict)  # by split
    files: dict[str, FileUsage] = field(default_factory=dict)  # by file type

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "error"]


def load_dataset(
    data: DataSource,
    *,
    format: str | None = None,
    skip_bad: bool = False,
    splits: Collection[str | None] | None = None,
) -> Dataset:
    """Read, validate and join datasets, or raise one error that lists the problems of one.

    `skip_bad` excludes rejected images. `splits` selects the splits to validate and return, by
    the names that `Dataset.split` accepts; if a set has none of them, all its splits are selected.
    """
    datasets = load_datasets(data, format=format, skip_bad=skip_bad, splits=splits)
    for problem in find_join_problems(datasets):
        logger.warning(str(problem))
    dataset = join_datasets(datasets)
    for name in {resolve_split_name(name, dataset.splits) for name in splits or ()} - {None}:
        if roots := [source.root for source in datasets if name not in source.splits]:
            logger.info(f"The {name} split has no image of {format_list(roots)}, which lacks one")
    return dataset


def load_datasets(data: DataSource, *, skip_bad: bool = False, **options: Any) -> list[Dataset]:
    datasets = []
    for inspection in _inspect_each(data, **options):
        datasets.append(_report_problems(inspection, skip_bad))
        usages = (f"{name}: {usage.format_summary()}" for name, usage in inspection.files.items())
        logger.info("Files: " + "; ".join(usages))
    return datasets


def inspect_dataset(data: DataSource, **options: Any) -> Inspection:
    """Like `load_dataset`, but return the problems and exclude the affected images."""
    inspections = _inspect_each(data, **options)
    datasets = [inspection.dataset for inspection in inspections]
    problems = [problem for inspection in inspections for problem in inspection.problems]
    return Inspection(
        join_datasets(datasets),
        (*problems, *find_join_problems(datasets)),
        reduce(_add_values, [inspection.boxes for inspection in inspections]),
        reduce(_add_values, [inspection.files for inspection in inspections]),
    )


def _add_values(a: Any, b: Any) -> Any:
    """Add counts and lists, also inside dictionaries and dataclasses."""
    if isinstance(a, dict):
        return type(a)({**a, **b} | {key: _add_values(a[key], b[key]) for key in a.keys() & b})
    return (
        replace(a, **_add_values(vars(a), vars(b)))
        if isinstance(a, BoxUsage | FileUsage)
        else a + b
    )


def _inspect_each(
    data: DataSource, format: str | None = None, splits: Collection[str | None] | None = None
) -> list[Inspection]:
    """With several sets, `format` applies only to those that cannot be read without it."""
    if len(paths := list_data_paths(data)) == 1:
        return [_inspect_path(paths[0], format, splits)]
    if len({*resolve_data_paths(paths)}) < len(paths) or not paths:
        raise OptionError(f"Give each dataset once; got {format_list(paths) or 'none'}.")
    inspections = [_inspect_path(path, None, splits) for path in paths]
    inspections = [
        _inspect_path(path, format, splits)
        if format and not inspection.dataset.format
        else inspection
        for path, inspection in zip(paths, inspections, strict=True)
    ]
    if not any(usage.read for inspection in inspections for usage in inspection.boxes.values()):
        return inspections
    return [  # beside a labelled set, a set of background images is usable
        replace(i, problems=tuple(p for p in i.problems if not p.cause.startswith(_NO_BOXES)))
        for i in inspections
    ]


def _inspect_path(
    path: StrPath, format: str | None, splits: Collection[str | None] | None
) -> Inspection:
    path = Path(os.path.abspath(os.path.expanduser(path)))
    root, problems, archive = path.parent if path.is_file() else path, ProblemList(), None
    if format is not None and format not in _READERS:
        raise OptionError(f"Unknown label format {format!r}. Use one of {format_list(_READERS)}.")
    try:
        if not path.exists():
            raise LabelError(redact_credentials(str(path)), "there is no such directory or file")
        if path.is_file() and get_suffix(path.name) == ".zip":
            root = path = extract_archive(archive := path)
        context = ReadContext(scan_dataset(root), problems)
        format, label_paths = _detect_format(context, path, format)
        raw_splits = _READERS[format].read_splits(context, label_paths)
    except LabelError as error:
        inspection = _validate_splits(root, format or "", [], [*problems, error.problem])
        return _explain_problems(inspection, archive)
    if paths := context.finder.shadowed_image:
        reason = f"the labels' paths are read as written, such as {paths[0]} and not {paths[1]}"
        problems.add_warning(root, reason)
    for directory in context.index.output_directories:
        problems.add_warning(directory, "not read, because it holds the results of a model")
    for raw in raw_splits:
        _merge_missing_images(raw, context.index)
    inspection = _validate_splits(root, format, raw_splits, problems, splits)
    inspection = _explain_problems(_mark_model_labels(inspection), archive)
    return replace(inspection, files=context.count_file_usage(raw_splits, _READERS[format].SUFFIX))


def load_coco_split(
    json_path: StrPath,
    image_dir: StrPath,
    *,
    name: str,
    skip_bad: bool = False,
    labelled: bool = True,
) -> Split:
    """Load one COCO file, as a YOLOX Exp specifies it. `labelled=False` accepts test-dev files."""
    json_path, image_dir = os.path.abspath(json_path), os.path.abspath(image_dir)
    if not os.path.isfile(json_path):
        raise EyoloxError(
            f"There is no {json_path}. An Exp's data_dir holds the labels in "
            f"annotations/{os.path.basename(json_path)} and the images in "
            f"{os.path.basename(image_dir)}/. Set data_dir, or give any other layout with --data."
        )

    @cache
    def build_finder() -> ImageFinder:
        if os.path.isdir(image_dir):
            return ImageFinder(FileIndex.scan_directory(image_dir))
        return ImageFinder(scan_dataset(Path(json_path).parent))

    def find_image(file_name: str) -> str:
        if os.path.isfile(path := os.path.join(image_dir, file_name)):
            return path
        if os.path.isdir(image_dir):
            return build_finder().resolve_reference(file_name, image_dir)
        return coco.bind_finder(build_finder(), json_path)(file_name)

    coco.read_file(json_path, raw := coco.create_split(name), find_image, labelled=labelled)
    if not any(image.path for image in raw.images):
        _merge_missing_images(raw, build_finder().index)
    inspection = _validate_splits(Path(json_path), "coco", [raw], labelled=labelled)
    return _report_problems(inspection, skip_bad).splits[name]


def load_devkit(
    root: StrPath,
    image_sets: Sequence[Sequence[str]],
    voc_classes: tuple[str, ...],
    transform: object = None,
    skip_bad: bool = False,
) -> Split:
    """Load the (year, set) pairs of a VOCdevkit, with the classes of YOLOX's `transform`.

    If those equal `voc_classes` and the labels contain other classes, the labels' are used.
    """
    directories = [(Path(root, f"VOC{year}"), name) for year, name in image_sets]
    raw = voc.read_image_sets(directories, image_sets[0][1])
    if not any(image.path for image in raw.images):
        _merge_missing_images(raw, FileIndex.scan_directory(Path(root)))
    inspection = _explain_problems(_validate_splits(directories[0][0], "voc", [raw]))
    split = _report_problems(inspection, skip_bad).splits[raw.name]
    indices = getattr(transform, "class_to_ind", None)
    classes = tuple(sorted(indices, key=indices.get)) if indices else voc_classes
    if classes == voc_classes and not {name.casefold() for name in split.classes} <= set(classes):
        return split
    return split.with_classes(classes)


def _detect_format(context: ReadContext, path: Path, format: str | None) -> tuple[str, list[str]]:
    """Return the label format and its label files."""
    if path.is_file():
        suffix = get_suffix(path.name)
        if format is None and suffix == ".json" and labelme.is_label_file(str(path)):
            format = "labelme"
        if not (format := format or _FORMAT_BY_SUFFIX.get(suffix)):
            reason = "give a directory, or a .zip, .json, .xml or .yaml file"
            raise LabelError(path, f"{reason}; extract other archives first")
        if format != "voc" and _FORMAT_BY_SUFFIX.get(suffix, format) == format:
            return format, [str(path)]
    formats, root = [format] if format else _READERS, context.index.root
    matches = {name: paths for name in formats if (paths := _READERS[name].find_labels(context))}
    if not matches and format in (None, "yolo") and (config_path := find_config(context.index)):
        return "yolo", [config_path]
    if len(matches) > 1:
        files = {n: next(filter(_READERS[n].is_label_file, matches[n])) for n in matches}
        examples = format_list(f"{n} ({get_relative_path(files[n], root)})" for n in files)
        reason = f"it holds several label formats: {examples}"
        raise LabelError(path, f"{reason}; choose with --format, or give one's path")
    if not matches:
        for file in islice(context.index.iter_files(*diagnosis.UNSUPPORTED_SUFFIXES), 1000):
            if cause := diagnosis.describe_unsupported_format(file):
                raise LabelError(file, cause)
            if get_suffix(file) == yolo.SUFFIX and "yolo" in formats and yolo.is_label_file(file):
                return "yolo", [file]  # its reader reports that the images are missing
        for file in context.index.iter_files(coco.SUFFIX, voc.SUFFIX, yolo.SUFFIX):
            if re.fullmatch(coco.EMPTY_PATTERN, parsing.peek_text(file)):
                name = get_relative_path(file, root)
                raise LabelError(path, f"found no labels, and {name} is empty; export them again")
        expected = format or "COCO JSON, Pascal VOC XML, YOLO txt or LabelMe JSON"
        raise LabelError(path, f"found no labels in {expected} format; export them as that")
    return matches.popitem()


def _validate_splits(
    root: Path,
    format: str,
    raw_splits: list[RawSplit],
    read_problems: Sequence[Problem] = (),
    requested_splits: Collection[str | None] | None = None,
    labelled: bool = True,
) -> Inspection:
    raw_splits.sort(key=lambda raw: (*SPLITS, raw.name).index(raw.name))
    classes, oriented_image = _merge_classes(raw_splits, format), find_oriented_image(raw_splits)
    available_names = [raw.name for raw in raw_splits if raw.images]
    selected_names = {
        resolve_split_name(name, available_names) for name in requested_splits or ()
    } - {None}
    splits, usages, skipped_paths, problems = {}, {}, [], ProblemList(read_problems)
    training_paths = tuple(
        image.path
        for raw in raw_splits
        if raw.name == "train"
        for image in raw.images
        if image.path
    )
    for raw in (raw for raw in raw_splits if not selected_names or raw.name in selected_names):
        split, usages[raw.name] = validate_split(raw, oriented_image)
        split = split.with_classes(classes)
        other_paths = () if raw.name == "train" else training_paths
        split = replace(split, root=str(root), training_paths=other_paths)
        problems += raw.problems
        skipped_paths += [image.path or image.name for image in raw.images if image.is_rejected]
        if split.images:
            splits[split.name] = split
        elif raw.images and not _has_fatal_error(raw.problems):
            problems.add_error(root, f"no image of the {raw.name} split can be used")

    if labelled and not _has_fatal_error(problems):
        if not any(usage.read for usage in usages.values()) and not any(
            r.boxes for r in raw_splits
        ):
            image_count = sum(map(len, splits.values()))
            problems.add_error(root, f"{_NO_BOXES}, for any of {image_count:,} image(s)")
        else:
            _check_box_counts(splits, usages, problems)
    _check_duplicate_images(splits.values(), problems)
    dataset = Dataset(root, format, classes, splits, tuple(dict.fromkeys(skipped_paths)))
    return Inspection(dataset, tuple(dict.fromkeys(problems)), usages)


def _has_fatal_error(problems: Sequence[Problem]) -> bool:
    return any(problem.severity == "error" and not problem.skippable for problem in problems)


def _check_box_counts(
    splits: dict[str, Split], usages: dict[str, BoxUsage], problems: ProblemList
) -> None:
    """A split of background images can be evaluated, but cannot train or validate a run."""
    for name, split in splits.items():
        if reason := describe_unusable_split(name, usages[name]):
            problems.add_error(split.root, reason)
        elif not usages[name].read:
            is_required = name != "test" and "train" in splits
            add_problem = problems.add_error if is_required else problems.add_warning
            add_problem(split.root, f"the {name} split has no boxes")
        elif reason := describe_crowds(split, usages[name]):
            problems.add_warning(split.root, reason)


def _merge_missing_images(raw: RawSplit, index: FileIndex) -> None:
    if raw.problems:
        origins = {raw.get_origin(image) for image in raw.images if image.path}
        raw.problems[:] = diagnosis.merge_missing_images(
            raw.problems, index, origins, bool(origins)
        )


def _explain_problems(inspection: Inspection, archive: Path | None = None) -> Inspection:
    problems = diagnosis.merge_format_errors(inspection.problems)
    problems = diagnosis.merge_zip_name_errors(problems, archive) if archive else problems
    problems = [p.get_problem() if isinstance(p, MissingFile) else p for p in problems]
    return replace(inspection, problems=tuple(problems))


def _mark_model_labels(inspection: Inspection) -> Inspection:
    """Flag the splits with images in a directory that `predict` has marked."""
    problems, splits = ProblemList(inspection.problems), dict(inspection.dataset.splits)
    for name, split in splits.items():
        directories = map(Path, set(map(os.path.dirname, split.paths)))
        markers = {parent / MODEL_LABELLED for d in directories for parent in d.parents[:2]}
        for marker in sorted(filter(os.path.exists, markers)):
            reason = "these labels are a model's detections, and not ground truth"
            problems.add_warning(marker, f"{reason}; correct them, and then delete this file")
            splits[name] = replace(split, is_model_labelled=True)
    dataset = replace(inspection.dataset, splits=splits)
    return replace(inspection, dataset=dataset, problems=tuple(dict.fromkeys(problems)))


def _merge_classes(raw_splits: Sequence[RawSplit], format: str) -> tuple[str, ...]:
    """Return the classes of all splits, matched by name. COCO's are sorted by category id."""
    sort_keys: dict[str, float] = {}
    for raw in raw_splits:
        names = [name for name in raw.classes if format != "coco" or name in raw.category_ids]
        for name, match in zip(names, match_classes(names, list(sort_keys)), strict=True):
            if match is None:
                category_id = raw.category_ids.get(name)
                sort_keys[name] = float("inf") if category_id is None else category_id
    return tuple(sorted(sort_keys, key=sort_keys.__getitem__))


def _check_duplicate_images(splits: Collection[Split], problems: ProblemList) -> None:
    paths = [image.path for split in splits for image in split.images]
    split_names = [split.name for split in splits for _ in split.images]
    for (name, path), count in Counter(zip(split_names, paths, strict=True)).items():
        if count > 1:
            problems.add_warning(path, f"the {name} split lists the image {count} times")
    for first_index, *copy_indices in group_identical_files(paths) if len(splits) > 1 else ():
        for copy_index in (
            index for index in copy_indices if split_names[index] != split_names[first_index]
        ):
            reason = (
                f"the image is in two splits, which inflates the AP: in {split_names[copy_index]},"
            )
            reason += f" and in {split_names[first_index]} as {paths[first_index]}"
            problems.add_warning(paths[copy_index], reason)


def _report_problems(inspection: Inspection, skip_bad: bool) -> Dataset:
    """Raise the errors that `skip_bad` does not cover; else log all problems."""
    dataset, errors = inspection.dataset, inspection.errors
    are_skippable = all(error.skippable for error in errors)
    if len(errors) == 1 and not are_skippable:
        raise EyoloxError(f"{errors[0]}.")
    if errors and not (skip_bad and are_skippable):
        errors.sort(key=lambda error: error.skippable)
        lines = [f"{dataset.root} cannot be used as it is:"]
        lines += (f"  {error}" for error in errors[:_MAX_LISTED_ERRORS])
        if omitted_count := len(errors[_MAX_LISTED_ERRORS:]):
            lines.append(f"  and {omitted_count:,} more, which `eyolox check` lists")
        if are_skippable:
            lines.append("Correct these, or exclude the images with --skip-bad.")
        raise EyoloxError("\n".join(lines))

    for error in errors:
        logger.warning(f"Skipped: {error}")
    if paths := dataset.skipped_paths:
        logger.warning(f"Left out {len(paths):,} image(s): {format_list(paths, 100)}")
    warnings = [problem for problem in inspection.problems if problem.severity == "warning"]
    for problem in warnings[:_MAX_LOGGED_WARNINGS]:
        logger.warning(str(problem))
    if omitted_count := len(warnings[_MAX_LOGGED_WARNINGS:]):
        logger.warning(f"{omitted_count:,} more warnings, which `eyolox check` lists.")
    for name, usage in inspection.boxes.items():
        if usage.used < usage.read:
            logger.info(f"Boxes in {name}: {usage.format_summary()}")
    return dataset
