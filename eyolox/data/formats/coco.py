"""COCO JSON, as COCO, Roboflow, CVAT and Label Studio write it."""

import json
import math
import os
import re
import reprlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from eyolox.data.box_usage import REJECTED
from eyolox.data.context import ReadContext
from eyolox.data.formats import labelme, parsing
from eyolox.data.formats.splits import build_split_lookup
from eyolox.data.image_lookup import ImageFinder, ImageLookupError
from eyolox.data.names import format_list, get_stem, normalize_class_name, parse_split, search_split
from eyolox.data.problems import LabelError, Problem
from eyolox.data.validation import CROWD_FLAG, IGNORE_FLAG, RawImage, RawSplit

MAX_JSON_BYTES = 4096 * parsing.MIB
SUFFIX = ".json"
RECORD_FORMAT = "annotations[{}]"
EMPTY_PATTERN = r"\s*(\{\s*\}\s*|\[\s*\]\s*)?"
_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info")

_LVIS_KEYS = {"neg_category_ids", "not_exhaustive_category_ids"}

Id = int | str
Records = list[msgspec.Raw]
Categories = dict[Id, tuple[str, str, Id]]  # name, supercategory, and the id as written


class _Attributes(msgspec.Struct, gc=False):
    rotation: float = 0  # CVAT's, in degrees about the box's centre


class _Annotation(msgspec.Struct, gc=False):
    """A well-formed annotation. Decoding skips `segmentation`, which is most of a COCO file."""

    image_id: Id
    category_id: Id
    bbox: parsing.Box
    area: float
    iscrowd: int
    attributes: _Attributes | None = None
    ignore: int = 0


def find_labels(context: ReadContext) -> list[str]:
    paths = list(filter(is_label_file, context.index.iter_files(SUFFIX)))
    return [p for p in paths if not get_stem(p).lower().startswith(_OTHER_TASK_PREFIXES)] or paths


def read_splits(context: ReadContext, label_paths: Sequence[str]) -> list[RawSplit]:
    by_split, get_split = defaultdict(list), build_split_lookup(context.index)
    for path in label_paths:
        by_split[search_split(get_stem(path)) or get_split(os.path.dirname(path))].append(path)
    for overlapping_split in ("trainval", None):  # these files overlap the train split
        if "train" not in by_split and overlapping_split in by_split:
            by_split["train"] = by_split.pop(overlapping_split)
        for path in by_split.pop(overlapping_split, []):
            context.mark_unused([path])
            context.problems.add_warning(path, "not read, because another file is the train split")

    raw_splits = []
    for name, paths in by_split.items():
        raw_splits.append(raw := create_split(str(name)))
        for path in paths:
            try:
                read_file(path, raw, bind_finder(context.finder, path))
            except LabelError as error:
                context.problems.append(error.problem)
        if len(paths) > 1:
            _reject_conflicting_files(raw)
    if not any(raw.images for raw in raw_splits):
        for raw in raw_splits:  # the warnings of empty files are the cause
            context.problems += (replace(problem, severity="error") for problem in raw.problems)
            raw.problems.clear()
    return raw_splits


def create_split(name: str) -> RawSplit:
    return RawSplit(name, RECORD_FORMAT, "xywh", has_file_per_image=False)


def bind_finder(finder: ImageFinder, json_path: str) -> Callable[[str], str]:
    directory, stem = os.path.dirname(json_path), get_stem(json_path)
    return lambda file_name: finder.resolve_reference(file_name, directory, stem)


def read_file(
    path: str, raw: RawSplit, find_image: Callable[[str], str], *, labelled: bool = True
) -> None:
    """Add the images, classes and boxes of the file at `path` to `raw`."""
    with parsing.read_file(path, MAX_JSON_BYTES) as data:
        sections = _decode_sections(path, data)

        def decode_records(key: str) -> Records:
            if key not in sections and not labelled and key != "images":
                return []
            try:
                return msgspec.json.decode(sections[key], type=Records)
            except KeyError, msgspec.ValidationError:
                raise LabelError(path, f'the file has no "{key}" list') from None

        annotations = decode_records("annotations")
        categories = _parse_categories(path, decode_records("categories"))
        image_indices = _add_images(path, decode_records("images"), raw, find_image)
        if not image_indices:
            raw.problems.add_warning(path, 'the COCO file is empty: its "images" list has no image')
        used_ids = _add_boxes(path, annotations, raw, image_indices, categories)
        _add_category_ids(path, raw, categories, used_ids)


