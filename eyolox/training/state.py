"""Saving a trainer's state in a checkpoint, and restoring it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import Tensor, nn
from yolox.models import YOLOX
from yolox.utils import gather, get_rank, get_world_size

from eyolox.checkpoints.checkpoint import Checkpoint
from eyolox.errors import CheckpointError
from eyolox.training.config import TrainConfig
from eyolox.training.ema import FusedModelEMA
from eyolox.training.progress import Progress


@dataclass(frozen=True)
class TrainingState:
    """The components that change during a run."""

    network: YOLOX
    optimizer: torch.optim.Optimizer
    ema: FusedModelEMA | None
    adapters: nn.Module  # to a teacher's widths
    scaler: torch.amp.GradScaler

    @property
    def models(self) -> list[YOLOX]:
        return [self.network, self.ema.ema] if self.ema else [self.network]

    def capture_entries(self, progress: Progress) -> dict[str, Any]:
        """Return a checkpoint's entries. Every rank must call this; only rank 0's are complete."""
        # Each process keeps its own BatchNorm statistics.
        statistics = [{name: b.cpu() for name, b in m.named_buffers()} for m in self.models]
        return {
            "start_epoch": progress.completed_epoch_count,
            "model": _get_contiguous_state(self.models[-1]),
            "optimizer": self.optimizer.state_dict(),
            "resume": {
                "progress": msgspec.to_builtins(progress),
                "raw_model": _get_contiguous_state(self.network) if self.ema else None,
                "ema_updates": self.ema.updates if self.ema else 0,
                "adapters": self.adapters.state_dict(),
                "scaler": self.scaler.state_dict(),
                "other_statistics": gather(statistics)[1:] if get_world_size() > 1 else [],
            },
        }

    def load_checkpoint(
        self, checkpoint: Checkpoint, step: int, retained_keys: Collection[str]
    ) -> None:
        """Load the result of `capture_entries`, or the subset in upstream's checkpoints.

        The optimizer keeps the Exp's values for `retained_keys`, which the user may have changed.
        """
        resume = checkpoint.entries.get("resume", {})
        saved_groups = checkpoint.entries["optimizer"]["param_groups"]
        for model in self.models:
            checkpoint.load_into(model)
        components = {"raw_model": self.network, "adapters": self.adapters, "scaler": self.scaler}
        is_same_type = ("betas" in saved_groups[0]) == ("betas" in self.optimizer.defaults)
        if not is_same_type or len(saved_groups) != len(self.optimizer.param_groups):
            raise CheckpointError(
                f"{checkpoint.path} was trained with another optimizer or teacher. Resume with "
                "those, or start a new run from it: -c without --resume."
            )
        for name, component in components.items():
            if resume.get(name):
                component.load_state_dict(resume[name])
        retained_values = [
            {k: group[k] for k in retained_keys if k in group}
            for group in self.optimizer.param_groups
        ]
        self.optimizer.load_state_dict(checkpoint.entries["optimizer"])
        for group, values in zip(self.optimizer.param_groups, retained_values, strict=True):
            group.update(values)
        for parameter, state in self.optimizer.state.items():  # fused steps need equal layouts
            for name, value in state.items():
                if torch.is_tensor(value) and value.dim() == 4:
                    state[name] = torch.empty_like(parameter).copy_(value)
        if self.ema:
            self.ema.updates = resume.get("ema_updates") or step
        other_statistics = resume.get("other_statistics", [])
        if get_rank() and len(other_statistics) + 1 == get_world_size():
            for model, statistics in zip(
                self.models, other_statistics[get_rank() - 1], strict=False
            ):
                model.load_state_dict(statistics, strict=False)


def load_progress(checkpoint: Checkpoint | None, config: TrainConfig) -> Progress:
    """Return the progress in the resumed `checkpoint`, or that of a new run."""
    progress = Progress(config.seed, input_size := config.exp_settings["input_size"])
    if checkpoint is None:
        return progress
    entries = checkpoint.entries
    if not {"optimizer", "start_epoch"} <= entries.keys():
        raise CheckpointError(
            f"{checkpoint.path} holds no training state to resume. To start a new run from "
            "its weights, omit --resume."
        )
    progress.epoch = entries["start_epoch"]  # all that upstream's checkpoints have
    if "resume" in entries:
        progress = msgspec.convert(entries["resume"]["progress"], Progress)
        progress.steps_taken = progress.steps_taken or progress.step  # version 1 lacks it
    if config.exp_settings["seed"] is not None:
        progress.seed = config.seed
    if {"input_size", "random_size", "multiscale_range"} & set(config.changed_settings):
        progress.input_size = input_size
    if config.initial_weights.start_epoch is not None:
        progress.start_epoch(config.initial_weights.start_epoch - 1)
    return progress


def is_finite(entries: dict[str, Any]) -> bool:
    values = [value for value in entries["model"].values() if value.is_floating_point()]
    return bool(torch.stack(torch._foreach_norm(values, torch.inf)).isfinite().all())


def _get_contiguous_state(model: nn.Module) -> dict[str, Tensor]:
    return {name: value.contiguous() for name, value in model.state_dict().items()}
