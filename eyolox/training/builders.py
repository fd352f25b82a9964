"""Building the parts of a run from its `TrainConfig`."""

import os
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from yolox.exp import Exp
from yolox.utils import get_world_size, is_main_process

from eyolox.checkpoints.checkpoint import CheckpointCache
from eyolox.data.dataset import Split
from eyolox.distributed.launch import Launch
from eyolox.distributed.workers import verify_worker_startup
from eyolox.exp.data_exp import DataExp
from eyolox.exp.loader import apply_settings, open_exp
from eyolox.training.callbacks import Callback
from eyolox.training.config import TrainConfig
from eyolox.training.hooks import EarlyStopping, Hook, UserCallbacks
from eyolox.training.initial_weights import load_initial_weights
from eyolox.training.loggers import ExperimentLogger
from eyolox.training.monitor import ProgressLogger, ResultWriter
from eyolox.training.stage_freezer import StageFreezer
from eyolox.training.thread_balancer import ThreadBalancer
from eyolox.upstream.checkpoints import write_checkpoint


def build_exp(config: TrainConfig, splits: Mapping[str, Split]) -> Exp:
    """Apply only the settings that the Exp lacks, since on another node its paths may differ."""
    exp, defaults = open_exp(config.model, config.data), config.exp_defaults
    settings = config.exp_settings.items()
    apply_settings(exp, {k: v for k, v in settings if k not in defaults or defaults[k] != v})
    exp.output_dir = str(config.run_directory.parent)
    if isinstance(exp, DataExp):
        exp.use_splits(splits)
        exp.use_fingerprints(config.fingerprints)
    return exp


def build_hooks(config: TrainConfig, callbacks: Sequence[Callback]) -> list[Hook]:
    hooks: list[Hook] = [EarlyStopping(config.patience)]
    if fractions := config.exp_settings.get("freeze_fractions"):
        hooks.append(StageFreezer(fractions))
    # Other ranks would count as load, and only Linux reports the CPU time of ended workers.
    can_measure_load = get_world_size() == 1 and sys.platform == "linux"
    if can_measure_load and not (config.on_gpu or os.environ.get("OMP_NUM_THREADS")):
        hooks.append(ThreadBalancer())
    if is_main_process():
        hooks += [
            UserCallbacks(callbacks),
            ProgressLogger(),
            ResultWriter(),
            ExperimentLogger(config),
        ]
    return hooks


def make_upstream_args(config: TrainConfig, launch: Launch) -> Namespace:
    """Return the flags that upstream's `tools/train.py` would have parsed."""
    weights, exp_file = config.initial_weights, config.model.exp_file
    flags = msgspec.structs.asdict(launch.options)
    flags |= {
        key: getattr(config, key) for key in ("batch_size", "cache", "fp16", "occupy", "logger")
    }
    flags.update(name=config.model.name, exp_file=exp_file and str(exp_file), ckpt=weights.path)
    flags.update(
        resume=weights.resume, start_epoch=weights.start_epoch, opts=list(config.overrides)
    )
    flags.update(experiment_name=config.run_directory.name, devices=launch.local_size)
    return Namespace(**flags)


def build_custom_trainer(
    exp: Exp,
    config: TrainConfig,
    launch: Launch,
    checkpoints: CheckpointCache,
    temporary_directory: Path,
) -> Any:
    """Build a custom trainer, and pass the initial weights as its `-c` argument."""
    args, weights = make_upstream_args(config, launch), config.initial_weights
    if exp.data_num_workers:
        verify_worker_startup()
    entries = None
    if weights.load_full_model:
        if not is_main_process():  # its node may not have the file
            entries = checkpoints[args.ckpt].entries
    elif weights.path or config.recipe == "finetune":
        network = build_exp(config, {}).get_model()
        load_initial_weights(network, weights, config.recipe, checkpoints)
        entries = {"model": network.state_dict()}
    if entries is not None:
        args.ckpt = str(temporary_directory / "initial.pth")
        write_checkpoint(entries, [args.ckpt])
    return exp.get_trainer(args)
