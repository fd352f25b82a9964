"""Conversion of labels to the COCO format."""

from collections.abc import Iterable
from contextlib import redirect_stdout
from os.path import basename
from typing import Any

import numpy as np
from pycocotools.coco import COCO

from eyolox.data.dataset import ImageRecord, Split


def to_coco_box(
    image_id: int, category_id: int, box_xywh: list[float], area: float, **extra_fields: float
) -> dict[str, Any]:
    ids = {"image_id": image_id, "category_id": category_id}
    return {**ids, "bbox": box_xywh, "area": area, "iscrowd": 0, **extra_fields}


def make_coco_document(
    description: str,
    images: Iterable[ImageRecord],
    boxes: Iterable[dict[str, Any]],
    categories: Iterable[tuple[int, str]],
) -> dict[str, Any]:
    """Annotation ids start at 1, because COCOeval treats a match with id 0 as no match."""
    return {
        "info": {"description": description},
        "images": [
            {"id": i.id, "file_name": basename(i.path), "width": i.width, "height": i.height}
            for i in images
        ],
        "annotations": [{"id": id_, **box} for id_, box in enumerate(boxes, 1)],
        "categories": [{"id": category_id, "name": name} for category_id, name in categories],
    }


def to_coco(split: Split) -> dict[str, Any]:
    """A `difficult` box gets area -1: COCOeval ignores it, yet matches it by ordinary IoU."""
    columns = zip(
        [split.images[index].id for index in split.get_box_image_indices()],
        [split.category_ids[class_id] for class_id in split.class_ids],
        np.hstack([split.boxes_xyxy[:, :2], split.box_sizes_wh]).tolist(),
        np.where(split.difficult, -1.0, split.areas).tolist(),
        split.crowd.tolist(),
        strict=True,
    )
    boxes = (to_coco_box(*row[:4], iscrowd=int(row[4])) for row in columns)
    categories = zip(split.category_ids, split.classes, strict=True)
    return make_coco_document(split.name, split.images, boxes, categories)


def build_coco_api(split: Split) -> COCO:
    api = COCO()
    api.dataset = to_coco(split)
    with redirect_stdout(None):
        api.createIndex()
    return api
