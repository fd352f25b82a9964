"""The `Trainer` hook interface, and the hooks that can stop training."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from loguru import logger
from torch import Tensor

from eyolox.training.callbacks import Callback, Epoch

if TYPE_CHECKING:
    from eyolox.training.trainer import Trainer


class Hook:
    """A trainer calls these methods in this order."""

    def before_train(self, trainer: Trainer) -> None: ...

    def before_step(self, trainer: Trainer, images: Tensor, labels: Tensor) -> None: ...

    def after_step(self, trainer: Trainer) -> None: ...

    def before_checkpoint(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        """An epoch has ended. A change of `trainer.progress` here is saved with it."""

    def should_stop(self, epoch: Epoch) -> bool:
        return False

    def after_epoch(self, trainer: Trainer, epoch: Epoch) -> None: ...

    def after_train(self, trainer: Trainer) -> None: ...

    def close(self) -> None:
        """Called after a failure too, even one before `before_train`."""


class EarlyStopping(Hook):
    """Skips to the no-augmentation phase after `patience` epochs without a new best checkpoint."""

    def __init__(self, patience: int) -> None:
        self.patience = patience

    def before_checkpoint(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        has_stalled = 0 < self.patience <= metrics["epoch"] - trainer.progress.best_epoch
        if "AP" in metrics and has_stalled and not trainer.schedule.is_no_aug_phase():
            trainer.progress.start_epoch(trainer.schedule.first_no_aug_epoch)
            logger.info(f"No better AP in {self.patience} epochs: turning mosaic off")


class UserCallbacks(Hook):
    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self.callbacks = callbacks

    def should_stop(self, epoch: Epoch) -> bool:
        results = [callback(epoch) for callback in self.callbacks]
        # Only `True` stops the run: a lambda callback may return an unrelated truthy value.
        return any(result is True or result is np.True_ for result in results)
