"""COCO's AP and AR, for all evaluations. The results equal those of pycocotools."""

import json
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from numpy.typing import NDArray
from tabulate import tabulate

from eyolox.data.dataset import Split
from eyolox.filesystem import write_atomically

COCO_MAX_DETECTIONS = 100
IOU_THRESHOLDS = tuple(np.linspace(0.5, 0.95, 10))
_RECALL_POINTS = np.linspace(0, 1, 101)

Results = list[dict[str, Any]]  # COCO's results format


@dataclass(frozen=True)
class CocoMetrics:
    """A metric is -1 if no label is in its range, as in pycocotools."""

    values: dict[str, float]
    per_class: dict[str, float]  # AP, of the classes that have labels
    per_class_recall: dict[str, float]
    precision_at_50: dict[str, NDArray[np.float64]]  # at recall 0, 0.01, …, 1
    max_detections: int

    def format_summary(self, per_class: bool = True) -> str:
        text = "".join(
            f" Average {'Precision  (AP)' if name[1] == 'P' else 'Recall     (AR)'} @[ "
            f"IoU={iou:<9} | area={area:>6} | maxDets={limit or self.max_detections:>3} ] = "
            f"{self.values[name]:.3f}\n"
            for name, (iou, area, limit) in _METRICS.items()
        )
        if self.max_detections > COCO_MAX_DETECTIONS:
            text += (
                f"An image has more than {COCO_MAX_DETECTIONS} objects, so up to "
                f"{self.max_detections} detections of a class count in each.\n"
            )
        if per_class:
            recalls = self.per_class_recall
            rows = [(n, f"{ap:.3f}", f"{recalls[n]:.3f}") for n, ap in self.per_class.items()]
            text += f"\n{tabulate(rows, ['class', 'AP', 'AR'], disable_numparse=True)}\n"
        return text


_ALL_IOUS = "0.50:0.95"
_IOU_ROWS = {_ALL_IOUS: slice(None), "0.50": slice(0, 1), "0.75": slice(5, 6)}
_AREAS = ("all", "small", "medium", "large")
_DETECTION_LIMITS = (1, 10, None)
_METRICS = {
    "AP": (_ALL_IOUS, "all", None),
    "AP50": ("0.50", "all", None),
    "AP75": ("0.75", "all", None),
    **{f"AP{area[0]}": (_ALL_IOUS, area, None) for area in _AREAS[1:]},
    **{f"AR{n or COCO_MAX_DETECTIONS}": (_ALL_IOUS, "all", n) for n in _DETECTION_LIMITS},
    **{f"AR{area[0]}": (_ALL_IOUS, area, None) for area in _AREAS[1:]},
}


def get_metric_detection_limit(max_object_count: int) -> int:
    """Return COCO's 100 or, for more objects in an image, a limit with a 50% margin."""
    if max_object_count <= COCO_MAX_DETECTIONS:
        return COCO_MAX_DETECTIONS
    return 100 * math.ceil(1.5 * max_object_count / 100)


def get_max_detections(splits: Iterable[Split]) -> int:
    """Return the detector's limit for an image. It exceeds COCO's, which applies to each class."""
    max_object_count = max(int(np.diff(split.offsets).max()) for split in splits)
    return max(1000, 2 * get_metric_detection_limit(max_object_count))


def compute_coco_metrics(ground_truth: dict[str, Any], results: Results) -> CocoMetrics:
    labels = ground_truth["annotations"]
    counts = Counter(label["image_id"] for label in labels if not label.get("iscrowd"))
    max_detections = get_metric_detection_limit(max(counts.values(), default=0))
    detections = [
        {**result, "id": id_, "iscrowd": 0, "area": result["bbox"][2] * result["bbox"][3]}
        for id_, result in enumerate(results, 1)
    ]
    evaluator = COCOeval_faster(
        COCO({**ground_truth, "annotations": [dict(label) for label in labels]}),
        COCO({**ground_truth, "annotations": detections}),
        "bbox",
    )
    evaluator.params.maxDets = [1, 10, max_detections]
    evaluator.evaluate()
    evaluator.accumulate()
    precision = evaluator.eval["precision"]  # (IoU, recall, class, area, limit)
    recall = evaluator.eval["recall"]  # (IoU, class, area, limit)

    metrics = {}
    for name, (iou, area, limit) in _METRICS.items():
        array_index = _IOU_ROWS[iou], ..., _AREAS.index(area), _DETECTION_LIMITS.index(limit)
        metrics[name] = _compute_mean((precision if name[1] == "P" else recall)[array_index])
    categories = sorted(ground_truth["categories"], key=lambda category: category["id"])
    columns = {c["name"]: i for i, c in enumerate(categories) if recall[0, i, 0, -1] > -1}
    return CocoMetrics(
        metrics,
        {name: _compute_mean(precision[:, :, i, 0, -1]) for name, i in columns.items()},
        {name: _compute_mean(recall[:, column, 0, -1]) for name, column in columns.items()},
        {name: precision[0, :, column, 0, -1] for name, column in columns.items()},
        max_detections,
    )


def integrate_precision(true_counts: Any, detection_counts: Any, label_counts: Any) -> Any:
    """Return COCO's 101-point AP from the cumulative counts at each true positive (last axis)."""
    precision = true_counts / np.maximum(detection_counts, 1)
    envelope = np.maximum.accumulate(precision[..., ::-1], -1)[..., ::-1]
    recall = true_counts / np.maximum(label_counts, 1)[..., None]
    point_counts = np.diff(_RECALL_POINTS.searchsorted(recall, "right"), prepend=0)
    return (envelope * point_counts).sum(-1) / len(_RECALL_POINTS)


def write_results(results: Results, path: str | Path) -> None:
    with write_atomically(Path(path)) as temporary_path:
        temporary_path.write_text(json.dumps(results), "utf-8")


def _compute_mean(values: NDArray[np.float64]) -> float:
    valid_values = values[values > -1]
    return float(valid_values.mean()) if valid_values.size else -1.0
