"""The text that `eyolox eval` prints."""

from collections.abc import Mapping
from typing import Any

from tabulate import tabulate

from eyolox.data.dataset import Split
from eyolox.data.duplicates import describe_leak
from eyolox.data.metrics.bootstrap import Bootstrap
from eyolox.data.metrics.coco_ap import CocoMetrics
from eyolox.data.metrics.thresholds import DEFAULT_CONF, OperatingPoint, ThresholdOptions

MIN_ADVICE_COST = 0.005
_ADVICE = {
    "localization": "Boxes are placed poorly. Check that the labels are tight and consistent, "
    "then train with a larger --size or more --epochs.",
    "classification": "Classes are confused. Find the pairs in confusion_matrix.png, then correct "
    "their labels, merge them, or add examples that tell them apart.",
    "duplicate": "Objects are detected twice. Lower --nms.",
    "background": "Background is detected as objects. Look for missing labels in "
    "worst_images.jpg, then add images of that background to the training set.",
    "both": "Boxes have the wrong class and are placed poorly. Train for more --epochs, or on "
    "more images.",
    "missed": "Objects are not found at any confidence. Add images like those in "
    "worst_images.jpg; if the objects are small, train with a larger --size or with --tile.",
}


def format_report(
    metrics: Mapping[str, Any],
    split: Split,
    coco: CocoMetrics,
    bootstrap: Bootstrap,
    curves: OperatingPoint,
    point: OperatingPoint,
    options: ThresholdOptions,
) -> str:
    classes = _format_classes(coco, metrics["class_metrics"], point.confidence)
    best_f1, threshold_lines = OperatingPoint(**metrics["best_f1"]), []
    if coco.per_class:
        threshold_lines.append(_format_point(f"Best F1 {best_f1.f1:.3f}", best_f1))
    if options.has_minimum or (coco.per_class and point != best_f1):
        requested_point = point if metrics["operating_point"] else None
        threshold_lines.append(_format_requested_point(requested_point, curves, options))
    if omitted_count := metrics["undeclared_detections"]:
        threshold_lines.append(
            f"That omits {omitted_count:,} detection(s) of classes that the dataset lacks."
        )
    if not coco.per_class:
        first_line = (
            f"The {split.name} split has no boxes, so it has no AP. At confidence "
            f"{point.confidence:.3f}, its {len(split):,} image(s) have "
            f"{point.false_positives_per_image:.2f} false positives each."
        )
        return "\n".join(
            [first_line, *threshold_lines, *["", classes] * bool(metrics["class_metrics"])]
        )
    voc_line = "VOC AP50 {VOC_AP50:.3f} (VOC 2007's 11 points: {VOC07_AP50:.3f})".format(**metrics)
    sections = (
        coco.format_summary(per_class=False) + voc_line,
        classes,
        _format_reliability(metrics, split, bootstrap),
        _format_errors(metrics["errors"], options.conf),
        "\n".join([f"With predict's NMS of {options.nms:g}:", *threshold_lines]),
    )
    return "\n\n".join(sections)


def _format_classes(coco: CocoMetrics, class_metrics: Mapping[str, Any], confidence: float) -> str:
    rows = [
        [
            name,
            row["boxes"],
            coco.per_class.get(name),
            coco.per_class_recall.get(name),
            row["detections"],
            row["precision"] if row["detections"] else None,
            row["recall"] if row["boxes"] else None,
        ]
        for name, row in class_metrics.items()
    ]
    header = ["class", "boxes", "AP", "AR", "detections", "precision", "recall"]
    formats: Any = {"floatfmt": ".3f", "intfmt": ",", "missingval": "-"}
    table = tabulate(rows, header, disable_numparse=[0] if rows else False, **formats)
    return f"{table}\nThe last three columns are at confidence {confidence:.3f} and IoU 0.5."


def _format_reliability(metrics: Mapping[str, Any], split: Split, bootstrap: Bootstrap) -> str:
    lower_bound, upper_bound = metrics["AP_interval"]
    lines = [
        f"AP {metrics['AP']:.3f}, with a 95% interval of {lower_bound:.3f} to {upper_bound:.3f} "
        f"from {len(split):,} image(s) in {bootstrap.group_count:,} group(s)."
    ]
    if bootstrap.has_subdivided_groups:
        lines.append("The images show very few scenes, so the interval holds only for those.")
    if leaked_count := metrics["near_copies"]:
        clean_ap = metrics["AP_without_near_copies"]
        lines.append(f"{describe_leak(leaked_count, split)}.")
        lines.append(
            "No other image has labels, so label a new scene to measure that."
            if clean_ap is None
            else f"On the other {len(split) - leaked_count:,}, AP is {clean_ap:.3f}."
        )
    if split.is_model_labelled:
        lines.append("The labels are a model's detections, so this AP is agreement, not accuracy.")
    return "\n".join(lines)


def _format_errors(costs: Mapping[str, float], conf: float) -> str:
    names = sorted(costs, key=costs.__getitem__, reverse=True)
    text = f"AP50 lost to errors: {', '.join(f'{name} {costs[name]:.3f}' for name in names)}"
    if names[0] == "missed" and conf > DEFAULT_CONF:
        return f"{text}\nBoxes below --conf {conf:g} count as missed. Omit it for advice."
    return f"{text}\n{_ADVICE[names[0]]}" if costs[names[0]] >= MIN_ADVICE_COST else text


def _format_point(title: str, point: OperatingPoint) -> str:
    return (
        f"{title} at confidence {point.confidence:.3f}: precision {point.precision:.3f}, recall "
        f"{point.recall:.3f}, {point.false_positives_per_image:.2f} false positives per image"
    )


def _format_requested_point(
    point: OperatingPoint | None, curves: OperatingPoint, options: ThresholdOptions
) -> str:
    minima = {"recall": options.min_recall, "precision": options.min_precision}
    goal = " and ".join(f"{name} of at least {x:g}" for name, x in minima.items() if x is not None)
    if point is not None:
        return _format_point(goal.capitalize() or f"F1 {point.f1:.3f}", point)
    return (
        f"No confidence from {curves.confidence[0]:g} up gives {goal}. The highest recall is "
        f"{curves.recall.max():.3f}, and the highest precision {curves.precision.max():.3f}."
    )
