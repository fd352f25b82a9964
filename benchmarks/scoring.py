"""AP from the detections of 5,000 images, against pycocotools."""

from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import numpy as np

from benchmarks.timing import BenchmarkRow, Task, measure_median_seconds

# As for YOLOX-s on COCO val2017.
IMAGE_COUNT, LABEL_COUNT, DETECTION_COUNT, CLASS_COUNT = 5000, 36_000, 300_000, 80


def generate_labels_and_results() -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Detections are jittered copies of the labels, a third of them with another class."""
    rng = np.random.default_rng(0)
    image_ids = rng.integers(IMAGE_COUNT, size=LABEL_COUNT)
    boxes = rng.uniform(4, 300, (LABEL_COUNT, 4))
    classes = (image_ids + rng.integers(4, size=LABEL_COUNT)) % CLASS_COUNT
    labels = [
        {"id": i + 1, "image_id": int(image_ids[i]), "category_id": int(classes[i]), "iscrowd": 0}
        | {"bbox": box, "area": box[2] * box[3]}
        for i, box in enumerate(boxes.tolist())
    ]
    label_indices = rng.integers(LABEL_COUNT, size=DETECTION_COUNT)
    jittered_boxes = boxes[label_indices] * rng.uniform(0.8, 1.2, (DETECTION_COUNT, 4))
    class_offsets = rng.choice([0, 0, 0, 0, 9, 17], DETECTION_COUNT)
    class_ids = (classes[label_indices] + class_offsets) % CLASS_COUNT
    columns = image_ids[label_indices], class_ids, jittered_boxes, rng.random(DETECTION_COUNT)
    results = [
        dict(zip(("image_id", "category_id", "bbox", "score"), row, strict=True))
        for row in zip(*(column.tolist() for column in columns), strict=True)
    ]
    return {
        "info": {},
        "images": [{"id": id_} for id_ in range(IMAGE_COUNT)],
        "categories": [{"id": id_, "name": str(id_)} for id_ in range(CLASS_COUNT)],
        "annotations": labels,
    }, results


def create_eyolox_task() -> Task:
    from eyolox.data.metrics.coco_ap import compute_coco_metrics

    return partial(compute_coco_metrics, *generate_labels_and_results())


def create_pycocotools_task() -> Task:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    labels, results = generate_labels_and_results()

    def compute_metrics() -> None:
        with redirect_stdout(None):
            ground_truth = COCO()
            ground_truth.dataset = labels
            ground_truth.createIndex()
            evaluator = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
            evaluator.evaluate()
            evaluator.accumulate()
            evaluator.summarize()

    return compute_metrics


def measure_rows() -> Iterator[BenchmarkRow]:
    peer_seconds, eyolox_seconds = measure_median_seconds(
        {"peer": create_pycocotools_task, "ours": create_eyolox_task},
        round_count=1,
        warm_up_count=0,
    ).values()
    yield BenchmarkRow(
        "AP from 5,000 images' detections", "pycocotools", peer_seconds, eyolox_seconds
    )
