"""Collection of the inputs of `resolve_config`, before the run directory is created."""

import secrets
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import torch
from loguru import logger
from yolox.exp import Exp

from eyolox.checkpoints.checkpoint import CheckpointCache
from eyolox.checkpoints.run_directory import append_dataset_name
from eyolox.data.dataset import Split
from eyolox.data.fingerprints import SplitFingerprints
from eyolox.data.input_size import Scale, describe_scale
from eyolox.distributed.launch import Launch, report_devices
from eyolox.errors import EyoloxError, OptionError
from eyolox.exp.adapter import (
    get_fingerprints,
    get_settings,
    has_custom_trainer,
    reject_outdated_exp,
)
from eyolox.exp.data_exp import DataExp
from eyolox.exp.loader import apply_settings, open_exp
from eyolox.filesystem import get_cache_directory
from eyolox.training.config import (
    RunContext,
    SettingLayers,
    Settings,
    TrainConfig,
    is_fast_requested,
    resolve_config,
)
from eyolox.training.data_warnings import warn_about_data
from eyolox.training.fast.model import supports_fast
from eyolox.training.initial_weights import find_initial_weights
from eyolox.training.layers import collect_layers, select_model
from eyolox.training.metadata import RunMetadata
from eyolox.training.options import TrainOptions

MAX_DEFAULT_CACHE_BYTES = 8e9


class RunPlan(NamedTuple):
    options: TrainOptions  # only for the run's metadata
    config: TrainConfig


@dataclass
class PlanResources:
    """The files that planning has read, so that training does not read them again."""

    checkpoints: CheckpointCache = field(default_factory=CheckpointCache)
    splits: dict[str, Split] = field(default_factory=dict)


def plan_run(
    options: TrainOptions,
    launch: Launch,
    saved_metadata: RunMetadata | None,
    resources: PlanResources,
) -> tuple[RunPlan, Exp]:
    """Return the plan of a run, which resumes if there is `saved_metadata`, and its Exp."""
    on_gpu, checkpoints = bool(launch.gpu_ids), resources.checkpoints
    model, implied_settings = select_model(options, saved_metadata, on_gpu, checkpoints)
    recipe_source = (
        f"that of {model.exp_file or 'the Exp'}" if model.is_custom else "the published one"
    )
    logger.info("Recipe: finetune" if options.is_finetuning else f"Recipe: paper ({recipe_source})")
    if options.is_finetuning and not (options.model_spec or saved_metadata):
        logger.info(f"Model: {model.name}, since none was named. Choose another with -n.")
    exp = open_exp(model, options.data)
    if getattr(exp, "normalizes_input", False):
        checkpoints.clear()
        checkpoints.normalizes_input = True
    _reject_conflicts(options, exp, saved_metadata)
    exp_defaults = get_settings(exp)
    layers = collect_layers(
        options, model, exp, exp_defaults, implied_settings, saved_metadata, checkpoints
    )
    apply_settings(exp, layers.merge())
    if isinstance(exp, DataExp):
        exp.use_fingerprints(_find_fingerprints(options, exp, saved_metadata, checkpoints))
    layers = layers._replace(environment=_load_splits(options, exp, resources.splits))
    apply_settings(exp, layers.merge())

    uses_standard_trainer = not has_custom_trainer(exp)
    fast_requested = is_fast_requested(options, saved_metadata)
    context = RunContext(
        model=model,
        run_directory=get_base_directory(options, exp),
        exp_defaults=exp_defaults,
        initial_weights=find_initial_weights(options, exp, saved_metadata, checkpoints),
        fingerprints=get_fingerprints(exp),
        train_split=resources.splits.get("train"),
        can_tile=isinstance(exp, DataExp) and exp.can_tile() and uses_standard_trainer,
        can_freeze="freeze_fractions" in exp_defaults
        and uses_standard_trainer
        and launch.world_size == 1
        and not options.freeze_backbone,
        supports_fast=fast_requested and uses_standard_trainer and supports_fast(exp.get_model()),
        on_gpu=on_gpu,
        world_size=launch.world_size,
        cpu_count=launch.cores_per_process,
        cache_capacity=_get_cache_capacity(),
        random_seed=secrets.randbits(32),
    )
    config = resolve_config(options, layers, context, saved_metadata)
    if not uses_standard_trainer:
        _reject_for_custom_trainer(options, config)
    elif fast_requested and not config.fast:
        logger.warning(
            "Training without --fast: this model has custom losses or a custom assigner."
        )
    _log_config(config, layers, context)
    if resources.splits:
        warn_about_data(resources.splits["train"], resources.splits["val"], config, checkpoints)
    report_devices(launch, config.batch_size, options.fp16)
    return RunPlan(options, config), exp


