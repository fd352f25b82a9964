"""`eyolox.evaluate`: selecting the evaluator, and evaluating with `Detector`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

import cv2
import numpy as np
from loguru import logger
from tqdm import tqdm

from eyolox import upstream
from eyolox.checkpoints.resolve import ModelFile
from eyolox.concurrency import prefetch_map
from eyolox.data.dataset import ImageRecord, Split
from eyolox.data.load import load_dataset
from eyolox.data.metrics.coco_ap import get_max_detections
from eyolox.data.metrics.predictions import Predictions
from eyolox.data.metrics.thresholds import DEFAULT_CONF, DEFAULT_NMS, ThresholdOptions
from eyolox.data.names import DataSource, resolve_data_paths
from eyolox.data.splits import reorder_classes, select_evaluation_split
from eyolox.devices import parse_device
from eyolox.distributed.options import LaunchOptions, validate_options
from eyolox.distributed.torchrun import (
    is_main_launch_process,
    is_multiprocess_launch,
    validate_launch,
)
from eyolox.errors import OptionError
from eyolox.evaluation.checkpoint_selection import select_checkpoint
from eyolox.evaluation.report import EvaluationResult, Report, build_report, claim_outputs
from eyolox.imaging.images import read_image
from eyolox.inference.detector import Detector
from eyolox.inference.metadata import is_export
from eyolox.upstream.overrides import format_overrides

_LAUNCH_OPTIONS = set(LaunchOptions.__struct_fields__)
_EXP_OPTIONS = ("overrides", "legacy", "test", "speed")
_EXP_FEATURES = "KEY VALUE, several processes, --legacy, --test and --speed"
_DETECTOR_OPTIONS = {"model", "precision", "max_detections", "classes", "agnostic_nms"}


@overload
def evaluate(
    path: ModelFile,
    data: DataSource,
    *,
    model_name: None = None,
    exp_file: None = None,
    **options: Any,
) -> Report: ...


@overload
def evaluate(
    path: ModelFile = None, data: DataSource | None = None, **options: Any
) -> EvaluationResult: ...


def evaluate(path: ModelFile = None, data: DataSource | None = None, **options: Any) -> Any:
    """Evaluate the checkpoint or export at `path` on `data`, or on the data of an Exp.

    The options are the flags of `eyolox eval`, with `model_name` for -n, `exp_file` for -f and a
    dict of `overrides`. On `Detector`, they include that class's arguments, such as `model`.
    """
    output_paths = options.pop("out", None), options.pop("save_json", None)
    device = parse_device(options.pop("device", None))
    launch_options = {key: options.pop(key) for key in _LAUNCH_OPTIONS & options.keys()}
    exp_options = {key: value for key in _EXP_OPTIONS if (value := options.pop(key, None))}
    has_exp = options.get("exp_file") or options.get("model_name")
    is_job = has_exp or launch_options  # any other call is local, even in a script under torchrun
    launch = validate_options(launch_options, LaunchOptions)
    process_count = (launch.devices or len(device.indices) or 1) * launch.num_machines
    requires_exp = exp_options or process_count > 1 or (is_job and is_multiprocess_launch())
    requires_detector = options.get("tile") or is_export(Path(path or ""))
    if data is None and (requires_detector or not has_exp):
        raise OptionError("Add --data DIR. Only an Exp's evaluator (-f, -n) has default data.")
    if requires_exp and requires_detector:
        raise OptionError(f"{_EXP_FEATURES} don't work with --tile or an export. Omit them.")
    if requires_exp and not has_exp:
        raise OptionError(f"{_EXP_FEATURES} need -n or -f (model_name= or exp_file= in Python).")

    is_main = not is_job or is_main_launch_process(launch)
    with claim_outputs(*(output_paths if is_main else (None, None))) as save_result:
        if data is None or requires_exp or (options.get("exp_file") and not requires_detector):
            options["device"] = device.option_value
            options |= launch_options | exp_options
            result = _evaluate_with_exp(
                checkpoint=path, data=data and resolve_data_paths(data), **options
            )
        else:
            if is_job:
                validate_launch(launch)
            options["device"] = f"cuda:{device.indices[0]}" if device.indices else device.type
            result = _evaluate_with_detector(path, data, **options)
        save_result(result)
    return result


def _evaluate_with_exp(model_name: str | None = None, **options: Any) -> EvaluationResult:
    if invalid_names := [name for name in _DETECTOR_OPTIONS if options.get(name) is not None]:
        raise OptionError(f"Omit {min(invalid_names)}=: an Exp's evaluator does not take it.")
    upstream.require_torch("An Exp's evaluator")
    upstream.activate()
    from eyolox.evaluation.exp_evaluation import ExpEvaluationOptions, evaluate_exp

    if isinstance(options.get("overrides"), Mapping):
        options["overrides"] = format_overrides(options["overrides"])
    options = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
    return evaluate_exp(validate_options(options | {"model": model_name}, ExpEvaluationOptions))


def _evaluate_with_detector(
    path: ModelFile,
    data: DataSource,
    *,
    model_name: str | None = None,
    exp_file: str | None = None,
    experiment_name: str | None = None,
    split: str | None = None,
    format: str | None = None,
    skip_bad: bool = False,
    min_recall: float | None = None,
    min_precision: float | None = None,
    **options: Any,
) -> Report:
    for name, flag in (("batch_size", "-b"), ("seed", "--seed")):
        if (value := options.pop(name, None)) is not None:
            raise OptionError(f"Omit {flag} {value} ({name}=): only an Exp's evaluator takes it.")
    if options.pop("fuse", False):
        logger.info("--fuse always applies on Detector.")
    if options.pop("fp16", False):
        options.setdefault("precision", None)
    threshold_options = ThresholdOptions(min_recall=min_recall, min_precision=min_precision)
    options["model"] = options.get("model") or exp_file or model_name
    output_directory, exp_name = "YOLOX_outputs", (model_name or "").lower().replace("-", "_")
    if exp_file and path is None:
        upstream.activate()
        from eyolox.exp.loader import load_exp

        exp, model_name = load_exp(exp_file, None), None
        output_directory, exp_name = exp.output_dir, exp.exp_name
    if path or experiment_name or exp_name:  # otherwise, `Detector` applies its default
        run_directory = Path(output_directory, experiment_name or exp_name)
        path = select_checkpoint(path, run_directory, model_name, data)
    dataset = load_dataset(data, format=format, skip_bad=skip_bad, splits=[split or "val"])
    detector = create_evaluation_detector(path, dataset.splits.values(), **options)
    threshold_options = replace(
        threshold_options,
        nms=options.get("nms", detector.info.nms),
        default_conf=detector.info.conf,
    )
    images = select_evaluation_split(dataset, split, detector.info.fingerprints)
    return evaluate_split(
        detector, reorder_classes(images, detector.class_names), threshold_options
    )


def create_evaluation_detector(
    path: ModelFile, splits: Iterable[Split], **options: Any
) -> Detector:
    """Return an fp32 `Detector` with YOLOX's thresholds and `max_detections` for `splits`."""
    defaults: Any = {"conf": DEFAULT_CONF, "nms": DEFAULT_NMS, "precision": "fp32"}
    return Detector(path, **defaults | {"max_detections": get_max_detections(splits)} | options)


