"""`eval`, `train` and `predict` on inputs whose metrics could mislead."""

import json
from pathlib import Path

import cv2
import pytest
from pycocotools.coco import COCO

import eyolox
from eyolox.checkpoints.checkpoint import make_checkpoint_metadata
from eyolox.cli.main import main
from eyolox.data.load import inspect_dataset
from eyolox.upstream.checkpoints import write_checkpoint
from tests.data.samples import make_coco, write_files
from tests.inference import color_detector
from tests.inference.support import (
    SMALL_ARCHITECTURE,
    build_random_network,
    make_blob_image,
    make_scene,
)
from tests.training.support import plan_run, write_exp

RED_BOX = (10, 10, 60, 50)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_red_image(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(path, make_scene((100, 200), red=RED_BOX))


def test_background_split_gives_false_positives_per_image(color_export, capsys):
    files = {
        "classes.txt": "red",
        "train/a.txt": "0 .2 .3 .2 .4",
        "test/b.txt": "",
        "test/c.txt": "",
    }
    write_files(Path("set"), files | {"train/a.png": None})
    write_red_image("set/test/b.png")
    cv2.imwrite("set/test/c.png", make_scene((100, 200)))
    assert main(["eval", "-c", str(color_export), "--data", "set", "--split", "test"]) == 0
    assert "0.50 false positives each" in capsys.readouterr().out
    metrics = json.loads(Path("YOLOX_outputs/eval/metrics.json").read_text("utf-8"))
    assert (metrics["AP"], metrics["operating_point"]["confidence"]) == (-1, 0.25)


@pytest.mark.parametrize(("image_id", "category_id"), [("val_a", "r"), ("7", "3"), (2**70, 0)])
def test_saved_results_have_the_ids_of_the_label_file(color_export, image_id, category_id):
    labels = make_coco("a.png") | {"info": {}, "categories": [{"id": category_id, "name": "red"}]}
    labels["images"][0]["id"] = image_id
    labels["annotations"][0] |= {"image_id": image_id, "category_id": category_id}
    write_files(Path("set"), {"val.json": labels})
    write_red_image("set/a.png")
    eyolox.evaluate(color_export, "set", save_json="results.json")
    (result,) = COCO("set/val.json").loadRes("results.json").anns.values()
    assert (result["image_id"], result["category_id"]) == (image_id, category_id)


def test_lvis_fields_are_named():
    labels = make_coco("a.jpg")
    labels["images"][0]["neg_category_ids"] = []
    (problem,) = inspect_dataset(
        write_files(Path("set"), {"a.jpg": None, "a.json": labels})
    ).problems
    assert "neg_category_ids" in problem.cause


@pytest.mark.parametrize("format", ["yolo", "coco"])
def test_model_labels_are_reported_until_the_marker_is_deleted(color_export, format, log):
    write_red_image("images/a.png")
    eyolox.predict("images", color_export, out="drafts", save=format)
    for root in ("drafts", f"drafts/{format}"):
        assert eyolox.evaluate(color_export, root)["model_labelled"]
    log.clear()
    plan_run(data="drafts")
    assert sum("a model's detections" in message for message in log) == 1
    Path("drafts", format, "MODEL_LABELLED").unlink()
    assert not eyolox.evaluate(color_export, "drafts")["model_labelled"]


def test_thresholds_of_an_export_are_its_defaults(color_checkpoint, capsys):
    options = {"conf": 0.6, "nms": 0.3, "max_detections": 7}
    path = eyolox.export(color_checkpoint, "a.xml", model=color_detector.Exp(), **options)
    detector = eyolox.Detector(path, nms=0.5)
    assert (detector.conf, detector.nms, detector.max_detections) == (0.6, 0.5, 7)
    assert main(["info", "-c", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= options.items()


@pytest.mark.parametrize(("conf", "warning_count"), [(0, 1), (0.99, 0)])
def test_reaching_the_default_limit_is_reported_once(random_checkpoint, log, conf, warning_count):
    detector = eyolox.Detector(random_checkpoint, conf=conf, nms=1, size=160)
    detector([make_blob_image((160, 160))] * 2)
    assert sum("limit of 300" in message for message in log) == warning_count


def test_classes_that_will_be_forgotten_are_named_before_training(tmp_path, log):
    metadata = make_checkpoint_metadata(SMALL_ARCHITECTURE, ["cat", "dog", "fox"], (64, 64))
    write_checkpoint({"model": build_random_network().state_dict(), "eyolox": metadata}, ["a.pth"])
    labels = make_coco("a.jpg", "b.jpg")  # it declares cat and dog, and has only cats
    write_files(Path("set"), {"a.jpg": None, "b.jpg": None, "train.json": labels})
    plan_run(data="set", model=write_exp(tmp_path, "set"), checkpoint="a.pth")
    (warning,) = (message for message in log if "stop detecting" in message)
    assert ": dog." in warning
