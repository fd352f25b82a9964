"""Collecting the layers of Exp settings that `resolve_config` merges."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from yolox.exp import Exp

from eyolox.checkpoints.checkpoint import CheckpointCache
from eyolox.checkpoints.download import parse_model_name
from eyolox.checkpoints.model_loader import make_unknown_model_error
from eyolox.checkpoints.model_spec import ModelSpec
from eyolox.checkpoints.pretrained import NONE, OFFICIAL
from eyolox.exp.adapter import get_base_settings, get_weight_settings
from eyolox.exp.base import EYOLOXExp
from eyolox.exp.data_exp import DataExp
from eyolox.exp.loader import override_settings
from eyolox.models import ARCHITECTURES
from eyolox.training.config import SettingLayers, Settings
from eyolox.training.metadata import RunMetadata, to_json_value
from eyolox.training.options import TrainOptions
from eyolox.upstream.overrides import format_overrides

# A resumed run takes these from its options, its data and the machine that it now runs on.
_LOCAL_SETTINGS = {"output_dir", "data_dir", "recognise_data", "data_format", "skip_bad"}
_LOCAL_SETTINGS |= {"data_num_workers"}


def select_model(
    options: TrainOptions,
    saved_metadata: RunMetadata | None,
    on_gpu: bool,
    checkpoints: CheckpointCache,
) -> tuple[ModelSpec, Settings]:
    """Return the model and, where a checkpoint determines it, that checkpoint's settings."""
    if options.model_spec or (saved_metadata and saved_metadata.model):
        return options.model_spec or ModelSpec(saved_metadata.model if saved_metadata else None), {}
    pretrained = options.pretrained or options.override_values.get("pretrained", "")
    pretrained = pretrained if options.is_finetuning else ""
    if not options.checkpoint and (name := parse_model_name(pretrained)):
        return ModelSpec(name), {}
    path = options.checkpoint or (pretrained if Path(pretrained).is_file() else None)
    if path and (architecture := checkpoints[path].find_architecture()):
        model_family = "yolox" if architecture.neck == "pafpn" else "eyolox"
        names = (
            name
            for name, known_architecture in ARCHITECTURES.items()
            if name.startswith(model_family)
            and (known_architecture.depth, known_architecture.width)
            == (architecture.depth, architecture.width)
        )
        size_hw = checkpoints[path].input_size
        sizes = dict.fromkeys(("input_size", "test_size"), size_hw) if size_hw else {}
        return ModelSpec(next(names, f"{model_family}-s")), asdict(architecture) | sizes
    if options.checkpoint and "eyolox" in checkpoints[options.checkpoint].entries:
        raise make_unknown_model_error(Path(options.checkpoint))
    if options.is_finetuning:  # only YOLOX has a complete COCO-trained checkpoint
        return ModelSpec("yolox-s" if on_gpu else "yolox-nano"), {}
    return ModelSpec("eyolox-s" if options.data else None), {}


def collect_layers(
    options: TrainOptions,
    model: ModelSpec,
    exp: Exp,
    exp_defaults: Settings,
    implied_settings: Settings,
    saved_metadata: RunMetadata | None,
    checkpoints: CheckpointCache,
) -> SettingLayers:
    """Return all layers but those that need the dataset. The overrides are applied to `exp`."""
    defaults = exp_defaults | implied_settings | {"pretrained": get_weight_settings(exp)[0] or NONE}
    exp_changes = {}
    if model.is_custom:
        base_settings = get_base_settings(exp)
        exp_changes = {
            k: v for k, v in exp_defaults.items() if k not in base_settings or base_settings[k] != v
        }
    elif options.is_finetuning and isinstance(exp, EYOLOXExp):
        defaults["pretrained"] = OFFICIAL

    saved_run = (
        get_saved_layer(options, model, exp_defaults, saved_metadata) if saved_metadata else {}
    )
    if options.checkpoint and not saved_metadata:
        checkpoint = checkpoints[options.checkpoint]
        if options.resume and (options.is_finetuning or checkpoint.tile_scales):
            size_hw = checkpoint.input_size or exp.input_size  # it has no run directory
            saved_run = {"input_size": size_hw, "tile_scales": checkpoint.tile_scales}
    return SettingLayers(defaults, {}, exp_changes, saved_run, {}, _get_flag_layer(options, exp))


def _get_flag_layer(options: TrainOptions, exp: Exp) -> Settings:
    sizes = dict.fromkeys(("input_size", "test_size"), options.size_hw)
    flags: Settings = {"max_epoch": options.epochs, "seed": options.seed, **sizes}
    flags = {key: value for key, value in flags.items() if value is not None}
    flags = override_settings(exp, options.overrides + format_overrides(flags))
    if options.tile is False and isinstance(exp, DataExp):
        flags.setdefault("tile_scales", ())
    values = options.pretrained, options.format, options.skip_bad
    keys = "pretrained", "data_format", "skip_bad"
    return flags | {key: value for key, value in zip(keys, values, strict=True) if value}


def get_saved_layer(
    options: TrainOptions, model: ModelSpec, exp_defaults: Settings, saved_metadata: RunMetadata
) -> Settings:
    """Return the recorded settings, except those that the user has since changed in the Exp."""
    current_defaults = to_json_value(exp_defaults)
    excluded_keys = set(_LOCAL_SETTINGS)
    if model.is_custom or model.name != saved_metadata.model:
        excluded_keys |= {
            k
            for k, value in saved_metadata.exp_defaults.items()
            if current_defaults.get(k) != value
        }
    if options.time and not saved_metadata.options.time:
        excluded_keys.add("max_epoch")
    return {
        key: exp_defaults[key]
        if key in current_defaults and current_defaults[key] == value
        else _to_tuples(value)
        for key, value in saved_metadata.exp_settings.items()
        if key not in excluded_keys and key in {*current_defaults, "random_size"}
    }


def _to_tuples(value: Any) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value