def evaluate_split(
    detector: Detector, split: Split, options: ThresholdOptions | None = None
) -> Report:
    """`split` must have the detector's classes, in the same order."""
    options = replace(options or ThresholdOptions(), conf=detector.conf)
    return build_report(split, detect_split(detector, split), options, detector.info.fingerprints)


def detect_split(detector: Detector, split: Split, upside_down: bool = False) -> Predictions:
    """With `upside_down`, the model sees each image rotated by 180°. Boxes are rotated back."""
    # With tiles, the detector's `max_detections` limits each tile, and not the image.
    max_count = get_max_detections([split]) if detector.tile_scales else None

    def detect_image(record: ImageRecord) -> np.ndarray:
        image: Any = record.path
        if upside_down or not record.apply_exif:
            image = read_image(record.path, apply_exif=record.apply_exif)
        boxes: Any = detector(cv2.rotate(image, cv2.ROTATE_180) if upside_down else image)
        rows = np.column_stack([boxes.xyxy, boxes.confidence, boxes.class_id])
        if upside_down:
            rows[:, :4] = (record.width, record.height) * 2 - rows[:, [2, 3, 0, 1]]
        return rows[:max_count].astype(float)

    # An engine is slower on an input whose shape differs from the previous one.
    order = np.argsort([image.height / image.width for image in split.images], kind="stable")
    results = prefetch_map(detect_image, (split.images[i] for i in order), detector.worker_count)
    predictions = list(tqdm(results, "evaluating", len(split), leave=False, disable=None))
    return [predictions[index] for index in np.argsort(order)]
