"""Freezing the backbone's early stages in turn, which avoids their backward pass."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from eyolox.checkpoints.pretrained import BACKBONE_PREFIX, FREEZABLE_STAGES
from eyolox.training.fast.model import FastModel
from eyolox.training.hooks import Hook

if TYPE_CHECKING:
    from eyolox.training.trainer import Trainer

# Running statistics lag behind the weights, or are another dataset's, so they are measured first.
CALIBRATION_STEP_COUNT = 8


class StageFreezer(Hook):
    """Freezes each group of stages from its fraction of the run on."""

    def __init__(self, fractions: tuple[float, ...]) -> None:
        self._fractions = fractions

    def before_train(self, trainer: Trainer) -> None:
        counts = trainer.progress.frozen_step_counts
        for index, fraction in enumerate(self._fractions):
            if trainer.schedule.completed_fraction < fraction:  # resumed with more epochs
                counts[index] = 0
            elif counts[index]:
                _freeze_group(trainer, index)

    def before_step(self, trainer: Trainer, images: Tensor, labels: Tensor) -> None:
        counts = trainer.progress.frozen_step_counts
        for index, fraction in enumerate(self._fractions):
            is_frozen = counts[index] or trainer.schedule.completed_fraction >= fraction
            if is_frozen and counts[index] <= CALIBRATION_STEP_COUNT:
                counts[index] += 1
                _freeze_group(trainer, index)


def _freeze_group(trainer: Trainer, index: int) -> None:
    trainer.release_graph()
    for name in FREEZABLE_STAGES[index]:
        stage = trainer.network.get_submodule(BACKBONE_PREFIX + name)
        _freeze_stage(trainer.model, stage, trainer.progress.frozen_step_counts[index])


def _freeze_stage(model: nn.Module, stage: nn.Module, step_count: int) -> None:
    """Fix the weights at once, and the statistics after they have been measured with those."""
    stage.requires_grad_(False)
    for layer in stage.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1 / step_count  # the mean since the first frozen step
    if step_count > CALIBRATION_STEP_COUNT:
        stage.eval()
        for module in model.modules():
            if isinstance(module, FastModel):
                module.fuse_frozen_stage(stage)
