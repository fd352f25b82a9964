"""Introspection of third-party Exps and evaluators: YOLOX 0.3.0's, YOLOX main's and custom ones."""

import hashlib
import os
from collections.abc import Sized
from dataclasses import asdict, replace
from inspect import getmembers, isfunction, signature
from typing import Any

import numpy as np
from loguru import logger
from torch.utils.data import DataLoader
from yolox.exp import Exp
from yolox.models import YOLOX

from eyolox.checkpoints.checkpoint import Checkpoint
from eyolox.data.dataset import Split
from eyolox.data.fingerprints import SplitFingerprints
from eyolox.data.metrics.predictions import Predictions, from_results
from eyolox.distributed.workers import initialize_loader_worker, verify_worker_startup
from eyolox.errors import EyoloxError
from eyolox.exp.base import EYOLOXExp
from eyolox.exp.data_exp import DATA_HOOKS, DataExp
from eyolox.exp.datasets import iter_leaf_datasets
from eyolox.imaging.sizes import STRIDE
from eyolox.imaging.tiles import count_tiles
from eyolox.models.architecture import Architecture, convert_to_yolox

_SETTING_TYPES = bool | int | float | str | tuple | list | None


def get_settings(exp: Exp) -> dict[str, Any]:
    values = {key: _convert_numpy(key, value) for key, value in vars(exp).items() if key[0] != "_"}
    return {key: value for key, value in values.items() if isinstance(value, _SETTING_TYPES)}


def _convert_numpy(key: str, value: Any) -> Any:
    """An array under a custom key stays an array, since the Exp's code may compute with it."""
    if isinstance(value, np.ndarray) and value.ndim == 1 and key in {*vars(Exp()), "random_size"}:
        return tuple(value.tolist())
    return value.item() if isinstance(value, np.generic) else value


def get_base_settings(exp: Exp) -> dict[str, Any]:
    """Return the settings that `exp` would have without the user's code."""
    return get_settings(EYOLOXExp(exp._model_name) if isinstance(exp, EYOLOXExp) else DataExp())


def list_custom_methods(exp: Exp) -> tuple[str, ...]:
    methods = (method for name, method in getmembers(type(exp), isfunction) if name[0] != "_")
    names = (f"{method.__module__}.{method.__name__}" for method in methods)
    return tuple(name for name in names if not name.startswith(("eyolox.", "yolox.")))


def has_custom_trainer(exp: Exp) -> bool:
    return type(exp).get_trainer not in (Exp.get_trainer, EYOLOXExp.get_trainer)


def reject_outdated_exp(exp: Exp, exp_file: str | None) -> None:
    parameters = signature(exp.get_data_loader).parameters
    takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if not ("cache_img" in parameters or takes_any_keyword or has_custom_trainer(exp)):
        raise EyoloxError(
            f"{exp_file or 'The Exp'} predates YOLOX 0.3.0: its get_data_loader has no cache_img. "
            "Add that argument, or give the data with --data DIR, which runs the Exp as it is."
        )


def get_data_loader(
    exp: Exp, batch_size: int, is_distributed: bool, no_aug: bool, cache: str | None
) -> Any:
    # Upstream's main changed this default, and has its launcher fill the cache instead.
    cache_img = signature(exp.get_data_loader).parameters.get("cache_img")
    if cache and cache_img and cache_img.default is None:
        exp.dataset = exp.get_dataset(cache=True, cache_type=cache)
    return exp.get_data_loader(
        batch_size=batch_size, is_distributed=is_distributed, no_aug=no_aug, cache_img=cache
    )


def add_data_hooks(exp: Exp) -> DataExp:
    """Return an Exp with the model and settings of `exp`, and our datasets and evaluator."""
    if isinstance(exp, DataExp) and not exp.has_custom_data():
        return exp
    base_class, names = DataExp if isinstance(exp, DataExp) else Exp, (*DATA_HOOKS, "get_evaluator")
    if overridden_methods := [
        n for n in names if getattr(type(exp), n, None) is not getattr(base_class, n)
    ]:
        logger.info(f"--data replaces the Exp's own {', '.join(overridden_methods)}")
    base_classes = (type(exp),) if base_class is DataExp else (DataExp, type(exp))
    members = {name: getattr(DataExp, name) for name in names} | {
        "__module__": type(exp).__module__
    }
    combined_exp: Any = object.__new__(type("Exp", base_classes, members))
    vars(combined_exp).update(vars(exp))
    if base_class is Exp:  # its attributes with the names of our settings have other semantics
        defaults = vars(DataExp())
        vars(combined_exp).update({key: defaults[key] for key in defaults.keys() - vars(Exp())})
    return combined_exp


