"""The configuration of a run, and the pure function that resolves it."""

import math
from collections import ChainMap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from eyolox.checkpoints.model_spec import ModelSpec
from eyolox.checkpoints.pretrained import FREEZABLE_STAGES, PARAMETER_GROUPS
from eyolox.data.dataset import Split
from eyolox.data.fingerprints import SplitFingerprints
from eyolox.data.input_size import select_scale
from eyolox.data.names import find_mirrored_classes
from eyolox.data.tile_sampling import count_tiles_per_epoch
from eyolox.distributed.launch import select_worker_count
from eyolox.errors import OptionError
from eyolox.imaging.sizes import STRIDE
from eyolox.training import recipes
from eyolox.training.initial_weights import InitialWeights
from eyolox.training.metadata import RunMetadata, to_json_value
from eyolox.training.options import TrainOptions, parse_duration

type Settings = dict[str, Any]  # an Exp's attributes, by name

# A resumed run derives these settings again if the one that they follow has changed.
_DERIVED_SETTINGS = {
    "max_epoch": ("warmup_epochs", "no_aug_epochs", "eval_interval"),
    "input_size": ("random_size",),
    "multiscale_range": ("random_size",),
}


class SettingLayers(NamedTuple):
    """The sources of an Exp's settings. Each takes precedence over those before it."""

    defaults: Settings  # the Exp as it was opened, and what an initial checkpoint implies
    recipe: Settings
    exp_changes: Settings  # where the user's Exp departs from its base class
    saved_run: Settings
    environment: Settings  # what the dataset and the hardware determine
    flags: Settings  # the user's options and overrides

    def merge(self) -> ChainMap[str, Any]:
        return ChainMap(*reversed(self))


@dataclass(frozen=True)
class RunContext:
    """What planning has read from the Exp, the dataset and the hardware."""

    model: ModelSpec
    run_directory: Path
    exp_defaults: Settings  # as the Exp was opened
    initial_weights: InitialWeights
    train_split: Split | None = None  # None where the Exp loads its own data
    can_tile: bool = False
    can_freeze: bool = False  # stages, during the run
    supports_fast: bool = True
    on_gpu: bool = False
    world_size: int = 1
    cpu_count: int = 1  # for each process
    cache_capacity: float = 0  # in bytes
    random_seed: int = 0  # used if no seed is specified
    fingerprints: SplitFingerprints = field(default_factory=SplitFingerprints)


@dataclass(frozen=True)
class TrainConfig:
    model: ModelSpec
    data: str | tuple[str, ...] | None
    run_directory: Path
    recipe: Literal["paper", "finetune"]
    exp_settings: Settings
    exp_defaults: Settings
    retained_settings: tuple[str, ...]  # custom Exp settings that override the recipe
    changed_settings: tuple[str, ...]  # in a resumed run, those that differ from the saved ones
    overrides: tuple[str, ...]  # as typed, for `wandb-*` and for an Exp's custom trainer
    initial_weights: InitialWeights
    fingerprints: SplitFingerprints
    seed: int
    batch_size: int
    accumulation_steps: int | None  # None: as many as memory requires
    patience: int  # in epochs; 0 never stops early
    time_budget: float | None  # in seconds
    on_gpu: bool
    fast: bool
    fp16: bool
    cache: str | None
    freeze_backbone: bool
    occupy: bool
    logger: str


