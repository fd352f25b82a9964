"""Unvalidated labels, and the checks that convert them to a `Split`."""

import os
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress, count, islice

import numpy as np
from numpy.typing import ArrayLike, NDArray

from eyolox.data import box_usage
from eyolox.data.box_checks import (
    ORDER_FIELDS,
    TOLERANCE_PX,
    BoxOrder,
    find_duplicate_rows,
    find_other_order,
)
from eyolox.data.box_usage import BoxUsage
from eyolox.data.dataset import ImageRecord, Split
from eyolox.data.image_lookup import ImageLookupError
from eyolox.data.problems import MissingFile, Problem, ProblemList
from eyolox.imaging.header import ImageError, read_header

# The columns of `RawSplit.boxes`. RECORD_COLUMN is the number of the box in its label file.
IMAGE_COLUMN, RECORD_COLUMN, CLASS_COLUMN, X1, Y1, X2, Y2, AREA, CROWD, DIFFICULT = range(10)
_MAX_ORDER_SAMPLE_SIZE = 20_000
CROWD_FLAG, IGNORE_FLAG = 1, 2  # the non-zero values of the CROWD column


@dataclass(slots=True)
class RawImage:
    name: str  # as written in the labels
    source: str  # the label file
    path: str = ""
    declared_hw: tuple[int, int] = (0, 0)
    id: int | None = None
    source_id: int | str | None = None  # as the label file has it
    is_rejected: bool = False


@dataclass
class RawSplit:
    """One split's unvalidated labels. `boxes` is a flat array, because COCO has 860,000."""

    name: str
    record_format: str  # identifies a box in messages, such as "line {}"
    box_order: BoxOrder  # of the values in the label files
    is_normalized: bool = False  # whether coordinates are fractions of the image size
    has_file_per_image: bool = True
    classes: dict[str, int] = field(default_factory=dict)  # name → CLASS_COLUMN
    category_ids: dict[str, int | None] = field(default_factory=dict)  # excludes parent categories
    source_category_ids: dict[str, int | str] = field(default_factory=dict)  # as in the label file
    images: list[RawImage] = field(default_factory=list)
    boxes: array[float] = field(default_factory=lambda: array("d"))
    dropped_counts: Counter[str] = field(default_factory=Counter)  # records not in `boxes`
    problems: ProblemList = field(default_factory=ProblemList)

    def add_class(self, name: str) -> int:
        return self.classes.setdefault(name, len(self.classes))

    def add_image(self, image: RawImage) -> int:
        self.images.append(image)
        return len(self.images) - 1

    def reject_image(self, image: RawImage, reason: str, record: str = "", file: str = "") -> None:
        image.is_rejected = True
        record = record or f"image {image.name}"
        self.problems.append(Problem("error", file or image.source, record, reason, skippable=True))

    def reject_reference(
        self, image: RawImage, error: ImageLookupError, record: str = "", hint: str = ""
    ) -> None:
        if error.matches:
            self.reject_image(image, str(error), record)
            return
        image.is_rejected = True
        fields = image.source, record or f"image {image.name}", f"{error}{hint}", True
        origin = self.get_origin(image)
        self.problems.append(
            MissingFile("error", *fields, reference=image.name, origin=origin, hint=hint)
        )

    def get_origin(self, image: RawImage) -> str:
        """Return the label file, or directory of label files, that one tool wrote."""
        return os.path.dirname(image.source) if self.has_file_per_image else image.source

    def get_box_table(self) -> NDArray[np.float64]:
        return np.frombuffer(self.boxes, np.float64).reshape(-1, DIFFICULT + 1)


