"""The value that a run passes to the user's callbacks after each epoch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Epoch:
    number: int  # from 1
    epochs: int  # of the complete run; under a time budget, an estimate
    figures: dict[str, float]  # a row of `results.csv`; AP and AP50 only if it was evaluated
    is_best: bool  # it has just become `best_ckpt.pth`
    folder: Path


Callback = Callable[[Epoch], object]  # returning True ends the run
