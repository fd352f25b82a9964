"""Evaluating a checkpoint as upstream does: with an Exp's dataset and evaluator."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from loguru import logger
from torch import nn
from yolox.data import get_yolox_datadir
from yolox.exp import Exp
from yolox.utils import get_model_info, is_main_process

from eyolox.checkpoints.checkpoint import Checkpoint, read_checkpoint
from eyolox.checkpoints.model_loader import COCO_CLASS_COUNT, LoadedModel, restore_model
from eyolox.checkpoints.resolve import resolve_checkpoint
from eyolox.data.fingerprints import SplitFingerprints
from eyolox.data.metrics.thresholds import ThresholdOptions
from eyolox.data.splits import warn_assumed_class_order
from eyolox.distributed.launch import (
    Launch,
    report_devices,
    resolve_launch,
    run_in_processes,
    seed_everything,
    select_worker_count,
)
from eyolox.distributed.options import JobOptions
from eyolox.distributed.process_group import broadcast_from_main
from eyolox.distributed.torchrun import is_main_launch_process
from eyolox.errors import EyoloxError, OptionError
from eyolox.evaluation.checkpoint_selection import select_checkpoint
from eyolox.evaluation.report import EvaluationResult, build_report
from eyolox.exp.adapter import get_evaluator, get_last_predictions
from eyolox.exp.class_mapping import align_evaluator, read_declared_classes
from eyolox.exp.data_exp import DataExp
from eyolox.exp.datasets import iter_leaf_datasets
from eyolox.exp.detector_evaluator import DetectorEvaluator
from eyolox.exp.loader import load_exp
from eyolox.inference.metadata import validate_class_names
from eyolox.models.fusion import fuse
from eyolox.upstream.overrides import PositiveInt, Probability, format_overrides

MAX_CPU_BATCH_SIZE = 8  # a larger batch only costs memory on a CPU


class ExpEvaluationOptions(JobOptions, frozen=True, kw_only=True):
    split: str | None = None
    names: tuple[str, ...] | None = None
    conf: float | None = None
    nms: float | None = None
    min_recall: Probability | None = None
    min_precision: Probability | None = None
    batch_size: PositiveInt = 64
    fp16: bool = False
    fuse: bool = False
    legacy: bool = False
    test: bool = False
    speed: bool = False


def evaluate_exp(options: ExpEvaluationOptions) -> EvaluationResult:
    launch = resolve_launch(options)
    if is_main_launch_process(options):
        report_devices(launch, options.batch_size, options.fp16)
    return run_in_processes(partial(_evaluate_in_process, options, launch), launch)


def _evaluate_in_process(options: ExpEvaluationOptions, launch: Launch) -> EvaluationResult:
    flags = {"test_conf": options.conf, "nmsthre": options.nms, "test_size": options.size_hw}
    overrides = options.overrides + format_overrides(
        {k: v for k, v in flags.items() if v is not None}
    )
    exp = load_exp(options.exp_file, options.model, overrides, options.data)
    if options.legacy:
        exp.normalizes_input = True
    if options.seed is not None:
        seed_everything(options.seed)
    checkpoint = broadcast_from_main(partial(_load_checkpoint, options, exp))
    model = restore_model(checkpoint, exp, exp.test_size if "test_size" in overrides[::2] else None)
    if is_main_process():
        logger.info(f"Model: {get_model_info(model.network, exp.test_size)}")
    _configure_data(exp, options, checkpoint)
    fingerprints = checkpoint.fingerprints if checkpoint else SplitFingerprints()
    if isinstance(exp, DataExp):
        exp.use_fingerprints(fingerprints)

    on_gpu, batch_size = bool(launch.gpu_ids), options.batch_size
    if not on_gpu:
        batch_size = min(batch_size, MAX_CPU_BATCH_SIZE * launch.world_size)
    exp.data_num_workers = select_worker_count(
        exp.data_num_workers, on_gpu, launch.cores_per_process
    )
    is_distributed = launch.world_size > 1
    evaluator = get_evaluator(exp, batch_size, is_distributed, options.test, options.legacy)
    evaluator.per_class_AP = evaluator.per_class_AR = True
    names = options.names and validate_class_names(options.names, len(model.class_names))
    align_evaluator(evaluator, names or _resolve_class_names(exp, model, evaluator))

    network = model.network.to("cuda" if on_gpu else "cpu")
    network = fuse(network) if options.fuse else network
    if not isinstance(evaluator, DetectorEvaluator):  # its engine has the same check
        network.register_forward_hook(_reject_nan)
    ap, ap50, summary = evaluator.evaluate(network, is_distributed, options.fp16 and on_gpu)
    # Upstream does not time the last batch, and so reports 0 ms if there is only one.
    summary = re.sub(r"Average forward time: 0\.00 ms.*\n", "", summary or "")
    result = EvaluationResult({"AP": float(ap), "AP50": float(ap50)}, summary)
    if is_main_process() and (last_predictions := get_last_predictions(evaluator)):
        nms = exp.nmsthre if "nmsthre" in overrides[::2] else ThresholdOptions.nms
        threshold_options = ThresholdOptions(
            exp.test_conf, nms, min_recall=options.min_recall, min_precision=options.min_precision
        )
        timing_text = summary.partition(evaluator.scores.format_summary())[0]
        result = build_report(
            *last_predictions, threshold_options, fingerprints, evaluator.scores, timing_text
        )
    elif is_main_process() and (options.min_recall, options.min_precision) != (None, None):
        logger.warning("This evaluator exposes no detections, so no threshold can be selected.")
    main_result = broadcast_from_main(partial(EvaluationResult, result.metrics, result.text))
    return result if is_main_process() else main_result


def _load_checkpoint(options: ExpEvaluationOptions, exp: Exp) -> Checkpoint | None:
    if options.speed:
        logger.info("Weights: untrained, because of --speed")
        return None
    run_directory = Path(exp.output_dir, options.experiment_name or exp.exp_name)
    model_name = None if options.exp_file else options.model
    file = select_checkpoint(options.checkpoint, run_directory, model_name, options.data)
    return read_checkpoint(resolve_checkpoint(file)[0], exp)


def _reject_nan(network: nn.Module, inputs: Any, output: Any) -> None:
    """NaN passes no threshold, and would count as an image without objects."""
    if torch.is_tensor(output) and output.isnan().any():
        hint = "Omit --fp16." if output.dtype == torch.float16 else "Use another checkpoint."
        raise EyoloxError(f"The model's outputs contain NaN. {hint}")


def _configure_data(exp: Exp, options: ExpEvaluationOptions, checkpoint: Checkpoint | None) -> None:
    scales = checkpoint.tile_scales if checkpoint else ()
    if isinstance(exp, DataExp) and exp.can_tile():
        exp.as_deployed |= bool(checkpoint and checkpoint.as_deployed)
        if options.legacy and (scales or exp.tile_scales or exp.as_deployed):
            raise OptionError("--legacy doesn't work with tiles or as_deployed. Omit it.")
        exp.tile_scales = () if options.tile is False else exp.tile_scales or scales
    elif scales and options.tile is None:
        raise OptionError(
            f"The model has tile_scales={scales}, and this Exp's custom data or evaluator takes "
            "full images. Add --data DIR, or --no-tile to evaluate on full images."
        )
    if isinstance(exp, DataExp):
        exp.skip_bad |= options.skip_bad
        exp.data_format = options.format or exp.data_format
        exp.val_split = options.split or exp.val_split
    elif options.split or options.skip_bad or options.format:
        raise OptionError(
            "--split, --skip-bad and --format need --data DIR when the Exp has a custom dataset."
        )


def _resolve_class_names(exp: Exp, model: LoadedModel, evaluator: Any) -> tuple[str, ...] | None:
    """Return the checkpoint's class names or, if it records none, those of its training data."""
    if model.checkpoint is not None and model.checkpoint.class_names:
        return model.checkpoint.class_names
    if (dataset := next(iter_leaf_datasets(evaluator.dataloader.dataset), None)) is None:
        return None
    val_names, model_names = dataset.split.classes, model.class_names
    if len(model_names) == COCO_CLASS_COUNT and {*map(str.casefold, val_names)} <= {*model_names}:
        return model_names
    root = Path(exp.data_dir or Path(get_yolox_datadir(), "COCO"))
    candidates = read_declared_classes(root / "annotations" / exp.train_ann), val_names, model_names
    names = next(names for names in candidates if len(names) == len(model_names))
    if model.checkpoint is not None:
        warn_assumed_class_order(names)
    return names