def validate_split(raw: RawSplit, oriented_image: str | None = None) -> tuple[Split, BoxUsage]:
    """Return `raw` without its rejected images, and append to `raw.problems`.

    `oriented_image` is the result of `find_oriented_image` for the entire dataset.
    """
    image_ids = assign_unique_ids([image.id for image in raw.images])
    records = [_read_record(raw, *pair) for pair in zip(raw.images, image_ids, strict=True)]
    records = _resolve_orientation(raw, records, oriented_image)
    rows = raw.get_box_table()
    indices = rows[:, IMAGE_COLUMN].astype(np.int64)
    image_sizes_wh = np.array([(r.width, r.height) for r in records], np.float64).reshape(-1, 2)[
        indices
    ]

    def describe_boxes(mask: ArrayLike) -> Iterator[tuple[RawImage, str, str]]:
        for row in np.flatnonzero(mask):
            image = raw.images[indices[row]]
            record = (
                f"{raw.record_format.format(int(rows[row, RECORD_COLUMN]))} (image {image.name})"
            )
            corners = ", ".join(f"{value:.6g}" for value in rows[row, X1:AREA])
            yield image, record, f"the box with corners ({corners})"

    boxes = rows[:, X1:AREA].reshape(-1, 2, 2).copy()  # box, corner, axis
    is_finite = np.isfinite(boxes).all(axis=(1, 2))
    for image, record, box in describe_boxes(~is_finite):
        raw.reject_image(image, f"{box} has a value that is not a finite number", record)
    boxes[~is_finite] = 0
    if raw.is_normalized:
        boxes *= image_sizes_wh[:, None]
    else:
        for image, record, box in describe_boxes(_find_normalized_boxes(np.sort(boxes, axis=1))):
            if not image.is_rejected:
                raw.reject_image(image, f"{box} looks normalised to 0–1; give it in pixels", record)

    _reject_other_orders(raw, boxes, image_sizes_wh)
    boxes.sort(axis=1)
    is_accepted = np.array([not image.is_rejected for image in raw.images], bool)
    is_outside = (
        (boxes[:, 0] < -TOLERANCE_PX) | (boxes[:, 1] > image_sizes_wh + TOLERANCE_PX)
    ).any(1)
    boxes.clip(0, image_sizes_wh[:, None], out=boxes)
    sizes = boxes[:, 1] - boxes[:, 0]
    has_area = (sizes > 0).all(axis=1)
    drop_mask, keep_mask = is_accepted[indices] & ~has_area, is_accepted[indices] & has_area
    kept_rows = np.flatnonzero(keep_mask)
    keys = rows[:, [IMAGE_COLUMN, CLASS_COLUMN, CROWD, DIFFICULT]], boxes.reshape(-1, 4).round(2)
    is_duplicate = np.zeros(len(rows), bool)
    is_duplicate[kept_rows[find_duplicate_rows(np.hstack(keys)[kept_rows])]] = True
    keep_mask &= ~is_duplicate
    for image, record, box in islice(describe_boxes(is_duplicate), 1):
        reason = f"{box} repeats an earlier one of its class; the {raw.name} split has"
        reason += f" {is_duplicate.sum():,} such duplicate(s), which are dropped"
        raw.problems.add_warning(image.source, reason, record)
    for mask, action in (
        (drop_mask, "has no area inside the image, and is dropped"),
        (keep_mask & is_outside, "reaches outside the image, and is clipped"),
    ):
        for image, record, box in describe_boxes(mask):
            raw.problems.add_warning(image.source, f"{box} {action}", record)

    order = np.flatnonzero(keep_mask)[np.argsort(indices[keep_mask], kind="stable")]
    box_counts = np.bincount(indices[keep_mask], minlength=len(records))[is_accepted]
    category_ids = assign_unique_ids([*map(raw.category_ids.get, raw.classes)])
    has_declared_area = np.isfinite(rows[:, AREA]) & (rows[:, AREA] > 0)
    dropped = Counter(raw.dropped_counts)
    dropped[box_usage.NO_AREA] += int(drop_mask.sum())
    dropped[box_usage.DUPLICATE] += int(is_duplicate.sum())
    dropped[box_usage.REJECTED] += int((~is_accepted[indices]).sum())
    flag_counts = np.bincount(rows[order, CROWD].astype(np.int64), minlength=3).tolist()
    usage = BoxUsage(
        read=len(rows) + raw.dropped_counts.total(),
        used=flag_counts[0],
        difficult=int(rows[order, DIFFICULT].sum()),
        ignored=+Counter(
            {box_usage.ISCROWD: flag_counts[CROWD_FLAG], box_usage.IGNORE: flag_counts[IGNORE_FLAG]}
        ),
        dropped=+dropped,
    )
    split = Split(
        name=raw.name,
        classes=tuple(raw.classes),
        category_ids=tuple(category_ids),
        images=tuple(compress(records, is_accepted)),
        offsets=np.concatenate([[0], np.cumsum(box_counts)]),
        boxes_xyxy=boxes[order].reshape(-1, 4),
        class_ids=rows[order, CLASS_COLUMN].astype(np.int64),
        areas=np.where(has_declared_area, rows[:, AREA], sizes.prod(axis=1))[order],
        crowd=rows[order, CROWD] != 0,
        difficult=rows[order, DIFFICULT] != 0,
        dropped_box_count=int(drop_mask.sum() + is_duplicate.sum()),
        source_category_ids={
            id_: raw.source_category_ids.get(name, id_)
            for name, id_ in zip(raw.classes, category_ids, strict=True)
        },
    )
    return split, usage