def get_base_directory(options: TrainOptions, exp: Exp) -> Path:
    """Return the directory of this command's first run. Later runs append a number."""
    name = exp.exp_name
    if options.data and not options.model_spec.is_custom:
        name = append_dataset_name(name, options.data)
    return Path(options.out or Path(exp.output_dir, options.experiment_name or name)).resolve()


def _reject_conflicts(options: TrainOptions, exp: Exp, saved_metadata: RunMetadata | None) -> None:
    if find_spec(options.logger) is None:
        raise EyoloxError(f"-l {options.logger} needs its package: pip install {options.logger}")
    reject_outdated_exp(exp, options.exp_file)
    for name in ("pretrained", "backbone_only"):
        if (
            saved_metadata
            and options.resume
            and getattr(options, name) != getattr(saved_metadata.options, name)
        ):
            flag = f"--{name.replace('_', '-')}"
            raise OptionError(f"{flag} differs from the run's, and only a new run can change it.")
    if saved_metadata and options.is_finetuning != (saved_metadata.recipe == "finetune"):
        raise OptionError(
            f"Only a new run can change the recipe. Add --recipe {saved_metadata.recipe}."
        )


def _reject_for_custom_trainer(options: TrainOptions, config: TrainConfig) -> None:
    flags = {
        "--fast": options.fast,
        "--accumulate": options.accumulate,
        "--patience": options.patience,
        "--freeze-backbone": options.freeze_backbone,
        "--teacher": config.initial_weights.teacher,
        "--tile": config.exp_settings.get("tile_scales"),
        "--time": options.time,
        "--device": options.device and torch.cuda.is_available(),
        "-l mlflow": options.logger == "mlflow",
    }
    for flag in filter(flags.get, flags):
        raise OptionError(f"{flag} does not work with an Exp that has a custom get_trainer.")


def _load_splits(options: TrainOptions, exp: Exp, splits: dict[str, Split]) -> Settings:
    """Fill `splits`, and return the settings that they determine."""
    if not isinstance(exp, DataExp) or exp.has_custom_data():
        if options.is_finetuning or options.skip_bad or options.format:
            raise OptionError(
                "--recipe finetune, --skip-bad and --format need --data DIR when the Exp has "
                "a custom dataset."
            )
        return {}
    train, val = exp.get_split("train"), exp.get_split("val")
    if not train.count_objects_per_class().any() or (val.crowd | val.difficult).all():
        raise EyoloxError(
            f"{train.root} has no box to train on in its {train.name} split, or none to score in "
            f"its {val.name} split. Boxes marked iscrowd, ignore or difficult are not scored."
        )
    splits.update(train=train, val=val)
    logger.info(
        f"Data: {len(train)} training images with {train.count_objects_per_class().sum()} boxes, "
        f"{len(val)} for validation, {len(train.classes)} classes"
    )
    return {"num_classes": len(train.classes)}


def _find_fingerprints(
    options: TrainOptions,
    exp: Exp,
    saved_metadata: RunMetadata | None,
    checkpoints: CheckpointCache,
) -> SplitFingerprints:
    """Return the record of the run that is resumed, or else of the initial checkpoint."""
    if saved_metadata and saved_metadata.fingerprints:
        return saved_metadata.fingerprints
    path = str(options.checkpoint or exp.pretrained)
    return checkpoints[path].fingerprints if Path(path).is_file() else SplitFingerprints()


def _get_cache_capacity() -> float:
    with suppress(OSError):
        (directory := get_cache_directory("images")).mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=directory).close()  # it may be read-only
        return min(shutil.disk_usage(directory).free / 2 - 1e9, MAX_DEFAULT_CACHE_BYTES)
    return 0


def _log_config(config: TrainConfig, layers: SettingLayers, context: RunContext) -> None:
    """Log the automatically selected settings."""
    settings, is_finetuning = config.exp_settings, config.recipe == "finetune"
    tile_scales = tuple(settings.get("tile_scales", ()))
    if context.train_split and context.can_tile and (is_finetuning or tile_scales):
        scale = Scale(settings["input_size"], tile_scales)
        model_hw = config.exp_defaults["test_size"]
        logger.info(f"Scale: {describe_scale(scale, context.train_split, model_hw)}")
    if tile_scales and context.cache_capacity <= 0:
        logger.warning("The cache is not writable, so tiles are slow. Set EYOLOX_CACHE.")
    retained_overrides = [f"{key}={settings[key]}" for key in config.retained_settings]
    if retained_overrides:
        logger.info(f"The Exp's own settings replace the recipe's: {', '.join(retained_overrides)}")
    phases = ("warmup_epochs", "no_aug_epochs")
    short_phases = [f"{k} is {settings[k]:g}" for k in phases if settings[k] != layers.merge()[k]]
    if short_phases and not is_finetuning:
        logger.info(f"To fit {settings['max_epoch']} epochs, {' and '.join(short_phases)}")