def is_label_file(path: str) -> bool:
    """Match the keys, or else the file name, so that a corrupt file is reported."""
    head, stem = parsing.peek_text(path, parsing.MIB), get_stem(path).lower()
    keys = "images|annotations" + ("|categories" if os.path.getsize(path) > parsing.MIB else "")
    has_coco_name = stem.startswith(("instances_", "_annotations")) or parse_split(stem)
    has_keys = re.search(rf'"({keys})"\s*:\s*\[', head, re.IGNORECASE)
    return not head.startswith("[") and bool(
        has_keys or (has_coco_name and not labelme.is_label_file(path))
    )


def _decode_sections(path: str, data: bytes) -> dict[str, msgspec.Raw]:
    if not data.isascii():
        data = parsing.decode_text(data).encode()  # msgspec does not validate skipped strings
    if re.fullmatch(EMPTY_PATTERN.encode(), data):
        raise LabelError(path, "the file is empty; export the labels again")
    decode = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
    try:
        try:
            sections = decode(data)
        except msgspec.DecodeError:  # `json` also accepts NaN, and reports the line of an error
            sections = decode(msgspec.json.encode(json.loads(data)))
    except json.JSONDecodeError as error:
        position = f"line {error.lineno}, column {error.colno}"
        raise LabelError(path, f"not valid JSON: {error.msg}", position) from error
    except ValueError as error:
        reason = (
            'not COCO labels, which are an object with "images", "annotations" and "categories"'
        )
        raise LabelError(path, reason) from error
    return {key.strip().lower(): value for key, value in sections.items()}


def _decode_fields(record: msgspec.Raw) -> dict[str, Any]:
    """Return the fields under lower-case keys; none if `record` is not an object."""
    try:
        fields = msgspec.json.decode(record, type=dict[str, Any])
    except msgspec.ValidationError:
        return {}
    return {key.strip().lower(): value for key, value in fields.items()}


def _parse_id(value: object) -> Id:
    """Return 1 for each of 1, 1.0 and "1", and the empty string for None."""
    if isinstance(value, int):
        return value
    text = "" if value is None else str(value).strip()
    return int(match[1]) if (match := re.fullmatch(r"(-?[0-9]{1,18})(\.0*)?", text)) else text


def _parse_categories(path: str, records: Records) -> Categories:
    categories: Categories = {}
    for index, fields in enumerate(map(_decode_fields, records)):
        id_, name, record = _parse_id(fields.get("id")), fields.get("name"), f"categories[{index}]"
        if id_ == "" or name is None or not (name := normalize_class_name(name)):
            raise LabelError(path, "a category needs an id and a name", record)
        parent = normalize_class_name(fields.get("supercategory"))
        source_id = fields["id"] if isinstance(fields["id"], str) else id_
        if (first_name := categories.setdefault(id_, (name, parent, source_id))[0]) != name:
            raise LabelError(path, f"the id {id_} stands for both {first_name} and {name}", record)
    ids = sorted(categories, key=lambda id_: id_ if isinstance(id_, int) else math.inf)
    return {id_: categories[id_] for id_ in ids}


def _add_images(
    path: str, records: Records, raw: RawSplit, find_image: Callable[[str], str]
) -> dict[Id, int]:
    """Return the index in `raw.images` of each image id."""
    indices: dict[Id, int] = {}
    lvis_keys: set[str] = set()
    for position, fields in enumerate(map(_decode_fields, records)):
        id_ = _parse_id(fields.get("id"))
        int_id = id_ if isinstance(id_, int) and abs(id_) < 2**62 else None  # loaders use int64
        default_name = "" if int_id is None else f"{int_id:012}.jpg"  # as in YOLOX
        name = str(fields.get("file_name") or fields.get("coco_url") or default_name)
        size_hw = parsing.parse_size(fields.get("height"), fields.get("width"))
        source_id = fields["id"] if isinstance(fields.get("id"), str) else id_
        image = RawImage(name, path, declared_hw=size_hw, id=int_id, source_id=source_id)
        lvis_keys |= fields.keys() & _LVIS_KEYS
        index, record = raw.add_image(image), f"images[{position}] ({name})"
        if id_ == "" or not name:
            raw.reject_image(image, "an image needs an id and a file_name", record)
            continue
        if (first_entry := raw.images[indices.setdefault(id_, index)]) is not image:
            first_entry.is_rejected = True
            raw.reject_image(
                image, f"duplicate image id {id_}, which {first_entry.name} has too", record
            )
        try:
            image.path = find_image(name)
        except ImageLookupError as error:
            raw.reject_reference(image, error, record)
    if lvis_keys:
        reason = (
            f"LVIS's {' and '.join(sorted(lvis_keys))} are ignored, so an object without a box "
            "counts as background, and AP is lower than LVIS's own"
        )
        raw.problems.add_warning(path, reason)
    return indices


