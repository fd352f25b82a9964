"""Training progress: the state that a resume needs besides the weights and the optimizer."""

from msgspec import Struct, field

from eyolox.checkpoints.pretrained import FREEZABLE_STAGES
from eyolox.data.metrics.bootstrap import Interval
from eyolox.training.best_epoch import ValidationResult


class Progress(Struct):
    seed: int
    input_size: tuple[int, int]  # of the next batch
    epoch: int = 0  # the current one, from 0
    # It equals `steps_per_epoch` while only the epoch's evaluation is left.
    step_in_epoch: int = field(default=0, name="done")
    steps_per_epoch: int = 0
    steps_taken: int = 0  # fewer than `step` where epochs were shortened or skipped
    accumulation_steps: int = field(default=1, name="parts")
    frozen_step_counts: list[int] = field(default_factory=lambda: [0] * len(FREEZABLE_STAGES))
    forces_fp32: bool = False  # set once the loss keeps overflowing in fp16
    validation_digest: str = field(default="", name="validation")  # of the data of the best AP
    best_epoch: int = 0  # from 1
    best_interval: Interval | None = None  # of that epoch's AP
    peak: ValidationResult | None = None  # with the highest AP
    seconds: float = 0.0  # since the first step, without the time that the run was stopped
    setup_seconds: float = 0.0  # before the first step
    evaluation_seconds: float = 0.0  # of the last evaluation
    evaluation_steps: float = 0.0  # the steps that would train on as many images as it evaluates
    loss_sums: dict[str, float] = {}  # over this epoch's steps
    history: list[dict[str, int | float]] = []  # the metrics of each epoch

    @property
    def step(self) -> int:
        return self.epoch * self.steps_per_epoch + self.step_in_epoch

    @property
    def completed_epoch_count(self) -> int:
        return self.epoch + (self.step_in_epoch == self.steps_per_epoch)

    def start_epoch(self, epoch: int) -> None:
        self.epoch, self.step_in_epoch, self.loss_sums = epoch, 0, {}

    def add_step(self, losses: dict[str, float]) -> None:
        self.step_in_epoch, self.steps_taken = self.step_in_epoch + 1, self.steps_taken + 1
        self.loss_sums |= {name: self.loss_sums.get(name, 0) + x for name, x in losses.items()}

    def finish_epoch(self, **metrics: float) -> dict[str, float]:
        losses = {name: loss_sum / self.step_in_epoch for name, loss_sum in self.loss_sums.items()}
        self.history.append({"epoch": self.epoch + 1, **losses, **metrics, "seconds": self.seconds})
        self.start_epoch(self.epoch + 1)
        return self.history[-1]