def _reject_other_orders(
    raw: RawSplit, boxes: NDArray[np.float64], image_sizes_wh: NDArray[np.float64]
) -> None:
    """Reject each origin whose boxes fit their images only in another order of the values."""
    rows, origin_ids = raw.get_box_table(), dict[str, int]()
    image_origin_ids = np.array(
        [
            -1
            if image.is_rejected
            else origin_ids.setdefault(raw.get_origin(image), len(origin_ids))
            for image in raw.images
        ],
        np.int64,
    )
    box_origin_ids = image_origin_ids[rows[:, IMAGE_COLUMN].astype(np.int64)]
    order = np.argsort(box_origin_ids, kind="stable")
    groups = np.split(order, np.searchsorted(box_origin_ids[order], range(len(origin_ids))))
    for (origin, origin_id), group in zip(origin_ids.items(), groups[1:], strict=True):
        group = group[:: len(group) // _MAX_ORDER_SAMPLE_SIZE + 1]
        arrays = boxes[group], image_sizes_wh[group], rows[group, AREA]
        if match := find_other_order(*arrays, raw.box_order):
            other_order, misfit_count = match
            reason = (
                f"the boxes seem to be in {other_order} order ({ORDER_FIELDS[other_order]}): "
                f"{misfit_count / len(group):.0%} of them fit only in that order, but this format "
                f"requires {ORDER_FIELDS[raw.box_order]}; convert them or, if they are right, "
                "clip them to the image"
            )
            raw.problems.add_error(origin, reason)
            for image in compress(raw.images, image_origin_ids == origin_id):
                image.is_rejected = True


def assign_unique_ids(requested_ids: list[int | None]) -> list[int]:
    """Return `requested_ids` with each None or duplicate replaced by an unused id."""
    free_ids = {id_: id_ for id_ in requested_ids if id_ is not None}
    unused_ids = count(max(filter(None, free_ids), default=0) + 1)
    return [free_ids.pop(id_) if id_ in free_ids else next(unused_ids) for id_ in requested_ids]


def find_oriented_image(raw_splits: Iterable[RawSplit]) -> str | None:
    """Return an image that is declared at its stored size but labelled after EXIF rotation.

    Label Studio exports these. One such image determines the orientation of all labels.
    """
    for raw in raw_splits:
        for index in _find_orientation_evidence(raw, is_rotated=True):
            with suppress(ImageError):
                header = read_header((image := raw.images[index]).path)
                if header.stored_hw == image.declared_hw != header.oriented_hw:
                    return image.name
    return None


def _find_orientation_evidence(raw: RawSplit, is_rotated: bool) -> list[int]:
    """Return the images with a box inside only the rotated, or only the declared, image size."""
    rows = raw.get_box_table()
    indices = rows[:, IMAGE_COLUMN].astype(np.int64)
    sizes_hw = np.array([i.declared_hw for i in raw.images], np.float32).reshape(-1, 2)[indices]
    max_xy = np.maximum(rows[:, X1:X2], rows[:, X2:AREA]) - TOLERANCE_PX
    in_rotated, in_declared = ((max_xy <= size).all(1) for size in (sizes_hw, sizes_hw[:, ::-1]))
    return np.unique(indices[(in_rotated != in_declared) & (in_rotated == is_rotated)]).tolist()


def _resolve_orientation(
    raw: RawSplit, records: list[ImageRecord], oriented_image: str | None
) -> list[ImageRecord]:
    rotated_images = {i: raw.images[i] for i, record in enumerate(records) if not record.apply_exif}
    if not rotated_images:
        return records
    if oriented_image:
        for index in rotated_images:
            record = records[index]
            records[index] = replace(
                record, height=record.width, width=record.height, apply_exif=True
            )
        image_indices = _find_orientation_evidence(raw, is_rotated=False)
        if conflicting_image := next(filter(None, map(rotated_images.get, image_indices)), None):
            reason = (
                f"the boxes of {oriented_image} fit only the upright photo, and those "
                f"of {conflicting_image.name} only its stored pixels; apply the EXIF rotation, "
                "and check both"
            )
            raw.problems.add_error(conflicting_image.source, reason)
    example_image = rotated_images[min(rotated_images)]
    coordinate_frame = (
        "the upright photos, which their boxes fit" if oriented_image else "the stored pixels"
    )
    reason = f"{len(rotated_images):,} EXIF-rotated photo(s), such as {example_image.name},"
    reason += " are declared at their stored size"
    raw.problems.add_warning(
        example_image.source, f"{reason}; the labels refer to {coordinate_frame}"
    )
    return records


def _find_normalized_boxes(boxes: NDArray[np.float64]) -> ArrayLike:
    """Return a mask of the sub-pixel boxes that start in the image's first pixel."""
    sizes = boxes[:, 1] - boxes[:, 0]
    return ((abs(boxes[:, 0]) <= 1) & (sizes > 0) & (sizes <= 1)).all(1) & (sizes < 1).any(1)


def _read_record(raw: RawSplit, image: RawImage, image_id: int) -> ImageRecord:
    """Read the header, and reject `image` if `declared_hw` matches neither orientation."""
    size_hw, apply_exif = image.declared_hw, True
    try:
        if image.path:
            header = read_header(image.path)
            if header.has_more_images:
                reason = "the file contains several images, and only the first is read"
                raw.problems.add_warning(image.path, reason)
            if min(size_hw) <= 0 or size_hw == header.oriented_hw:
                size_hw = header.oriented_hw
            elif size_hw == header.stored_hw:
                apply_exif = False
            else:
                declared_size, actual_size = (f"{w}×{h}" for h, w in (size_hw, header.oriented_hw))
                reason = f"the labels give its size as {declared_size}, but it is {actual_size}"
                raw.reject_image(image, f"{reason}; was it resized or rotated after labelling?")
    except ImageError as error:
        raw.reject_image(image, f"cannot read the image: {error.cause}", file=image.path)
    return ImageRecord(image.path, *size_hw, image_id, apply_exif, image.source_id)