def _add_boxes(
    path: str, records: Records, raw: RawSplit, images: dict[Id, int], categories: Categories
) -> set[Id]:
    """Return the category ids that have boxes. `images` maps ids to indices in `raw.images`."""
    class_ids = {id_: raw.add_class(name) for id_, (name, *_) in categories.items()}
    used_ids: set[Id] = set()
    decode, add_row = msgspec.json.Decoder(_Annotation).decode, raw.boxes.fromlist
    for position, raw_record in enumerate(records):
        try:
            try:
                box = decode(raw_record)
                image_index, class_id = images[box.image_id], class_ids[box.category_id]
            except msgspec.ValidationError, KeyError:
                box = _coerce_annotation(_decode_fields(raw_record), images, categories)
                image_index, class_id = images[box.image_id], class_ids[box.category_id]
        except ValueError as error:
            record = RECORD_FORMAT.format(position)
            raw.dropped_counts[REJECTED] += 1
            if (index := images.get(_parse_id(_decode_fields(raw_record).get("image_id")))) is None:
                raw.problems.append(Problem("error", path, record, str(error), skippable=True))
            else:
                image = raw.images[index]
                raw.reject_image(image, str(error), f"{record} (image {image.name})")
            continue
        x, y, width, height = box.bbox
        corners = x, y, x + width, y + height
        if box.attributes and box.attributes.rotation:
            corners = parsing.enclose_rotated_box(corners, box.attributes.rotation)
        used_ids.add(box.category_id)
        flag = IGNORE_FLAG if box.ignore else CROWD_FLAG if box.iscrowd else 0
        add_row([image_index, position, class_id, *corners, box.area, flag, 0])
    return used_ids


def _add_category_ids(path: str, raw: RawSplit, categories: Categories, used_ids: set[Id]) -> None:
    """Skip parent categories without boxes: Roboflow lists the project as one."""
    id_by_name: dict[str, Id] = {}
    parents = {parent for _, parent, _ in categories.values()}
    for id_ in sorted(categories, key=lambda id_: id_ not in used_ids):
        name, parent, source_id = categories[id_]
        if id_ in used_ids or name not in parents or name == parent:
            first_id = id_by_name.setdefault(name, id_)
            if (first_parent := categories[first_id][1]) != parent:
                reason = (
                    f"the ids {first_id} ({first_parent}) and {id_} ({parent}) are both called "
                    f"{name}; rename one, or give both one supercategory to make them one class"
                )
                raw.problems.add_error(path, reason, "categories")
            elif first_id != id_ and id_ in used_ids:
                reason = f"the ids {first_id} and {id_} are both called {name}, and are one class"
                raw.problems.add_warning(path, reason)
            raw.category_ids.setdefault(name, id_ if isinstance(id_, int) else None)
            raw.source_category_ids.setdefault(name, source_id)


def _coerce_annotation(
    fields: dict[str, Any], images: dict[Id, int], categories: Categories
) -> _Annotation:
    """Convert a record with non-standard types or missing fields, or raise `ValueError`."""
    image_id, category_id = _parse_id(fields.get("image_id")), _parse_id(fields.get("category_id"))
    if image_id not in images:
        raise ValueError(f"unknown image_id {image_id!r}: no image has it")
    if category_id not in categories:
        valid_ids = format_list(categories)
        raise ValueError(f"unknown category_id {category_id!r}; the ids are {valid_ids}")
    bbox, mask = fields.get("bbox"), fields.get("segmentation")
    if not bbox and isinstance(mask, list):
        values = [
            value
            for polygon in mask
            for value in (polygon if isinstance(polygon, list) else [polygon])
        ]
        if len(values) >= 6 and len(values) % 2 == 0:
            points = [parsing.parse_number(value, "a polygon point") for value in values]
            x1, y1, x2, y2 = parsing.enclose_points(points)
            bbox = [x1, y1, x2 - x1, y2 - y1]
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError(f"bbox is {reprlib.repr(bbox)}; expected [x, y, width, height]")
    x, y, width, height = (parsing.parse_number(value, "a bbox value") for value in bbox)
    attributes = fields.get("attributes")
    rotation = attributes.get("rotation") if isinstance(attributes, dict) else None
    area = parsing.parse_number(fields.get("area") or 0, "area")
    iscrowd, ignore = (parsing.parse_flag(fields.get(key), key) for key in ("iscrowd", "ignore"))
    attributes = _Attributes(parsing.parse_number(rotation or 0, "rotation"))
    box = x, y, width, height
    return _Annotation(image_id, category_id, box, area, iscrowd, attributes, ignore)


def _reject_conflicting_files(raw: RawSplit) -> None:
    """Report an error if two files of one split label the same image."""
    sources: dict[str, str] = {}
    for image in raw.images:
        if (
            image.path
            and (first_entry := sources.setdefault(image.path, image.source)) != image.source
        ):
            reason = f"{first_entry} labels {image.name} too; give the path of the file to use"
            raw.problems.add_error(image.source, reason)
            return
