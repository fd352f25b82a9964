"""The rule that decides whether an evaluated epoch becomes the best checkpoint."""

from typing import Any

import numpy as np
from msgspec import Struct

from eyolox.data.metrics.bootstrap import Bootstrap, Interval, compute_margin
from eyolox.data.metrics.coco_ap import IOU_THRESHOLDS
from eyolox.data.metrics.matching import match_detections
from eyolox.exp.adapter import get_last_predictions


class ValidationResult(Struct, frozen=True):
    """Only `ap` is known where the evaluator exposes no detections."""

    ap: float = 0.0
    resampled_aps: tuple[float, ...] = ()
    group_count: int = 0
    interval: Interval | None = None

    @staticmethod
    def from_evaluator(ap: float, evaluator: Any) -> ValidationResult:
        if (last_predictions := get_last_predictions(evaluator)) is None:
            return ValidationResult(ap)
        split, predictions = last_predictions
        bootstrap = Bootstrap.from_split(split)
        aps = bootstrap.resample_ap(split, match_detections(split, predictions, IOU_THRESHOLDS))
        interval = bootstrap.compute_interval(float(ap), aps)
        return ValidationResult(ap, tuple(aps.tolist()), bootstrap.group_count, interval)

    def is_clearly_above(self, other: ValidationResult) -> bool:
        """Return whether the paired 95% interval of the difference excludes 0."""
        if not (self.resampled_aps and other.resampled_aps):
            return self.ap > other.ap
        differences = np.subtract(self.resampled_aps, other.resampled_aps)
        return self.ap - other.ap > compute_margin(differences, self.group_count)


def is_new_best(result: ValidationResult, peak: ValidationResult, recipe: str) -> bool:
    """`peak` has the highest AP so far. Compared with the last best, a slow decline would pass."""
    if recipe == "finetune":
        return not peak.is_clearly_above(result)
    return result.ap > peak.ap or peak.ap == 0  # upstream's rule
