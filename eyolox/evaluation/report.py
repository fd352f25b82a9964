"""The result of an evaluation, as text, as a dictionary and as files."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from loguru import logger
from numpy.typing import NDArray

from eyolox.data.coco_export import to_coco
from eyolox.data.dataset import Split
from eyolox.data.duplicates import find_leaked_images
from eyolox.data.fingerprints import SplitFingerprints
from eyolox.data.metrics import thresholds
from eyolox.data.metrics.bootstrap import Bootstrap
from eyolox.data.metrics.coco_ap import (
    IOU_THRESHOLDS,
    CocoMetrics,
    compute_coco_metrics,
    write_results,
)
from eyolox.data.metrics.matching import match_detections
from eyolox.data.metrics.predictions import (
    CLASS_COLUMN,
    SCORE_COLUMN,
    Predictions,
    restore_source_ids,
    to_results,
)
from eyolox.data.metrics.thresholds import OperatingPoint, ThresholdOptions
from eyolox.data.metrics.tide import compute_error_costs
from eyolox.data.metrics.voc_ap import compute_voc_ap
from eyolox.errors import OptionError
from eyolox.evaluation import error_analysis, summary
from eyolox.evaluation.visualization import make_error_grid
from eyolox.filesystem import (
    escape_surrogates,
    iter_numbered_paths,
    write_atomically,
)
from eyolox.imaging.fonts import get_display_name
from eyolox.imaging.images import write_image
from eyolox.outputs import claim_first_unused, claim_named_file, starts_with

WORST_IMAGE_COUNT = 9
_FILE_NAMES = ["metrics.json", "confusion_matrix.csv", "confusion_matrix.png"]
_FILE_NAMES += ["precision_recall.png", "thresholds.png", "worst_images.jpg"]
_RESULTS_PREFIXES = b"[]", b'[{"image_id"'
_DEFAULT_OPTIONS, _NO_FINGERPRINTS = ThresholdOptions(), SplitFingerprints()


@dataclass(frozen=True)
class EvaluationResult:
    """What every evaluator returns. `result["AP"]` reads an entry of `as_dict()`."""

    metrics: dict[str, Any]
    text: str

    def __getitem__(self, name: str) -> Any:
        return self.metrics[name]

    def __repr__(self) -> str:
        return self.text

    @property
    def report(self) -> Report | None:
        """None if the evaluator exposes no detections, as custom ones and upstream's VOC one."""
        return self if isinstance(self, Report) else None

    def as_dict(self) -> dict[str, Any]:
        return deepcopy(self.metrics)

    def save_results(self, path: str | Path) -> None:
        """Write the detections in COCO's results format."""
        with _claim_results_file(path := Path(path).resolve()):
            self._write_results(path)

    def save(self, out: str | Path) -> Path:
        """Write the metrics and any plots. Return `out`, or `out_2`, … if it has such files."""
        with _claim_report_directory(Path(out)) as directory:
            self._write_files(directory)
        return directory

    def _write_results(self, path: Path) -> None:
        raise OptionError(
            f"Cannot write {path}: this Exp's evaluator gives no COCO results. Add --data DIR."
        )

    def _write_files(self, directory: Path) -> None:
        text = json.dumps(self.metrics, indent=2, ensure_ascii=False)
        with write_atomically(directory / "metrics.json") as temporary_path:
            temporary_path.write_text(escape_surrogates(text), "utf-8")


@dataclass(frozen=True, repr=False)
class Report(EvaluationResult):
    """A result with the detections and their error analysis."""

    split: Split
    predictions: Predictions
    coco: CocoMetrics
    bootstrap: Bootstrap
    resampled_aps: NDArray[np.float64]
    best_f1: OperatingPoint
    operating_point: OperatingPoint  # of the errors below: the requested one, or else `best_f1`
    curves: OperatingPoint
    confusion_matrix: NDArray[np.int64]
    worst_images: list[error_analysis.ImageErrors]

    def _write_results(self, path: Path) -> None:
        write_results(
            restore_source_ids(self.split, to_results(self.split, self.predictions)), path
        )

    def _write_files(self, directory: Path) -> None:
        from eyolox.evaluation.plots import (
            plot_confusion_matrix,
            plot_precision_recall,
            plot_thresholds,
        )

        super()._write_files(directory)
        matrix, names = self.confusion_matrix, [*self.split.classes, "background"]
        rows = ([name, *row] for name, row in zip(names, matrix.tolist(), strict=True))
        write_table(directory / "confusion_matrix.csv", [["labelled \\ detected", *names], *rows])
        title = f"Confidence {self.operating_point.confidence:.2f}, IoU 0.5"
        labels = {name: get_display_name(name, i) for i, name in enumerate(self.split.classes)}
        plot_confusion_matrix(matrix, [*labels.values()], title, directory / "confusion_matrix.png")
        curves = {labels[name]: curve for name, curve in self.coco.precision_at_50.items()}
        plot_precision_recall(curves, len(labels), directory / "precision_recall.png")
        plot_thresholds(self.curves, self.operating_point, directory / "thresholds.png")
        if self.worst_images:
            write_image(
                directory / "worst_images.jpg", make_error_grid(self.split, self.worst_images)
            )


@contextmanager
def claim_outputs(
    out: str | Path | None, results_path: str | Path | None
) -> Iterator[Callable[[EvaluationResult], None]]:
    """Yield a function that saves a result, so that an unusable path fails before evaluation."""
    with ExitStack() as stack:
        if results_path is not None:
            stack.enter_context(_claim_results_file(results_path := Path(results_path).resolve()))
        directory = None if out is None else stack.enter_context(_claim_report_directory(Path(out)))

        def save_result(result: EvaluationResult) -> None:
            if results_path is not None:
                result._write_results(Path(results_path))
            if directory is not None:
                result._write_files(directory)
                logger.info(f"Results are in {directory}")

        yield save_result


