"""LabelMe JSON, which X-AnyLabeling also writes: a file for each image."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from eyolox.data.box_usage import REJECTED
from eyolox.data.context import ReadContext
from eyolox.data.formats import parsing
from eyolox.data.formats import per_image_annotations as per_image
from eyolox.data.formats.per_image_annotations import RECORD_FORMAT, Document
from eyolox.data.names import format_list, normalize_class_name
from eyolox.data.problems import LabelError
from eyolox.data.validation import RawSplit

SUFFIX = ".json"
MAX_BYTES = 1024 * parsing.MIB  # a file may embed its image
_ZERO_AREA_SHAPES = ("point", "points", "line", "linestrip")
_RESERVED_LABELS = ("__ignore__", "_background_")
_EMBEDDED_IMAGE_HINT = (
    "; the image embedded in imageData is not read, so copy the image files beside the labels, or "
    "decode imageData from base64 into imagePath"
)


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    difficult: bool | None = None


def is_label_file(path: str) -> bool:
    return bool(re.search(r'"shapes"\s*:\s*\[|"imageData"\s*:', parsing.peek_text(path, 1 << 16)))


def find_labels(context: ReadContext) -> list[str]:
    return per_image.find_documents(context.index, SUFFIX, is_label_file)


def read_splits(context: ReadContext, label_paths: Sequence[str]) -> list[RawSplit]:
    documents, skipped_counts, problems = {}, Counter[str](), context.problems
    for path in label_paths:
        documents[path] = document = Document(context.finder, path, prefers_filename=True)
        try:
            with parsing.read_file(path, MAX_BYTES) as data:
                fields = json.loads(data)
        except json.JSONDecodeError as exc:
            document.problems.add_error(path, f"not valid JSON: {exc.msg}", f"line {exc.lineno}")
        except LabelError as error:
            document.problems.append(error.problem)
        else:
            if isinstance(fields, dict) and isinstance(fields.get("shapes"), list):
                document.filename = str(fields.get("imagePath") or "")
                size = fields.get("imageHeight"), fields.get("imageWidth")
                document.declared_hw = parsing.parse_size(*size)
                document.missing_image_hint = (
                    _EMBEDDED_IMAGE_HINT if fields.get("imageData") else ""
                )
                _add_shapes(document, fields["shapes"], skipped_counts)
            else:
                problems.add_warning(path, 'not read: it has no "shapes" list, as LabelMe writes')
                del documents[path]
    if counts := format_list(f"{count:,} {name}" for name, count in skipped_counts.items()):
        problems.add_warning(context.index.root, f"non-object shapes are left out: {counts}")
    return per_image.read_documents(context, documents)


def _add_shapes(document: Document, records: list[Any], skipped_counts: Counter[str]) -> None:
    """Polygons with the same `label` and `group_id` form one object, as in LabelMe."""
    objects: dict[tuple[str, object], list[tuple[int, _Shape]]] = defaultdict(list)
    for number, record in enumerate(records, 1):
        try:
            shape = msgspec.convert(record, _Shape, strict=False)
            if not (name := normalize_class_name(shape.label)):
                raise ValueError("the label is empty")
            if shape.shape_type in _ZERO_AREA_SHAPES:
                skipped_counts[str(shape.shape_type)] += 1
                document.dropped_counts["points and lines"] += 1
            elif len(shape.points) < 2:
                raise ValueError("a shape needs at least two points")
            elif name in _RESERVED_LABELS:
                skipped_counts[name] += 1
                document.dropped_counts[f"labelled {name}"] += 1
            else:
                is_grouped = shape.group_id is not None and shape.shape_type in (None, "polygon")
                objects[name, (shape.group_id,) if is_grouped else number].append((number, shape))
        except ValueError as error:
            document.problems.add_error(document.path, str(error), RECORD_FORMAT.format(number))
            document.dropped_counts[REJECTED] += 1
    for (name, _), shapes in objects.items():
        box = parsing.enclose_points([value for _, s in shapes for value in _get_coordinates(s)])
        document.dropped_counts["merged into their group's box"] += len(shapes) - 1
        document.objects.append((shapes[0][0], name, box, bool(shapes[0][1].difficult)))


def _get_coordinates(shape: _Shape) -> list[float]:
    if shape.shape_type == "circle":  # the centre, and a point on the circumference
        (x, y), radius = shape.points[0], math.dist(*shape.points[:2])
        return [x - radius, y - radius, x + radius, y + radius]
    return [value for point in shape.points for value in point]
