"""The difference in AP between two rows, with an interval that pairs them on the same images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from eyolox.data.metrics.bootstrap import compute_margin, get_t_quantile
from eyolox.evaluation.report import Report


class Difference(NamedTuple):
    mean: float
    lower_bound: float  # of the 95% interval
    upper_bound: float


def compute_difference(reports: Sequence[Report], baseline_reports: Sequence[Report]) -> Difference:
    """Each report is a seed. The two rows' training noise is pooled, if either has several."""
    rows = reports, baseline_reports
    aps = [[report["AP"] for report in row] for row in rows]
    samples = [np.mean([report.resampled_aps for report in row], 0) for row in rows]
    margin = compute_margin(np.subtract(*samples), reports[0].bootstrap.group_count)
    if degrees_of_freedom := len(reports) + len(baseline_reports) - 2:
        pooled_variance = sum(np.var(row) * len(row) for row in aps) / degrees_of_freedom
        standard_error = np.sqrt(pooled_variance * sum(1 / len(row) for row in rows))
        margin = float(np.hypot(margin, get_t_quantile(degrees_of_freedom) * standard_error))
    mean = float(np.mean(aps[0]) - np.mean(aps[1]))
    return Difference(mean, max(mean - margin, -1), min(mean + margin, 1))
