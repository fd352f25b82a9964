"""`eyolox.convert`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from loguru import logger
from tqdm import tqdm

from eyolox.data.dataset import Dataset, Split
from eyolox.data.join import find_join_problems, join_datasets
from eyolox.data.load import load_datasets
from eyolox.data.names import (
    LABEL_DIRECTORY_NAMES,
    DataSource,
    fold_case,
    format_list,
    match_classes,
    normalize_class_name,
)
from eyolox.data.writers import WRITERS, Box, DatasetWriter
from eyolox.errors import EyoloxError, OptionError
from eyolox.filesystem import reserve_partial_path
from eyolox.imaging.images import read_image
from eyolox.outputs import claim_named_file


def convert(
    data: DataSource,
    out: str | os.PathLike[str],
    *,
    to: str,
    rename: Mapping[str, str] | None = None,
    format: str | None = None,
    skip_bad: bool = False,
) -> Path:
    """Write one or several datasets as one new dataset, with a copy of each image.

    Args:
        out: A new or empty directory, outside the sources.
        to: `coco`, `voc`, `yolo` or `labelme`.
        rename: The new name by old name. Classes that get the same name are merged.
        format: The label format to read, where a source holds several.
        skip_bad: Leave out the unusable images.
    """
    if to not in WRITERS:
        raise OptionError(f"to must be one of {format_list(WRITERS)}; got {to!r}.")
    target = Path(out).expanduser().resolve()
    _require_empty_directory(target)
    datasets = _rename_classes(load_datasets(data, format=format, skip_bad=skip_bad), rename or {})
    for directory in (
        directory for dataset in datasets for directory in _list_directories(dataset)
    ):
        if target.is_relative_to(directory.resolve()):
            raise OptionError(f"{out} is inside {directory}, which would change it. Change --out.")
    for problem in find_join_problems(datasets):
        logger.warning(str(problem))
    dataset = join_datasets(datasets)
    try:
        # `target` may be a mounted volume, so it is filled from within, and never replaced.
        with (
            claim_named_file(target / "dataset"),
            reserve_partial_path(target / "dataset") as directory,
        ):
            _require_empty_directory(target)
            writer = WRITERS[to](directory, dataset.classes, _write_file)
            for split in dataset.splits.values():
                _write_split(writer, split, to)
            writer.close()
            for path in list(directory.iterdir()):
                path.move_into(target)
    except OSError as error:
        raise EyoloxError(f"Cannot write {out}: {error}.") from error
    counts = ", ".join(f"{len(split):,} in {name}" for name, split in dataset.splits.items())
    logger.info(f"Wrote {out}, with {len(dataset.classes):,} class(es). Images: {counts}.")
    return target


def _require_empty_directory(path: Path) -> None:
    if path.is_file() or any(path.glob("[!.]*")):
        raise OptionError(f"{path} exists and is not an empty directory. Change --out.")


def _list_directories(dataset: Dataset) -> set[Path]:
    """Return the directories in which new files would become part of `dataset`."""
    root, paths = dataset.root, (path for split in dataset.splits.values() for path in split.paths)
    is_label_directory = fold_case(root.name) in LABEL_DIRECTORY_NAMES
    return {root.parent if is_label_directory else root, *map(Path, {*map(os.path.dirname, paths)})}


def _rename_classes(datasets: Sequence[Dataset], rename: Mapping[str, str]) -> list[Dataset]:
    old_names = [*map(normalize_class_name, rename)]
    new_names = [*map(normalize_class_name, rename.values())]
    if "" in new_names:
        raise OptionError(f"The new name of {old_names[new_names.index('')]!r} is empty.")
    results, unused_indices = [], set(range(len(old_names)))
    for dataset in datasets:
        matches = match_classes(dataset.classes, old_names)
        unused_indices -= set(matches)
        pairs = zip(dataset.classes, matches, strict=True)
        names = [name if index is None else new_names[index] for name, index in pairs]
        classes = tuple(dict.fromkeys(names))
        splits = {
            key: replace(split, classes=tuple(names)).with_classes(classes)
            for key, split in dataset.splits.items()
        }
        results.append(replace(dataset, classes=classes, splits=splits))
    if unused_indices:
        known_names = dict.fromkeys(name for dataset in datasets for name in dataset.classes)
        raise OptionError(
            f"There is no class {old_names[min(unused_indices)]!r} to rename. The classes are "
            f"{format_list(known_names, 30)}."
        )
    return results


def _write_split(writer: DatasetWriter, split: Split, format: str) -> None:
    if split.is_model_labelled:
        writer.mark_model_labelled()
    is_omitted = split.crowd & ("crowd" not in writer.stored_flags)
    if count := is_omitted.sum():
        logger.warning(f"{format} has no ignored regions: {count:,} in {split.name} are left out.")
    if "difficult" not in writer.stored_flags and (count := split.difficult.sum()):
        logger.warning(f"{format} has no difficult flag: {count:,} in {split.name} are now scored.")
    columns = split.boxes_xyxy, split.class_ids, split.areas, split.crowd, split.difficult
    for index, image in enumerate(tqdm(split.images, split.name, leave=False, disable=None)):
        rows = np.arange(*split.offsets[index : index + 2])
        rows = rows[~is_omitted[rows]]
        boxes = list(map(Box, *(column[rows].tolist() for column in columns), strict=True))
        name, content = Path(image.path), Path(image.path).read_bytes()
        if not image.apply_exif:  # other tools would rotate the image, and not its boxes
            pixels = read_image(image.path, apply_exif=False)
            name, content = name.with_suffix(".png"), cv2.imencode(".png", pixels)[1].tobytes()
        writer.add_image(split.name, name, content, (image.height, image.width), boxes)


def _write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
