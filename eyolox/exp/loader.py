"""From `-f`, `-n` and `KEY VALUE` overrides to an Exp that is ready to use."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from loguru import logger
from yolox.exp import BaseExp, Exp, get_exp

from eyolox.checkpoints.model_spec import ModelSpec
from eyolox.data.names import DataSource
from eyolox.errors import OptionError
from eyolox.exp.adapter import add_data_hooks, get_settings
from eyolox.exp.base import EYOLOXExp
from eyolox.imaging.sizes import STRIDE, round_size
from eyolox.upstream.exp_file import load_exp_file

MIN_INPUT_SIZE = 64  # BatchNorm cannot train on one image's 1×1 map


def load_exp(
    file: str | None,
    name: str | None,
    overrides: Sequence[str] = (),
    data: DataSource | None = None,
) -> Exp:
    exp = open_exp(ModelSpec(exp_file=Path(file)) if file else ModelSpec(name), data)
    override_settings(exp, overrides)
    return exp


def open_exp(model: ModelSpec, data: DataSource | None = None) -> Exp:
    """Return a new Exp, which reads `data` if that is given."""
    if model.exp_file is not None:
        exp = load_exp_file(model.exp_file)
    elif model.exp is not None:
        exp = _copy_unused_exp(model.exp)
    elif model.name is None:
        raise OptionError("Specify a model name (-n eyolox-s) or an Exp file (-f).")
    else:
        exp = get_exp(exp_name=model.name) if model.name == "yolov3" else EYOLOXExp(model.name)
    for key in ("input_size", "test_size"):
        _round_size(exp, key)
    if data is not None:
        exp = add_data_hooks(exp)  # a single devkit keeps the Exp's named sets
        exp.data_dir, exp.recognise_data = data, not (exp.train_sets and isinstance(data, str))
    return exp


def override_settings(exp: Exp, overrides: Sequence[str]) -> dict[str, Any]:
    """Apply `KEY VALUE` overrides, and return the settings that they have set."""
    previous_settings = get_settings(exp)
    exp.merge(list(overrides))
    for key in ("input_size", "test_size"):
        _round_size(exp, key)
    keys = [key for key in overrides[::2] if hasattr(exp, key)]
    keys += [key for key, value in get_settings(exp).items() if previous_settings.get(key) != value]
    return {key: getattr(exp, key) for key in keys}


def apply_settings(exp: Exp, settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        setattr(exp, key, value)


def _round_size(exp: Exp, key: str) -> None:
    height, width = getattr(exp, key)
    setattr(exp, key, size := round_size((max(height, MIN_INPUT_SIZE), max(width, MIN_INPUT_SIZE))))
    if size != (height, width):
        logger.info(f"{key} is rounded up to {size}: a multiple of {STRIDE}, from {MIN_INPUT_SIZE}")


def _copy_unused_exp(exp: object) -> Exp:
    if not isinstance(exp, BaseExp):
        raise OptionError(f"model must be a name, an Exp file or an Exp object; got {exp!r}.")
    if "model" in vars(exp):
        raise OptionError(
            "This Exp has built its model already, so num_classes cannot be changed. Pass a "
            "new Exp, and make any change to the model in its get_model."
        )
    return deepcopy(exp)