def _claim_report_directory(out: Path) -> AbstractContextManager[Path]:
    candidates = iter_numbered_paths(out := out.expanduser().resolve())
    if out == Path.cwd() or out.is_mount():  # its siblings are not the user's to fill
        candidates = chain([out], iter_numbered_paths(out / "eval"))
    return claim_first_unused(candidates, lambda path: [path / name for name in _FILE_NAMES])


def _claim_results_file(path: Path) -> AbstractContextManager[None]:
    """Only earlier results are replaced, which protects every input under any of its names."""
    if path.is_file() and path.stat().st_size and not starts_with(path, _RESULTS_PREFIXES):
        raise OptionError(
            f"{path} exists and is not a file of detections, so it is not replaced. Give "
            "--save-json another path."
        )
    return claim_named_file(path)


def build_report(
    split: Split,
    predictions: Predictions,
    options: ThresholdOptions = _DEFAULT_OPTIONS,
    fingerprints: SplitFingerprints = _NO_FINGERPRINTS,
    coco: CocoMetrics | None = None,
    timing_text: str = "",
) -> Report:
    """An evaluator that has computed the COCO metrics passes them as `coco`."""
    coco = coco or compute_split_metrics(split, predictions)
    matches = match_detections(split, predictions, IOU_THRESHOLDS)
    bootstrap, has_labels = Bootstrap.from_split(split), bool(coco.per_class)
    resampled_aps = bootstrap.resample_ap(split, matches)
    is_leaked = find_leaked_images(split, fingerprints)

    deployed_matches = thresholds.match_as_deployed(split, predictions, options.nms)
    curves = thresholds.compute_curves(split, deployed_matches, options.conf)
    best_f1 = thresholds.select_best_f1(curves)
    requested_point = _select_operating_point(curves, options)
    default_point = curves.select_point(abs(curves.confidence - options.default_conf).argmin())
    if not has_labels and options.conf <= thresholds.DEFAULT_CONF and requested_point:
        requested_point = default_point
    point = requested_point or (best_f1 if has_labels else default_point)
    deployed_matches = deployed_matches.select_subset(deployed_matches.scores > point.confidence)
    images = error_analysis.find_errors(split, deployed_matches)
    ranked_images = sorted(images, key=lambda image: -image.error_count)
    worst_images = [image for image in ranked_images[:WORST_IMAGE_COUNT] if image.error_count]

    ap, voc_ap = coco.values["AP"], compute_voc_ap(split, predictions)
    metrics: dict[str, Any] = {
        **coco.values,
        "AP_interval": [*bootstrap.compute_interval(ap, resampled_aps)] if has_labels else None,
        "near_copies": int(is_leaked.sum()),
        "AP_without_near_copies": _compute_clean_ap(split, predictions, is_leaked, ap),
        "model_labelled": split.is_model_labelled,
        "per_class": coco.per_class,
        "max_detections": coco.max_detections,
        "VOC_AP50": voc_ap.all_points,
        "VOC07_AP50": voc_ap.eleven_points,
        "errors": compute_error_costs(split, matches) if has_labels else None,
        "best_f1": asdict(best_f1),
        "operating_point": requested_point and asdict(requested_point),
        "class_metrics": error_analysis.compute_class_metrics(split, deployed_matches),
        "undeclared_detections": _count_undeclared(split, predictions, point.confidence),
        "split": split.name,
        "images": len(split),
        "worst_images": [split.images[image.index].path for image in worst_images],
    }
    text = timing_text + summary.format_report(
        metrics, split, coco, bootstrap, curves, point, options
    )
    matrix = error_analysis.compute_confusion_matrix(split, images)
    analysis = best_f1, point, curves, matrix, worst_images
    return Report(metrics, text, split, predictions, coco, bootstrap, resampled_aps, *analysis)


def _count_undeclared(split: Split, predictions: Predictions, confidence: float) -> int:
    detections = np.concatenate(predictions)
    class_ids = detections[detections[:, SCORE_COLUMN] > confidence, CLASS_COLUMN].astype(int)
    return int(np.sum(~split.declared_class_mask[class_ids]))


def compute_split_metrics(split: Split, predictions: Predictions) -> CocoMetrics:
    return compute_coco_metrics(to_coco(split), to_results(split, predictions))


def _compute_clean_ap(
    split: Split, predictions: Predictions, is_leaked: NDArray[np.bool_], ap: float
) -> float | None:
    """Return the AP without the leaked images, or None if the others have no labels."""
    if is_leaked.any():
        indices = np.flatnonzero(~is_leaked)
        subset = split.select_subset(indices, split.name), [predictions[i] for i in indices]
        ap = compute_split_metrics(*subset).values["AP"] if len(indices) else -1
    return ap if ap >= 0 else None


def _select_operating_point(
    curves: OperatingPoint, options: ThresholdOptions
) -> OperatingPoint | None:
    """A `conf` up to the default only sets how many boxes AP sees, and is not for deployment."""
    if not options.has_minimum and options.conf > thresholds.DEFAULT_CONF:
        return curves.select_point(0)
    return thresholds.select_threshold(curves, options.min_recall, options.min_precision)


def write_table(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Write a CSV file for spreadsheets: UTF-8 with a BOM, and with formulas escaped."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        csv.writer(file).writerows(map(_escape_cell, row) for row in rows)


def _escape_cell(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@"))
    return escape_surrogates(f"'{cell}" if is_formula else cell)
