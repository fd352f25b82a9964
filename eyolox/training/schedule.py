"""When a run turns mosaic off, evaluates and ends: by epochs, or by elapsed time."""

import math

import numpy as np
from yolox.exp import Exp
from yolox.utils import LRScheduler

from eyolox.training.progress import Progress
from eyolox.training.recipes import compute_min_warmup_epochs

SHUTDOWN_SECONDS = 3  # for the last checkpoint, the plots and Python's exit
MAX_EVALUATION_COUNT = 20
MIN_TRAINING_TO_EVALUATION_RATIO = 8


class Schedule:
    """The Exp's own schedule, as upstream's trainer follows it."""

    def __init__(self, exp: Exp, progress: Progress, evaluates_final_epochs: bool = False) -> None:
        self.exp, self.progress, self.evaluates_final_epochs = exp, progress, evaluates_final_epochs
        # Upstream disables mosaic one epoch earlier than `no_aug_epochs` specifies.
        self.first_no_aug_epoch = exp.max_epoch - exp.no_aug_epochs - 1

    @property
    def completed_fraction(self) -> float:
        return self.progress.step / self.step_count

    @property
    def epoch_count(self) -> int:
        return self.exp.max_epoch

    @property
    def step_count(self) -> float:
        return self.epoch_count * self.progress.steps_per_epoch

    @property
    def remaining_seconds(self) -> float:
        progress = self.progress
        return progress.seconds / len(progress.history) * (self.epoch_count - progress.epoch)

    def is_no_aug_phase(self) -> bool:
        return self.progress.epoch >= self.first_no_aug_epoch

    def should_end_epoch(self, uses_mosaic: bool) -> bool:
        return self.progress.step_in_epoch >= self.progress.steps_per_epoch

    def should_evaluate(self) -> bool:
        epoch_number = self.progress.epoch + 1
        is_due = epoch_number % self.exp.eval_interval == 0 or epoch_number >= self.epoch_count
        return is_due or (self.evaluates_final_epochs and self.is_no_aug_phase())

    def is_complete(self) -> bool:
        return self.progress.epoch >= self.epoch_count


class TimeBasedSchedule(Schedule):
    """The same phases, scaled to `budget` seconds. An epoch ends early where a phase does."""

    def __init__(self, exp: Exp, progress: Progress, budget: float) -> None:
        super().__init__(exp, progress)
        self.budget = budget

    @property
    def evaluation_seconds(self) -> float:
        """Until one is timed: evaluating an image takes about as long as training on one."""
        progress = self.progress
        estimated_seconds = (
            progress.evaluation_steps * progress.seconds / max(progress.steps_taken, 1)
        )
        return progress.evaluation_seconds or estimated_seconds

    @property
    def completed_fraction(self) -> float:
        usable_seconds = self.budget - self.progress.setup_seconds - SHUTDOWN_SECONDS
        training_seconds = max(usable_seconds - self.evaluation_seconds, usable_seconds / 2)
        return min(self.progress.seconds / training_seconds, 1) if training_seconds > 0 else 1

    @property
    def step_count(self) -> float:
        """An estimate, as `epoch_count` is."""
        return self.progress.steps_taken / self.completed_fraction if self.completed_fraction else 0

    @property
    def epoch_count(self) -> int:
        progress = self.progress
        steps = progress.step_in_epoch + self.step_count * (1 - self.completed_fraction)
        return max(progress.epoch + math.ceil(steps / progress.steps_per_epoch), 1)

    @property
    def remaining_seconds(self) -> float:
        return max(self.budget - self.progress.setup_seconds - self.progress.seconds, 0)

    def is_no_aug_phase(self) -> bool:
        return self.completed_fraction >= self.first_no_aug_epoch / self.exp.max_epoch

    def should_end_epoch(self, uses_mosaic: bool) -> bool:
        progress, fraction = self.progress, self.completed_fraction
        # The last evaluation's time can be reserved better once one has been timed.
        needs_timing = (
            fraction >= 0.5 and not progress.evaluation_seconds and self.should_evaluate()
        )
        ends_early = fraction >= 1 or needs_timing or (uses_mosaic and self.is_no_aug_phase())
        return super().should_end_epoch(uses_mosaic) or (ends_early and progress.step_in_epoch > 0)

    def should_evaluate(self) -> bool:
        progress, evaluation_seconds = self.progress, self.evaluation_seconds
        last_evaluation_time = max(
            (row["seconds"] for row in progress.history if "AP" in row), default=0
        )
        interval = max(
            self.budget / MAX_EVALUATION_COUNT,
            MIN_TRAINING_TO_EVALUATION_RATIO * evaluation_seconds,
        )
        is_due = (
            progress.seconds - last_evaluation_time >= interval
            and self.remaining_seconds > 5 * evaluation_seconds
        )
        return self.completed_fraction >= 1 or is_due

    def is_complete(self) -> bool:
        progress = self.progress
        is_evaluated = bool(progress.history) and "AP" in progress.history[-1]
        return self.completed_fraction >= 1 and not progress.step_in_epoch and is_evaluated


class TimeBasedLRScheduler:
    """Queries an Exp's scheduler at the step that corresponds to the elapsed time."""

    def __init__(
        self, scheduler: LRScheduler, schedule: TimeBasedSchedule, is_finetuning: bool
    ) -> None:
        self.scheduler, self.schedule, self.is_finetuning = scheduler, schedule, is_finetuning

    def update_lr(self, _: int) -> float:
        schedule, exp = self.schedule, self.schedule.exp
        epoch = schedule.completed_fraction * exp.max_epoch
        # The recipe could not apply its minimum, since the step count is known only at run time.
        steps_per_epoch = max(schedule.step_count, 1) / exp.max_epoch
        min_warmup = compute_min_warmup_epochs(exp.max_epoch, steps_per_epoch)
        if self.is_finetuning and 0 < exp.warmup_epochs < min_warmup:
            epoch = np.interp(
                epoch, (0, min_warmup, exp.max_epoch), (0, exp.warmup_epochs, exp.max_epoch)
            )
        return self.scheduler.update_lr(float(epoch) * schedule.progress.steps_per_epoch)
