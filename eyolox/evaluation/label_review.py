"""`eyolox.find_label_errors`: the suspects of every split, as rows and as files."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from loguru import logger

from eyolox.checkpoints.resolve import ModelFile
from eyolox.data.dataset import Dataset, Split
from eyolox.data.load import load_dataset
from eyolox.data.metrics import label_errors
from eyolox.data.metrics.label_errors import Suspect, find_suspects
from eyolox.data.metrics.predictions import CLASS_COLUMN
from eyolox.data.names import DataSource, format_list, match_classes
from eyolox.data.splits import reorder_classes
from eyolox.evaluation.api import create_evaluation_detector, detect_split
from eyolox.evaluation.report import write_table
from eyolox.evaluation.visualization import GREEN, RED, YELLOW
from eyolox.imaging.drawing import draw_boxes, make_image_grid
from eyolox.imaging.fonts import get_display_name
from eyolox.imaging.images import ImageBGR, read_image, resize_to_fit, write_image
from eyolox.outputs import claim_new_path

CROP_COUNT = 25
_CELL_PX, _MIN_CROP_PX = 360, 64
_BOX_COLUMNS = ("class", "x1", "y1", "x2", "y2")
COLUMNS: tuple[str, ...] = ("image", "kind", "score", *_BOX_COLUMNS, "fix")
COLUMNS += (*(f"suggested_{name}" for name in _BOX_COLUMNS), "split")
_FIXES = {
    label_errors.WRONG_CLASS: "change the class to {}",
    label_errors.MISSING_BOX: "add a box of {}",
    label_errors.MISPLACED_BOX: "move the box",
    label_errors.BOX_ON_NOTHING: "delete the box",
}

type Row = dict[str, Any]


def find_label_errors(
    data: DataSource,
    checkpoint: ModelFile,
    *,
    out: str | Path | None = None,
    format: str | None = None,
    skip_bad: bool = False,
    **detector_options: Any,
) -> list[Row]:
    """Return the suspected label errors of all splits, worst first, as the rows of `suspects.csv`.

    With `out`, also write that file and `suspects.jpg` there. The other options are `Detector`'s.
    """
    dataset = load_dataset(data, format=format, skip_bad=skip_bad)
    return review_labels(
        dataset, checkpoint, None if out is None else Path(out).expanduser(), **detector_options
    )


def review_labels(
    dataset: Dataset, checkpoint: ModelFile, output_directory: Path | None, **detector_options: Any
) -> list[Row]:
    if output_directory is None:
        return [_build_row(*pair) for pair in _rank_suspects(dataset, checkpoint, detector_options)]
    with claim_new_path(output_directory / "suspects.csv") as table_path:
        suspects = _rank_suspects(dataset, checkpoint, detector_options)
        rows = [_build_row(*pair) for pair in suspects]
        write_table(table_path, [COLUMNS, *(row.values() for row in rows)])
    counts = ", ".join(f"{n:,} {kind}" for kind, n in Counter(r["kind"] for r in rows).items())
    logger.info(f"Suspected label errors, worst first: {table_path} ({counts or 'none'})")
    if suspects:
        cells = [_draw_crop(*pair) for pair in suspects[:CROP_COUNT]]
        numbered_rows = enumerate(rows[:CROP_COUNT], 1)
        captions = [f"{n}. {row['kind']}: {Path(row['image']).name}" for n, row in numbered_rows]
        with claim_new_path(table_path.with_suffix(".jpg")) as path:
            write_image(path, make_image_grid(cells, captions, cell_px=_CELL_PX))
        logger.info(f"The first {len(cells)}, with the label in red and the fix in yellow: {path}")
    return rows


def _rank_suspects(
    dataset: Dataset, checkpoint: ModelFile, detector_options: dict[str, Any]
) -> list[tuple[Split, Suspect]]:
    detector = create_evaluation_detector(checkpoint, dataset.splits.values(), **detector_options)
    suspects, matches = [], match_classes(dataset.classes, detector.class_names)
    is_unknown = np.array([match is None for match in matches])
    for split in dataset.splits.values():
        if is_unknown[split.class_ids].all() and len(split.class_ids) and not is_unknown.all():
            logger.warning(f"The {split.name} split is skipped: the model has none of its classes.")
            continue
        split = reorder_classes(split, detector.class_names, "whose labels are not checked")
        is_unchecked = split.class_ids >= len(detector.class_names)
        split = replace(split, difficult=split.difficult | is_unchecked)
        views = (detect_split(detector, split, upside_down) for upside_down in (False, True))
        suspects += [(split, suspect) for suspect in find_suspects(split, *views)]
    if not is_unknown.all() and (
        names := [name for index, name in enumerate(detector.class_names) if index not in matches]
    ):
        logger.info(
            f"No missing box is reported of classes that the data lacks: {format_list(names)}"
        )
    return sorted(suspects, key=lambda pair: -pair[1].score)


def _get_boxes(split: Split, suspect: Suspect) -> list[tuple[int, Sequence[float]] | None]:
    """Return the class id and the corners of the label and of its replacement, where they exist."""
    index, detection = suspect.label_index, suspect.detection
    label = (
        None if index is None else (int(split.class_ids[index]), split.boxes_xyxy[index].tolist())
    )
    if detection is None:
        return [label, None]
    keeps_corners = suspect.kind == label_errors.WRONG_CLASS
    corners = label[1] if label and keeps_corners else detection[:4].tolist()
    return [label, (int(detection[CLASS_COLUMN]), corners)]


def _build_row(split: Split, suspect: Suspect) -> Row:
    """A missing box has no label, so both groups of columns hold the suggestion."""
    label, suggestion = (
        box and [split.classes[box[0]], *(round(value, 1) for value in box[1])]
        for box in _get_boxes(split, suspect)
    )
    fix = _FIXES[suspect.kind].format(suggestion and suggestion[0])
    values = [split.images[suspect.image_index].path, suspect.kind, round(float(suspect.score), 4)]
    values += [*(label or suggestion or ()), fix, *(suggestion or [None] * 5), split.name]
    return dict(zip(COLUMNS, values, strict=True))


def _draw_crop(split: Split, suspect: Suspect) -> ImageBGR:
    """Show the suspect with its surroundings, and the other labels in green."""
    record, rows = split.images[suspect.image_index], split.get_box_slice(suspect.image_index)
    pairs = zip(_get_boxes(split, suspect), (RED, YELLOW), strict=True)
    class_ids, boxes, colors = zip(*((*box, color) for box, color in pairs if box), strict=True)
    corners, size_wh = np.reshape(boxes, (-1, 2)), np.array([record.width, record.height])
    crop_wh = np.minimum(max(2 * np.ptp(corners, 0).max(), _MIN_CROP_PX), size_wh).astype(int)
    center = (corners.min(0) + corners.max(0)) / 2
    left, top = origin = (center - crop_wh / 2).clip(0, size_wh - crop_wh).astype(int)
    image = read_image(record.path, apply_exif=record.apply_exif)
    crop = image[top : top + crop_wh[1], left : left + crop_wh[0]]
    crop, ratio = resize_to_fit(crop, (_CELL_PX, _CELL_PX))
    other_boxes = split.boxes_xyxy[rows] - np.tile(origin, 2)
    other_boxes = other_boxes[((other_boxes[:, 2:] > 0) & (other_boxes[:, :2] < crop_wh)).all(1)]
    all_boxes = np.vstack([other_boxes, np.subtract(boxes, np.tile(origin, 2))]) * ratio
    names = [get_display_name(split.classes[i], i) for i in class_ids]
    count = len(other_boxes)
    return draw_boxes(crop, all_boxes, [""] * count + names, [*[GREEN] * count, *colors])
