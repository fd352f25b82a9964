"""The options of a training run. None leaves a value to the Exp and the recipe."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from eyolox.checkpoints.download import get_official_checkpoint, parse_model_name
from eyolox.checkpoints.model_spec import ModelSource, ModelSpec, parse_model
from eyolox.checkpoints.pretrained import NONE, OFFICIAL
from eyolox.data.names import resolve_data_paths
from eyolox.devices import parse_device
from eyolox.distributed.options import JobOptions, LaunchOptions, validate_options
from eyolox.distributed.torchrun import get_torchrun_rank_info
from eyolox.errors import EyoloxError, OptionError
from eyolox.upstream.overrides import NonNegativeInt, PositiveInt, format_overrides

_DURATION_TERM = r"(\d+(?:\.\d+)?) ?([smhd])"
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
# The Exp settings that an option determines.
_OPTION_SETTINGS = {
    "epochs": {"max_epoch"},
    "time": {"max_epoch"},
    "seed": {"seed"},
    "size": {"input_size", "test_size"},
    "lr": {"basic_lr_per_img"},
}


class TrainOptions(JobOptions, frozen=True, kw_only=True):
    exp: Any = None  # an Exp object; in stored metadata, the name of its class
    pretrained: str | None = None
    backbone_only: bool = False
    teacher: str | None = None
    resume: bool = False
    start_epoch: PositiveInt | None = None
    out: str | None = None

    recipe: Literal["paper", "finetune"] | None = None
    epochs: PositiveInt | None = None
    time: str | None = None  # such as 20m
    batch_size: PositiveInt | None = None
    lr: Annotated[float, msgspec.Meta(gt=0)] | None = None
    accumulate: PositiveInt | None = None
    patience: NonNegativeInt | None = None
    freeze_backbone: bool = False

    fast: bool | None = None
    fp16: bool | None = None
    cache: Literal["ram", "disk", "none"] | None = None
    occupy: bool = False
    logger: Literal["tensorboard", "wandb", "mlflow"] = "tensorboard"
    # The options that the command specifies, even with their default values.
    explicit_names: tuple[str, ...] = msgspec.field(default=(), name="given")

    @property
    def model_spec(self) -> ModelSpec:
        if isinstance(self.exp, str):
            raise EyoloxError(
                f"This run was given an Exp object, a {self.exp}. Give it again, as model= in "
                "Python, or give its file with -f."
            )
        if self.exp is None and self.exp_file:
            return ModelSpec(exp_file=Path(self.exp_file))
        return ModelSpec(self.model) if self.exp is None else ModelSpec(exp=self.exp)

    @property
    def is_finetuning(self) -> bool:
        default_recipe = "finetune" if self.data and not self.model_spec.is_custom else "paper"
        return (self.recipe or default_recipe) == "finetune"

    @property
    def override_values(self) -> dict[str, str]:
        return dict(zip(self.overrides[::2], self.overrides[1::2], strict=False))


def parse_train_options(model: ModelSource = None, **options: Any) -> TrainOptions:
    """Validate the options, and make paths absolute so that a run resumes from any directory."""
    spec = parse_model(model)
    options |= {"model": spec.name, "exp": spec.exp}
    options["exp_file"] = spec.exp_file or options.get("exp_file")
    if isinstance(overrides := options.get("overrides"), dict):
        options["overrides"] = format_overrides(overrides)
    if isinstance(options.get("cache"), bool):
        options["cache"] = "ram" if options["cache"] else "none"
    options["device"] = parse_device(options.get("device")).option_value
    if options.get("time") is not None:
        options["time"] = str(options["time"])
        parse_duration(options["time"])
    if name := parse_model_name(options.get("checkpoint") or ""):
        options["checkpoint"] = get_official_checkpoint(name)
    weight_paths = [name for name in ("pretrained", "teacher") if _is_path(options.get(name))]
    if options.get("data") is not None:
        options["data"] = resolve_data_paths(options["data"])
    for name in ("exp_file", "checkpoint", "out", *weight_paths):
        if options.get(name) is not None:
            options[name] = str(Path(options[name]).expanduser().resolve())
    explicit_names = sorted(name for name, value in options.items() if value not in (None, [], ()))
    return validate_options(options | {"given": explicit_names}, TrainOptions)


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as `1h30m`."""
    terms = re.findall(_DURATION_TERM, text)
    seconds = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in terms)
    if not seconds or re.sub(_DURATION_TERM, "", text).strip():
        raise OptionError(f"--time must be a duration such as 90s, 20m, 1h30m or 2d; got {text!r}.")
    return seconds


def merge_options(saved_options: TrainOptions, new_options: TrainOptions) -> TrainOptions:
    """Return `new_options`, with the `saved_options` that it neither specifies nor supersedes."""
    excluded_keys = {
        *new_options.explicit_names,
        *LaunchOptions.__struct_fields__,
        "explicit_names",
    }
    excluded_keys |= {"checkpoint", "resume", "start_epoch", "out", "experiment_name"}
    # Processes on other nodes do not read the metadata, and all must use the same devices.
    if not (
        new_options.device
        or new_options.devices
        or new_options.num_machines > 1
        or get_torchrun_rank_info()
    ):
        excluded_keys -= {"device", "devices"}
    if new_options.model_spec:
        excluded_keys |= {"model", "exp_file", "exp"}
    if new_options.time:
        excluded_keys.add("patience")
    new_settings = set(new_options.override_values).union(
        *(_OPTION_SETTINGS.get(name, ()) for name in new_options.explicit_names)
    )
    excluded_keys |= {
        name for name, settings in _OPTION_SETTINGS.items() if settings & new_settings
    }
    inherited_options = {
        name: getattr(saved_options, name)
        for name in set(new_options.__struct_fields__) - excluded_keys
    }
    overrides = {k: v for k, v in saved_options.override_values.items() if k not in new_settings}
    inherited_options["overrides"] = format_overrides(overrides) + new_options.overrides
    return msgspec.structs.replace(new_options, **inherited_options)


def _is_path(weights: str | Path | None) -> bool:
    text = str(weights or NONE)
    return text.lower() not in (OFFICIAL, NONE) and not parse_model_name(text)
