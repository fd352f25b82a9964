"""Conversion between a split's predictions and the COCO results format."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from eyolox.data.dataset import Split
from eyolox.data.metrics.coco_ap import Results

# For each image, rows of x1, y1, x2, y2, score, class.
Predictions = list[NDArray[np.float64]]
SCORE_COLUMN, CLASS_COLUMN = 4, 5


def to_results(split: Split, predictions: Predictions) -> Results:
    return [
        {
            "image_id": image.id,
            "category_id": split.category_ids[int(class_id)],
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": score,
        }
        for image, rows in zip(split.images, predictions, strict=True)
        for x1, y1, x2, y2, score, class_id in rows.tolist()
    ]


def from_results(split: Split, results: Results) -> Predictions:
    class_ids = {category: index for index, category in enumerate(split.category_ids)}
    rows: dict[int, list[list[float]]] = {image.id: [] for image in split.images}
    for result in results:
        x, y, width, height = result["bbox"]
        class_id = class_ids[result["category_id"]]
        rows[result["image_id"]].append([x, y, x + width, y + height, result["score"], class_id])
    return [np.array(detections, np.float64).reshape(-1, 6) for detections in rows.values()]


def restore_source_ids(split: Split, results: Results) -> Results:
    """Return `results` with the label file's image and category ids, which may be strings."""
    image_ids = {i.id: i.source_id for i in split.images if i.source_id is not None}
    id_maps: dict[str, Any] = {"image_id": image_ids, "category_id": split.source_category_ids}
    return [r | {key: ids.get(r[key], r[key]) for key, ids in id_maps.items()} for r in results]
