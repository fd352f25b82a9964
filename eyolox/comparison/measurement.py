"""Evaluating the rows of a comparison on one set of images, and timing them."""

import statistics
import time
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from loguru import logger
from yolox.exp import Exp

from eyolox.checkpoints.checkpoint import read_checkpoint
from eyolox.comparison.rows import ComparisonRow, TrainedModel
from eyolox.comparison.runner import reject_edited_exp
from eyolox.data.dataset import Dataset, Split
from eyolox.data.fingerprints import TRAINING, SplitFingerprints
from eyolox.data.load import load_dataset
from eyolox.data.names import DataSource, resolve_data_paths, select_training_name
from eyolox.data.splits import reorder_classes
from eyolox.errors import OptionError
from eyolox.evaluation.api import create_evaluation_detector, evaluate_split
from eyolox.evaluation.exp_evaluation import ExpEvaluationOptions, evaluate_exp
from eyolox.evaluation.report import Report
from eyolox.exp.adapter import get_settings
from eyolox.exp.loader import apply_settings, open_exp
from eyolox.imaging.images import read_image
from eyolox.inference.detector import Detector
from eyolox.training.layers import get_saved_layer

TIMED_IMAGE_COUNT, TIMED_ROUND_COUNT = 5, 5


def measure_rows(
    rows: list[ComparisonRow], data: DataSource | None, split_name: str | None, **data_options: Any
) -> None:
    """`data` replaces what the runs trained on. The split is by default test, else validation."""
    for row in rows:
        row.detector = Detector(row.models[0].path, _build_custom_exp(row.models[0]))
    # A network with custom layers takes only inputs of its full size, and padding changes AP.
    is_dynamic = all(row.detector.engine.supports_dynamic_shapes for row in rows)
    split = _load_split(rows, data, split_name, data_options)
    for row in rows:
        row.detector.engine.supports_dynamic_shapes = is_dynamic
        for model in row.models:
            logger.info(f"Evaluating {model.path}")
            if split is None:
                row.reports.append(_evaluate_with_exp(model, data, split_name))
            else:
                detector = create_evaluation_detector(
                    model.path, [split], model=_build_custom_exp(model)
                )
                detector.engine.supports_dynamic_shapes = is_dynamic
                row.reports.append(
                    evaluate_split(detector, reorder_classes(split, detector.class_names))
                )
    if len({tuple(report.split.paths) for row in rows for report in row.reports}) > 1:
        raise OptionError("These runs have different test images. Choose one set with --data.")
    _measure_fps(rows)


def _load_split(
    rows: list[ComparisonRow],
    data: DataSource | None,
    split_name: str | None,
    options: dict[str, Any],
) -> Split | None:
    """Return None if the runs' Exps have the data."""
    runs = [metadata for row in rows if (metadata := row.models[0].metadata)]
    if len(runs) == len(rows) and any(
        run.exp_settings.get("val_sets") or not (data or run.options.data) for run in runs
    ):
        return None
    if data is None:
        sources = {(run.options.data, run.options.format): run.options for run in runs}
        if len(sources) != 1 or (data := (run_options := sources.popitem()[1]).data) is None:
            raise OptionError("These models share no dataset. Choose one with --data.")
        options = {"format": run_options.format, "skip_bad": run_options.skip_bad}
    dataset = load_dataset(data, splits=[split_name or "test"], **options)
    split = _select_unseen_images(dataset, split_name, [r.detector.info.fingerprints for r in rows])
    if not split.count_objects_per_class().any():
        raise OptionError(
            f"The {split.name} split of {dataset.root} has no labelled image that none of these "
            "models has trained on. Choose another --split, or new images with --data."
        )
    return split


def _select_unseen_images(
    dataset: Dataset, split_name: str | None, records: list[SplitFingerprints]
) -> Split:
    if split_name in (None, "val") and (split_name or "test") not in dataset.splits:
        split = dataset.splits.get("val") or dataset.splits[select_training_name(dataset.splits)]
    else:
        split = dataset.split(split_name or "test")
    is_shared_training = bool(split.training_paths) and len({r.trained_on for r in records}) == 1
    if split_name == "train" or is_shared_training:
        return split
    is_trained = np.any([record.find_split_ids(split) == TRAINING for record in records], 0)
    if not is_trained.any():
        return split
    logger.info(f"Evaluating on the {np.sum(~is_trained):,} images that no model has trained on")
    training_paths = (*split.training_paths, *compress(split.paths, is_trained))
    name = "val" if split.name == "train" else split.name
    return replace(
        split.select_subset(np.flatnonzero(~is_trained), name), training_paths=training_paths
    )


def _build_custom_exp(model: TrainedModel) -> Exp | None:
    """Return None where the file records its layers."""
    if (metadata := model.metadata) is None or read_checkpoint(model.path).architecture:
        return None
    reject_edited_exp(model.path.parent, metadata)
    options = metadata.options
    exp = open_exp(options.model_spec, options.data)
    apply_settings(exp, get_saved_layer(options, options.model_spec, get_settings(exp), metadata))
    return exp


def _evaluate_with_exp(
    model: TrainedModel, data: DataSource | None, split_name: str | None
) -> Report:
    metadata: Any = model.metadata
    reject_edited_exp(model.path.parent, metadata)
    names = "exp_file", "model", "overrides", "skip_bad"
    job = ExpEvaluationOptions(
        **{name: getattr(metadata.options, name) for name in names},
        data=resolve_data_paths(data) if data else metadata.options.data,
        checkpoint=str(model.path),
        size=tuple(metadata.exp_settings["test_size"]),
        split=split_name,
    )
    if not isinstance(report := evaluate_exp(job), Report):
        raise OptionError(f"{metadata.options.exp_file} has a custom evaluator. Give --data DIR.")
    return report


def _measure_fps(rows: list[ComparisonRow]) -> None:
    """Measure FPS at batch size 1. The models are interleaved, so load affects them equally."""
    records = rows[0].reports[0].split.images[:TIMED_IMAGE_COUNT]
    images = [read_image(record.path) for record in records]
    durations: list[list[float]] = [[] for _ in rows]
    for _ in range(1 + TIMED_ROUND_COUNT):
        for row, seconds in zip(rows, durations, strict=True):
            start_time = time.perf_counter()
            for image in images:
                row.detector(image)
            seconds.append(time.perf_counter() - start_time)
            row.detector.engine.wait_for_compilation()
    for row, seconds in zip(rows, durations, strict=True):
        row.fps = len(images) / statistics.median(seconds[1:])