def find_architecture(exp: Exp, network: YOLOX) -> Architecture | None:
    """Return None for a network with custom layers, which only its Exp can rebuild."""
    try:
        if isinstance(exp, EYOLOXExp):
            candidates = [exp.get_architecture()]
        else:
            sizes = (Architecture(exp.depth, exp.width, flag, exp.act) for flag in (False, True))
            candidates = list(map(convert_to_yolox, sizes))
    except EyoloxError, AttributeError:
        return None
    return next((a for a in candidates if a.matches_model(network, exp.num_classes)), None)


def get_evaluator(exp: Exp, *args: Any, **kwargs: Any) -> Any:
    evaluator = exp.get_evaluator(*args, **kwargs)
    loader = getattr(evaluator, "dataloader", None)
    if isinstance(loader, DataLoader) and loader.num_workers and loader.worker_init_fn is None:
        verify_worker_startup()
        loader.worker_init_fn = initialize_loader_worker
    return evaluator


def get_evaluation_dataset(evaluator: Any) -> Any:
    return getattr(getattr(evaluator, "dataloader", None), "dataset", None)


def count_evaluation_inputs(evaluator: Any) -> int:
    """Count the images or tiles that `evaluator` passes to the network; 0 if that is unknown."""
    dataset = get_evaluation_dataset(evaluator)
    if not getattr(evaluator, "tile_scales", ()):
        return len(dataset) if isinstance(dataset, Sized) else 0
    sizes = ((image.height, image.width) for image in dataset.split.images)
    return sum(count_tiles(hw, evaluator.img_size, evaluator.tile_scales) for hw in sizes)


def compute_evaluator_digest(evaluator: Any) -> str:
    """The digest differs where two evaluators are known to give one model different metrics."""
    names = "img_size", "confthre", "nmsthre", "tile_scales"
    settings = [getattr(evaluator, name, ()) for name in names]
    summary = [type(evaluator).__name__, count_evaluation_inputs(evaluator), settings]
    digest = hashlib.sha256(repr(summary).encode())
    for dataset in iter_leaf_datasets(get_evaluation_dataset(evaluator)):
        file_sizes = [os.path.getsize(image.path) for image in dataset.split.images]
        for values in (file_sizes, dataset.split.boxes_xyxy, dataset.split.class_ids):
            digest.update(np.asarray(values).tobytes())
    return digest.hexdigest()[:16]


def get_weight_settings(exp: Exp) -> tuple[str | None, str | None]:
    """Return `pretrained` and `teacher`, which only an `EYOLOXExp` is certain to have."""
    return getattr(exp, "pretrained", None), getattr(exp, "teacher", None)


def get_max_input_size(exp: Exp) -> tuple[int, int]:
    """Return the largest (height, width) of multi-scale training."""
    height, width = exp.input_size
    default_range = (0, height // STRIDE + exp.multiscale_range)
    max_height = max(STRIDE * getattr(exp, "random_size", default_range)[1], height)
    return max_height, max_height * width // height


def get_yolox_settings(exp: Exp, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the settings that turn `exp` into the YOLOX in `checkpoint`, if there are such."""
    if getattr(type(exp), "get_model", None) is not EYOLOXExp.get_model or has_custom_trainer(exp):
        return {}
    architecture = exp.get_architecture()
    yolox = replace(convert_to_yolox(architecture), head_widths=Architecture.head_widths)
    if architecture == yolox or not checkpoint.matches_architecture(yolox):
        return {}
    settings = dict(sorted(asdict(yolox).items() - asdict(architecture).items()))
    return settings | {"exp_name": f"yolox_for_{exp.exp_name}"}


def get_last_predictions(evaluator: Any) -> tuple[Split, Predictions] | None:
    """Return the detections of the last evaluation, or None if `evaluator` exposes none."""
    results = getattr(evaluator, "detections", None)
    split = getattr(get_evaluation_dataset(evaluator), "split", None)
    return (split, from_results(split, results)) if results is not None and split else None


def get_fingerprints(exp: Exp) -> SplitFingerprints:
    return exp.get_fingerprints() if isinstance(exp, DataExp) else SplitFingerprints()
