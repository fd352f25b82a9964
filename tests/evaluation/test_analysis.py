"""AP's interval, the types of error, the thresholds, and the choice of the best epoch."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eyolox.comparison.statistics import compute_difference
from eyolox.data.coco_export import to_coco
from eyolox.data.metrics.bootstrap import Bootstrap
from eyolox.data.metrics.coco_ap import IOU_THRESHOLDS, compute_coco_metrics
from eyolox.data.metrics.matching import match_detections
from eyolox.data.metrics.predictions import to_results
from eyolox.data.metrics.thresholds import ThresholdOptions
from eyolox.data.metrics.tide import compute_error_costs
from eyolox.data.splits import reorder_classes
from eyolox.errors import OptionError
from eyolox.evaluation.report import build_report
from eyolox.training.best_epoch import ValidationResult, is_new_best
from tests.data.scenes import make_scene, write_images
from tests.evaluation.support import make_perfect_predictions, make_random_case, make_split

BOX, OTHER_BOX, BACKGROUND_BOX = [0, 0, 50, 50], [100, 0, 150, 50], [500, 500, 550, 550]


def write_split_images(split, directory, seeds=None):
    paths = write_images(directory, map(make_scene, seeds or range(len(split))))
    images = (replace(image, path=path) for image, path in zip(split.images, paths, strict=True))
    return replace(split, images=tuple(images))


def make_predictions(split, detected_mask):
    """Return perfect detections in the images of `found_mask`, and none in the others."""
    pairs = zip(make_perfect_predictions(split), detected_mask, strict=True)
    return [rows if is_detected else rows[:0] for rows, is_detected in pairs]


@given(st.integers(0, 10**6), st.sampled_from(["crowd", "difficult"]))
def test_weighted_ap_equals_coco_ap_of_the_repeated_images(seed, flag):
    split, predictions = make_random_case(seed, flag)
    indices = np.random.default_rng(seed).integers(0, len(split), len(split))
    bootstrap = Bootstrap(np.bincount(indices, minlength=len(split))[None].astype("f"), len(split))
    (actual,) = bootstrap.resample_ap(split, match_detections(split, predictions, IOU_THRESHOLDS))
    resample = split.select_subset(indices, "val")
    resample = replace(resample, images=split.images)  # for unique ids
    results = to_results(resample, [predictions[index] for index in indices])
    expected = compute_coco_metrics(to_coco(resample), results).values["AP"]
    assert actual == pytest.approx(expected, abs=1e-6)


def test_interval_covers_the_true_ap():
    split, rng = make_split([[[*BOX, 0]]] * 40), np.random.default_rng(0)
    bootstrap, intervals = Bootstrap.from_groups([[index] for index in range(40)]), []
    for detected_mask in rng.random((1000, 40)) < 0.6:  # AP equals the fraction found
        matches = match_detections(split, make_predictions(split, detected_mask))
        samples = bootstrap.resample_ap(split, matches)
        intervals.append(bootstrap.compute_interval(detected_mask.mean(), samples))
    lower_bounds, upper_bounds = np.transpose(intervals)
    assert 0.92 <= np.mean((lower_bounds <= 0.6) & (upper_bounds >= 0.6)) <= 0.99


def test_perfect_ap_on_few_images_is_uncertain(tmp_path):
    split = write_split_images(make_split([[[*BOX, 0]]] * 9), tmp_path)
    report = build_report(split, make_perfect_predictions(split))
    assert report["AP_interval"] == pytest.approx([0.717, 1], abs=0.001)


def test_copies_do_not_narrow_the_interval(tmp_path):
    widths = []
    for name, seeds in {"distinct": range(40), "copies": [i // 4 for i in range(40)]}.items():
        split = write_split_images(make_split([[[*BOX, 0]]] * 40), tmp_path / name, seeds)
        report = build_report(split, make_predictions(split, np.arange(40) < 20))
        widths.append(np.ptp(report["AP_interval"]))
    assert widths[1] > 1.8 * widths[0]


def test_ap_without_near_copies_omits_them(tmp_path):
    split = write_split_images(make_split([[[*BOX, 0]]] * 4), tmp_path / "val")
    training_paths = write_images(tmp_path / "train", [make_scene(i)[:, ::-1] for i in (0, 1)])
    split = replace(split, training_paths=tuple(training_paths))
    report = build_report(split, make_predictions(split, [True, True, False, False]))
    assert (report["near_copies"], report["AP_without_near_copies"]) == (2, 0)
    assert report["AP"] == pytest.approx(51 / 101) and "2 of the 4 images" in str(report)


@pytest.mark.parametrize(
    ("name", "errors", "is_second_detected", "expected"),
    [
        ("localization", [[120, 0, 170, 50, 0.9, 0]], False, (1 - 25.5 / 101) / 2),
        ("classification", [[*OTHER_BOX, 0.9, 1]], False, (50 / 101 + 0.5) / 2),
        ("duplicate", [[*BOX, 0.7, 0]], True, 50 / 3 / 101 / 2),
        ("background", [[*BACKGROUND_BOX, 0.9, 0]], True, 1 / 3 / 2),
        ("both", [[120, 0, 170, 50, 0.9, 1]], True, 0.5 / 2),
        ("missed", [], False, 50 / 101 / 2),
    ],
)
def test_each_error_type_has_its_cost(name, errors, is_second_detected, expected):
    dog_box = [0, 200, 50, 250]
    split = make_split([[[*BOX, 0], [*OTHER_BOX, 0], [*dog_box, 1]]])
    rows = [
        [*BOX, 0.8, 0],
        [*dog_box, 0.8, 1],
        *errors,
        *[[*OTHER_BOX, 0.6, 0]] * is_second_detected,
    ]
    costs = compute_error_costs(split, match_detections(split, [np.array(rows)]))
    assert {key: cost for key, cost in costs.items() if cost} == {name: pytest.approx(expected)}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (0.55, 0.75, 0.75)),
        ({"min_recall": 0.5}, (0.75, 1, 0.5)),
        ({"min_recall": 1}, (0.15, 4 / 7, 1)),
        ({"min_precision": 0.7}, (0.55, 0.75, 0.75)),
        ({"conf": 0.6865}, (0.6865, 2 / 3, 0.5)),
        ({"min_recall": 1, "min_precision": 0.7}, None),
    ],
)
def test_threshold_meets_the_minima(options, expected):
    split = make_split([[[*BOX, 0]], [[*BOX, 0]], [], [[*BOX, 0]], [], [], [[*BOX, 0]]])
    predictions = [np.array([[*BOX, score / 10, 0]]) for score in range(9, 2, -1)]
    report = build_report(split, predictions, ThresholdOptions(**options))
    point = report["operating_point"]
    actual = point and (point["confidence"], point["precision"], point["recall"])
    assert actual == pytest.approx(expected)
    assert ("No confidence" in str(report)) == (expected is None)


def test_invalid_minimum_is_rejected():
    with pytest.raises(OptionError, match="min_recall"):
        ThresholdOptions(min_recall=90)


def test_precision_has_the_nms_of_predict_and_omits_undeclared_classes():
    split = reorder_classes(make_split([[[*BOX, 0]]], ["cat", "dog"]), ("cat", "dog", "fox"))
    rows = [[*BOX, 0.8, 0], [0, 15, 50, 65, 0.7, 0], [*OTHER_BOX, 0.9, 2], [*OTHER_BOX, 0.6, 1]]
    report = build_report(split, [np.array(rows)], ThresholdOptions(conf=0.5))
    assert (report["best_f1"]["f1"], report["operating_point"]["precision"]) == (1, 0.5)
    assert report["class_metrics"] == {
        "cat": {"boxes": 1, "detections": 1, "precision": 1, "recall": 1},
        "dog": {"boxes": 0, "detections": 1, "precision": 0, "recall": 0},
    }


def evaluate_epoch(split, detected_mask):
    bootstrap = Bootstrap.from_groups([[index] for index in range(len(split))])
    predictions = make_predictions(split, detected_mask)
    samples = bootstrap.resample_ap(split, match_detections(split, predictions))
    return ValidationResult(build_report(split, predictions)["AP"], tuple(samples), len(split))


def test_only_a_resolvable_lead_beats_a_later_epoch():
    split = make_split([[[*BOX, 1]], *[[[*BOX, 0]]] * 6])
    lucky_epoch, later_epoch = (evaluate_epoch(split, np.arange(7) == i) for i in (0, 1))
    assert lucky_epoch.ap > 5 * later_epoch.ap
    assert is_new_best(later_epoch, lucky_epoch, "finetune")
    assert not is_new_best(later_epoch, lucky_epoch, "paper")

    split = make_split([[[*BOX, 0]]] * 100)
    peak, worse_epoch = (evaluate_epoch(split, np.arange(100) < count) for count in (60, 52))
    assert not is_new_best(worse_epoch, peak, "finetune")  # unpaired, this would be noise


def test_difference_is_paired_and_widens_with_training_noise(tmp_path):
    split = write_split_images(make_split([[[*BOX, 0]]] * 40), tmp_path)
    reports = {
        n: build_report(split, make_predictions(split, np.arange(40) < n)) for n in (12, 20, 28)
    }
    assert compute_difference([reports[20]], [reports[20]]) == (0, 0, 0)
    difference = compute_difference([reports[28]], [reports[20]])
    assert difference.mean == pytest.approx(19 / 101) and difference.lower_bound > 0
    assert compute_difference([reports[28]] * 2, [reports[12], reports[28]]).lower_bound < -0.5