def resolve_config(
    options: TrainOptions,
    layers: SettingLayers,
    context: RunContext,
    saved_metadata: RunMetadata | None,
) -> TrainConfig:
    """Fill in the recipe's layer, and merge. It reads no file and changes no argument."""
    layers = SettingLayers(*map(dict, layers))
    settings, recipe, is_finetuning = layers.merge(), layers.recipe, options.is_finetuning
    if options.time and ("max_epoch" in layers.flags or options.patience):
        raise OptionError("--time determines the run's length. Omit --epochs and --patience.")
    _resolve_scale(options, layers, context)
    sample_count = _count_samples(context.train_split, settings)
    default_batch_size = recipes.PAPER_BATCH_SIZE
    if is_finetuning:
        default_batch_size = recipes.select_finetune_batch_size(sample_count)
        default_batch_size = max(default_batch_size, 4 * context.world_size)
    batch_size = options.batch_size or (
        saved_metadata.batch_size if saved_metadata else default_batch_size
    )
    if is_finetuning:
        steps_per_epoch = math.ceil(sample_count / batch_size)
        if context.can_freeze and context.initial_weights.is_complete:
            recipe["freeze_fractions"] = recipes.FREEZE_FRACTIONS
        freezes_stages = bool(settings.get("freeze_fractions"))
        recipe["max_epoch"] = recipes.select_finetune_epoch_count(steps_per_epoch, freezes_stages)
        learning_rate = recipes.select_finetune_learning_rate(
            batch_size, settings.get("width", 1.0), bool(context.initial_weights.path)
        )
        recipe |= recipes.get_finetune_settings(
            settings["max_epoch"], steps_per_epoch, learning_rate / batch_size
        )
    if context.train_split and find_mirrored_classes(context.train_split.classes):
        recipe["flip_prob"] = 0.0
        if not settings["flip_prob"]:
            recipe["enable_mixup"] = False  # upstream's mixup flips regardless of flip_prob
    for key in _find_changes(saved_metadata, settings):
        for derived_key in _DERIVED_SETTINGS.get(key, ()):
            layers.saved_run.pop(derived_key, None)
    recipe |= recipes.shorten_phases(settings)
    recipe_keys = (recipe.keys() | {"input_size", "random_size"}) - layers.flags.keys()
    retained_settings = tuple(key for key in layers.exp_changes if key in recipe_keys)
    _resolve_random_size(layers, context.exp_defaults, is_finetuning)
    if "pretrained_parts" in settings:
        recipe["pretrained_parts"] = PARAMETER_GROUPS[: context.initial_weights.group_count]
    if not context.can_freeze:  # a run may be resumed on several processes
        layers.saved_run.pop("freeze_fractions", None)
    if fractions := settings.get("freeze_fractions"):
        _validate_freezing(fractions, context)
    if options.lr:
        layers.flags["basic_lr_per_img"] = options.lr / batch_size

    fast = is_fast_requested(options, saved_metadata) and context.supports_fast
    layers.environment["data_num_workers"] = select_worker_count(
        settings["data_num_workers"], context.on_gpu, context.cpu_count, fast
    )
    patience = max(settings["max_epoch"] // 3, 10) if is_finetuning and not options.time else 0
    seeds = settings["seed"], saved_metadata and saved_metadata.seed, context.random_seed
    return TrainConfig(
        model=context.model,
        data=options.data,
        run_directory=context.run_directory,
        recipe="finetune" if is_finetuning else "paper",
        exp_settings=dict(settings),
        exp_defaults=context.exp_defaults,
        retained_settings=retained_settings if is_finetuning else (),
        changed_settings=_find_changes(saved_metadata, settings),
        overrides=options.overrides,
        initial_weights=context.initial_weights,
        fingerprints=context.fingerprints,
        seed=next(seed for seed in seeds if isinstance(seed, int)),
        batch_size=batch_size,
        accumulation_steps=options.accumulate,
        patience=patience if options.patience is None else options.patience,
        time_budget=parse_duration(options.time) if options.time else None,
        on_gpu=context.on_gpu,
        fast=fast,
        fp16=bool(options.fp16) and context.on_gpu and not fast,
        cache=_resolve_cache(options, settings, sample_count * (fast or is_finetuning), context),
        freeze_backbone=options.freeze_backbone,
        occupy=options.occupy and context.on_gpu,
        logger=options.logger,
    )


def _validate_freezing(fractions: tuple[float, ...], context: RunContext) -> None:
    weights = context.initial_weights
    if not (context.can_freeze and (weights.is_complete or weights.resume)):
        raise OptionError(
            "freeze_fractions needs trained weights for every layer, --recipe finetune and one "
            "process. It works neither with --freeze-backbone nor with an Exp's own trainer."
        )
    is_valid = len(fractions) <= len(FREEZABLE_STAGES) and all(0 <= x <= 1 for x in fractions)
    if not is_valid or list(fractions) != sorted(fractions):
        raise OptionError(
            f"freeze_fractions must be up to {len(FREEZABLE_STAGES)} ascending numbers from 0 to "
            f"1; got {fractions}."
        )


def is_fast_requested(options: TrainOptions, saved_metadata: RunMetadata | None) -> bool:
    default_fast = (
        saved_metadata.fast if saved_metadata else bool(options.data) and options.is_finetuning
    )
    return default_fast if options.fast is None else options.fast


def _resolve_scale(options: TrainOptions, layers: SettingLayers, context: RunContext) -> None:
    if not (context.train_split and context.can_tile):
        if options.tile:
            raise OptionError("--tile does not work with an Exp's own data, evaluator or trainer.")
        return
    settings, is_finetuning = layers.merge(), options.is_finetuning
    if not settings["tile_scales"] and (options.tile or (is_finetuning and not layers.saved_run)):
        size_hw = settings["input_size"]
        is_fixed = not is_finetuning or "input_size" in ChainMap(*layers[2:])
        model_hw = context.exp_defaults["test_size"]
        scale = select_scale(
            context.train_split, model_hw, size_hw if is_fixed else None, options.tile, size_hw
        )
        layers.recipe["input_size"] = scale.size_hw
        (layers.flags if options.tile else layers.recipe)["tile_scales"] = scale.tile_scales
    if is_finetuning or settings["tile_scales"]:
        layer = layers.flags if "input_size" in layers.flags else layers.recipe
        layer.setdefault("test_size", settings["input_size"])


def _resolve_random_size(
    layers: SettingLayers, exp_defaults: Settings, is_finetuning: bool
) -> None:
    """Where an Exp has `random_size`, upstream ignores its `multiscale_range` and `input_size`."""
    settings, exp_size = layers.merge(), layers.exp_changes.pop("random_size", None)
    stride_count, multiscale_range = (
        settings["input_size"][0] // STRIDE,
        settings["multiscale_range"],
    )
    if "multiscale_range" in layers.flags or (is_finetuning and exp_size is None):
        layers.recipe["random_size"] = (
            max(stride_count - multiscale_range, 1),
            stride_count + multiscale_range,
        )
    elif sizes := exp_defaults.get("random_size"):
        ratio = stride_count * STRIDE / exp_defaults["input_size"][0]
        layers.recipe["random_size"] = tuple(max(round(size * ratio), 1) for size in sizes)
    sizes = settings.get("random_size", (1, 1))
    if sizes[0] > sizes[1]:
        raise OptionError(f"random_size must be (min, max) in steps of 32; got {sizes}.")


def _count_samples(split: Split | None, settings: ChainMap[str, Any]) -> int:
    """Count the images or tiles of an epoch."""
    if split and settings["tile_scales"]:
        return sum(count_tiles_per_epoch(split, settings["input_size"], settings["tile_scales"]))
    return len(split or ())


def _find_changes(
    saved_metadata: RunMetadata | None, settings: ChainMap[str, Any]
) -> tuple[str, ...]:
    items = saved_metadata.exp_settings.items() if saved_metadata else ()
    return tuple(k for k, value in items if k in settings and to_json_value(settings[k]) != value)


def _resolve_cache(
    options: TrainOptions, settings: ChainMap[str, Any], sample_count: int, context: RunContext
) -> str | None:
    """By default, tiles are cached at any size, and `sample_count` images if they fit."""
    if options.cache is not None:
        return None if options.cache == "none" else options.cache
    size = (
        1 if settings.get("tile_scales") else sample_count * 3 * math.prod(settings["input_size"])
    )
    return "disk" if 0 < size < context.cache_capacity else None
