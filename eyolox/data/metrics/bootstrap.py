"""The uncertainty of AP, from resampling the groups of similar images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eyolox.data.dataset import Split
from eyolox.data.duplicates import Group, SimilarityGraph
from eyolox.data.metrics.coco_ap import integrate_precision
from eyolox.data.metrics.matching import IGNORED, Matches, get_target_mask

RESAMPLE_COUNT = 200
MIN_GROUP_COUNT = 5
_BIAS_FACTOR = 3  # resampling reveals only part of the bias, since it draws no new images
_MAX_CHUNK_ELEMENTS = 2**22

Interval = tuple[float, float]


@dataclass(frozen=True)
class Bootstrap:
    """Resamples of a split. Equal images get equal resamples, so two models' APs are paired."""

    weights: NDArray[np.float32]  # (resample, image): how often the image is drawn
    group_count: int
    has_subdivided_groups: bool = False  # there were too few groups, so their parts are resampled

    @staticmethod
    def from_split(split: Split) -> Bootstrap:
        graph = SimilarityGraph(split.paths)
        groups = full_groups = graph.find_groups()
        if len(groups) < MIN_GROUP_COUNT:
            groups = graph.find_groups(len(split) // MIN_GROUP_COUNT)
        return Bootstrap.from_groups(groups, len(groups) > len(full_groups))

    @staticmethod
    def from_groups(groups: Sequence[Group], has_subdivided_groups: bool = False) -> Bootstrap:
        count, rng = len(groups), np.random.default_rng(0)
        draws = rng.multinomial(count, np.full(count, 1 / count), RESAMPLE_COUNT)
        group_indices = np.repeat(np.arange(count), [*map(len, groups)])
        weights = draws.astype(np.float32)[:, group_indices[np.argsort(np.concatenate(groups))]]
        return Bootstrap(weights, count, has_subdivided_groups)

    def resample_ap(self, split: Split, matches: Matches) -> NDArray[np.float64]:
        """Return each resample's AP over the IoU thresholds of `matches`; NaN without labels."""
        label_images, target_mask = split.get_box_image_indices(), get_target_mask(split)
        sums, class_counts = np.zeros((2, len(self.weights)))
        detected_ids = matches.class_ids
        for class_id in np.unique(split.class_ids[target_mask]):
            class_matches = matches.select_subset(detected_ids == class_id)
            images = label_images[target_mask & (split.class_ids == class_id)]
            label_counts = self.weights @ np.bincount(images, minlength=len(split))
            class_counts += label_counts > 0
            step = max(_MAX_CHUNK_ELEMENTS // max(len(class_matches.detections), 1), 1)
            for rows in (slice(start, start + step) for start in range(0, len(sums), step)):
                weights = self.weights[rows, class_matches.image_indices]
                sums[rows] += _compute_class_ap(weights, class_matches, label_counts[rows])
        return sums / np.where(class_counts, class_counts, np.nan)

    def compute_interval(self, ap: float, samples: NDArray[np.float64]) -> Interval:
        """AP is too high on few images. The interval extends further on the side of that bias."""
        bias = _BIAS_FACTOR * (float(np.nanmean(samples)) - ap)
        margin = compute_margin(samples, self.group_count)
        # Where all groups agree, as at AP 1, this fraction of others could still differ entirely.
        unseen_fraction = 1 - 0.05 ** (1 / self.group_count)
        lower_bound = ap - max(margin + max(bias, 0), unseen_fraction * ap)
        upper_bound = ap + max(margin - min(bias, 0), unseen_fraction * (1 - ap))
        return max(lower_bound, 0.0), min(upper_bound, 1.0)


def compute_margin(samples: NDArray[np.float64], group_count: int) -> float:
    """Return half the width of a 95% interval, by Student's t, since groups may be few."""
    if group_count < 2:
        return np.inf
    correction = np.sqrt(group_count / (group_count - 1))
    return float(get_t_quantile(group_count - 1) * correction * np.nanstd(samples))


def get_t_quantile(degrees_of_freedom: int) -> float:
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(degrees_of_freedom, 0.975))


def _compute_class_ap(weights: NDArray[Any], matches: Matches, label_counts: NDArray[Any]) -> Any:
    """`weights` is (resample, detection). Only the true positives are visited for each IoU."""
    detection_counts, aps = weights.cumsum(1), []
    for label_indices in matches.label_indices:
        rows = np.flatnonzero((label_indices >= 0) | (label_indices == IGNORED))
        is_true, matched_weights = label_indices[rows] >= 0, weights[:, rows]
        counts = detection_counts[:, rows] - (matched_weights * ~is_true).cumsum(1)
        true_counts = matched_weights[:, is_true].cumsum(1)
        aps.append(integrate_precision(true_counts, counts[:, is_true], label_counts))
    return np.mean(aps, 0)
