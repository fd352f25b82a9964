import json
from copy import deepcopy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from yolox.evaluators import voc_eval

from eyolox.data.coco_export import to_coco
from eyolox.data.metrics.coco_ap import compute_coco_metrics
from eyolox.data.metrics.predictions import from_results, to_results
from eyolox.data.metrics.voc_ap import compute_voc_ap
from eyolox.evaluation.report import build_report
from tests.evaluation.support import make_perfect_predictions, make_random_case, make_split


def assert_equals_pycocotools(ground_truth, results):
    coco_labels = COCO()
    coco_labels.dataset = {"info": {}, **deepcopy(ground_truth)}
    coco_labels.createIndex()
    expected_coco = COCOeval(coco_labels, coco_labels.loadRes(deepcopy(results)), "bbox")
    expected_coco.evaluate()
    expected_coco.accumulate()
    expected_coco.summarize()
    metrics = compute_coco_metrics(ground_truth, results)
    np.testing.assert_allclose(list(metrics.values.values()), expected_coco.stats, atol=1e-9)
    per_class = expected_coco.eval["precision"][..., 0, -1].mean((0, 1))
    np.testing.assert_allclose(
        list(metrics.per_class.values()), per_class[per_class >= 0], atol=1e-9
    )
    return metrics


@given(st.integers(0, 10**6), st.sampled_from(["crowd", "difficult"]))
def test_coco_metrics_equal_pycocotools(seed, flag):
    split, predictions = make_random_case(seed, flag)
    results = to_results(split, predictions)
    assert_equals_pycocotools(to_coco(split), results)
    np.testing.assert_allclose(np.vstack(from_results(split, results)), np.vstack(predictions))


def test_coco_reference_example(shared_directory, capsys):
    coco_labels, results = (
        json.loads((shared_directory / f"data/fakebbox/instances_val2014_{name}.json").read_bytes())
        for name in ("100", "fakebbox100_results")
    )
    metrics = assert_equals_pycocotools(coco_labels, results)
    assert [round(metrics.values[name], 3) for name in ("AP", "AP50", "AP75")] == [
        0.505,
        0.697,
        0.573,
    ]
    assert metrics.format_summary(per_class=False) in capsys.readouterr().out


@pytest.mark.parametrize("use_11_points", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_voc_ap_equals_upstream(tmp_path, monkeypatch, seed, use_11_points):
    split, predictions = make_random_case(seed, "difficult")
    labels = np.column_stack([split.boxes_xyxy, split.class_ids, split.difficult])
    monkeypatch.setattr(
        voc_eval,
        "parse_rec",
        lambda image: [
            {"name": str(int(row[4])), "bbox": row[:4], "difficult": row[5]}
            for row in labels[split.get_box_slice(int(image))]
        ],
    )
    (tmp_path / "set").write_text("\n".join(map(str, range(len(split)))))
    class_aps = []
    for name in "01":
        (tmp_path / name).write_text(
            "".join(
                f"{image} {row[4]} {' '.join(map(str, row[:4]))}\n"
                for image, detections in enumerate(predictions)
                for row in detections[detections[:, 5] == int(name)]
            )
        )
        files = f"{tmp_path}/{{}}", "{}", tmp_path / "set"
        class_aps.append(voc_eval.voc_eval(*files, name, tmp_path, 0.7, use_11_points)[2])
    assert compute_voc_ap(split, predictions, 0.7)[use_11_points] == pytest.approx(
        np.mean(class_aps)
    )


@pytest.mark.parametrize("is_detected", [False, True])
def test_difficult_box_is_ignored(is_detected):
    split = make_split([[[0, 0, 50, 50, 0], [100, 100, 150, 150, 0]]], difficult=[0])
    report = build_report(split, [make_perfect_predictions(split)[0][1 - is_detected :]])
    assert (report["AP"], report["VOC_AP50"], report.best_f1.f1) == pytest.approx((1, 1, 1))
    assert not report.worst_images


def test_max_detections_is_raised_and_reported_for_300_objects():
    split = make_split(
        [[[x, y, x + 20, y + 20, 0] for x in range(0, 900, 30) for y in range(0, 300, 30)]]
    )
    report = build_report(split, make_perfect_predictions(split))
    assert report["AP"] == pytest.approx(1)
    assert "more than 100 objects" in str(report)


def test_ap_is_zero_without_detections():
    report = build_report(make_split([[[0, 0, 9, 9, 0]], []]), [np.zeros((0, 6))] * 2)
    assert (report["AP"], report["VOC07_AP50"], report["per_class"]) == (0, 0, {"cat": 0})
    assert report.confusion_matrix.tolist() == [[0, 0, 1], [0, 0, 0], [0, 0, 0]]


def test_best_f1_confusion_matrix_and_worst_images_have_expected_values():
    a, b, c, d = ([x, 0, x + 50, 50] for x in (0, 100, 200, 300))
    split = make_split([[[*a, 0]], [[*a, 0], [*b, 1], [*c, 1], [*d, 1]]])
    background_box = [500, 500, 550, 550]
    predictions = [
        np.array([[*a, 0.9, 0], [*background_box, 0.2, 1]]),
        np.array([[*a, 0.8, 0], [*b, 0.7, 0], [*background_box, 0.6, 1], [*c, 0.5, 1]]),
    ]
    report = build_report(split, predictions)
    point = report.best_f1
    assert (point.confidence, point.f1, point.precision, point.recall) == (0.35, 0.6, 0.6, 0.6)
    assert report.confusion_matrix.tolist() == [[2, 0, 0], [1, 1, 1], [0, 1, 0]]
    (worst_image,) = report.worst_images
    assert (
        worst_image.index,
        worst_image.false_negatives.tolist(),
        len(worst_image.false_positives),
    ) == (1, [2, 4], 2)
