"""Datasets of bundled and custom Exps: an oracle detector reaches AP 1."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn

from eyolox import EyoloxError
from eyolox.checkpoints.checkpoint import read_checkpoint
from eyolox.cli.main import main
from eyolox.exp.class_mapping import align_evaluator, resolve_class_names
from eyolox.exp.datasets import increase_max_labels
from eyolox.exp.loader import load_exp
from tests.training.support import (
    CHECKOUT,
    EYOLOX_BASE,
    YOLOX_BASE,
    read_result_rows,
    train,
    write_exp,
)

parametrize_base_classes = pytest.mark.parametrize(
    "base_class", [EYOLOX_BASE, YOLOX_BASE], ids=["EYOLOXExp", "upstream"]
)


class Oracle(nn.Module):
    """Detects, in each image in turn, the labels that training gets for it."""

    def __init__(self, dataset, num_classes):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))
        self.labels, self.num_classes = map(dataset.load_anno, range(len(dataset))), num_classes

    def forward(self, image):
        rows = torch.tensor(next(self.labels))
        boxes = [(rows[:, :2] + rows[:, 2:4]) / 2, rows[:, 2:4] - rows[:, :2]]
        classes = nn.functional.one_hot(rows[:, 4].long(), self.num_classes)
        detections = torch.cat([*boxes, torch.ones(len(rows), 1), classes], 1).float()
        return nn.functional.pad(detections, (0, 0, 0, 2))[None]  # anchors with zero scores


def compute_oracle_ap(exp):
    dataset = exp.get_data_loader(1, False).dataset
    names = resolve_class_names(dataset, exp.num_classes)
    evaluator = exp.get_evaluator(1, False)
    align_evaluator(evaluator, names)
    return names, evaluator.evaluate(Oracle(dataset._dataset, exp.num_classes))[0]


def rewrite_labels(shapes, directory, change_train, change_val=None):
    """The shapes with their training images in both splits, and changed labels."""
    shutil.copytree(shapes / "train2017", directory / "train2017")
    shutil.copytree(shapes / "train2017", directory / "val2017")
    (directory / "annotations").mkdir()
    for split, edit_labels in {"train": change_train, "val": change_val or change_train}.items():
        coco = json.loads((shapes / "annotations/instances_train2017.json").read_text())
        edit_labels(coco)
        (directory / f"annotations/instances_{split}2017.json").write_text(json.dumps(coco))
    return directory


def make_labels_irregular(coco):
    for label in coco["annotations"]:
        label.update(id=0, area=0, iscrowd="0", image_id=str(label["image_id"]))
    coco["categories"].append({"id": 0, "name": "shapes", "supercategory": "none"})
    for category in coco["categories"][:3]:
        category["supercategory"] = "shapes"


def reverse_category_ids(coco):
    for category in coco["categories"]:
        category["id"] = 9 - category["id"]
    for label in coco["annotations"]:
        label["category_id"] = 9 - label["category_id"]


@parametrize_base_classes
def test_irregular_labels_and_reordered_categories_give_ap_1(shapes, tmp_path, base_class):
    data = rewrite_labels(shapes, tmp_path / "data", make_labels_irregular, reverse_category_ids)
    exp = load_exp(write_exp(tmp_path, data, base_class=base_class), None)
    assert compute_oracle_ap(exp) == (("disc", "square", "triangle"), pytest.approx(1))


def test_num_classes_including_the_parent_category_keeps_upstream_indices(shapes, tmp_path):
    file = write_exp(
        tmp_path,
        rewrite_labels(shapes, tmp_path / "data", make_labels_irregular),
        base_class=YOLOX_BASE,
    )
    exp = load_exp(file, None, ["num_classes", "4"])
    assert compute_oracle_ap(exp) == (("shapes", "disc", "square", "triangle"), pytest.approx(1))


@parametrize_base_classes
def test_too_few_classes_are_rejected(shapes, tmp_path, base_class):
    with pytest.raises(EyoloxError, match="Set num_classes to 3"):
        train(write_exp(tmp_path, shapes, base_class=base_class), overrides={"num_classes": 2})


@parametrize_base_classes
def test_no_label_of_dense_data_is_dropped(shapes, tmp_path, base_class):
    def add_dense_annotations(coco):
        coco["annotations"] = [
            {"image_id": image["id"], "category_id": 1, "bbox": [x, y, 3, 3]}
            for image in coco["images"]
            for x in range(0, 60, 4)
            for y in range(0, 60, 4)
        ]

    exp = load_exp(
        write_exp(
            tmp_path,
            rewrite_labels(shapes, tmp_path / "data", add_dense_annotations),
            base_class=base_class,
        ),
        None,
    )
    assert compute_oracle_ap(exp)[1] == pytest.approx(1)
    dataset = exp.get_data_loader(1, False).dataset
    increase_max_labels(dataset)
    assert dataset[False, 0][1].any(1).sum() == 225
    assert dataset.preproc.max_labels == 5 * 225


@parametrize_base_classes
def test_cache_is_invalidated_by_label_and_size_changes(shapes, tmp_path, base_class):
    for name, edit_labels in {
        "a": lambda _: None,
        "b": lambda coco: coco["images"].reverse(),
    }.items():
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        data = rewrite_labels(shapes, tmp_path / "data", edit_labels)
        for size in ("(64,64)", "(96,96)"):
            exp = load_exp(
                write_exp(tmp_path / name, data, base_class=base_class), None, ["input_size", size]
            )
            cached_dataset, uncached_dataset = exp.get_dataset(cache=True), exp.get_dataset()
            np.testing.assert_equal(cached_dataset.pull_item(1), uncached_dataset.pull_item(1))
        assert {path.name for path in data.iterdir()} == {"annotations", "train2017", "val2017"}


def write_devkit(shapes, root, names):
    coco = json.loads((shapes / "annotations/instances_train2017.json").read_text())
    for year in ("2007", "2012"):
        directory = root / f"VOC{year}"
        shutil.copytree(shapes / "train2017", directory / "JPEGImages")
        (directory / "ImageSets/Main").mkdir(parents=True)
        (directory / "Annotations").mkdir()
        stems = [image["file_name"][:-4] for image in coco["images"]]
        for name in ("trainval", "test"):
            (directory / f"ImageSets/Main/{name}.txt").write_text("\n".join(stems) + "\n\n")
        for image_id, stem in enumerate(stems, 1):
            objects = "".join(
                f"<object><name>{names[label['category_id'] - 1]}</name><bndbox><xmin>{x + 1.5}"
                f"</xmin><ymin>{y + 1}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>"
                "</bndbox></object>"
                for label in coco["annotations"]
                if label["image_id"] == image_id
                for x, y, w, h in [label["bbox"]]
            )
            (directory / f"Annotations/{stem}.xml").write_text(
                f"<annotation>{objects}</annotation>"
            )
    return root


MAIN_VOC_METHODS = """
    def get_dataset(self, cache=False, cache_type="ram"):
        from yolox.data import TrainTransform, VOCDetection
        return VOCDetection(self.data_dir, [("2007", "trainval")], self.input_size,
                            TrainTransform(), cache=cache, cache_type=cache_type)
    def get_eval_dataset(self, **kwargs):
        from yolox.data import ValTransform, VOCDetection
        return VOCDetection(self.data_dir, [("2007", "test")], self.test_size, ValTransform())
    def get_evaluator(self, batch_size, is_distributed, testdev=False, legacy=False):
        from yolox.evaluators import VOCEvaluator
        return VOCEvaluator(self.get_eval_loader(batch_size, is_distributed), self.test_size,
                            self.test_conf, self.nmsthre, self.num_classes)
"""


@pytest.mark.parametrize(
    ("names", "count", "first_value"),
    [
        (("helmet", "vest", "boot"), 3, "boot"),
        (("dog", "cat", "bus"), 3, "bus"),
        (("dog", "cat", "bus"), 20, "aeroplane"),
    ],
)
def test_custom_voc_exp_gives_ap_1_and_does_not_modify_the_data(
    shapes, tmp_path, names, count, first_value
):
    devkit = write_devkit(shapes, tmp_path / "devkit", names)
    initial_paths = sorted(devkit.rglob("*"))
    file = write_exp(tmp_path, devkit, MAIN_VOC_METHODS, YOLOX_BASE)
    classes, ap = compute_oracle_ap(load_exp(file, None, ["num_classes", str(count)]))
    assert (len(classes), classes[0], ap) == (count, first_value, pytest.approx(1))
    if count == 20:
        run = train(file, epochs=1, cache=True, overrides={"num_classes": 20, "test_conf": 0})
        assert main(["eval", "-f", str(file), "-c", str(run.best)]) == 0
    assert sorted(devkit.rglob("*")) == initial_paths


def test_table_5_trains_on_both_years_of_the_default_devkit(shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = ["train", "-f", str(CHECKOUT / "exps/voc/eyolox_s_voc.py"), "--pretrained", "none"]
    command += ["-b", "8", "--size", "64", "--epochs", "1", "width", "0.125"]
    assert main(command) == 1
    assert str(tmp_path / "datasets/VOCdevkit/VOC2007") in capsys.readouterr().err
    write_devkit(shapes, tmp_path / "datasets/VOCdevkit", ("dog", "cat", "bus"))
    assert main(command) == 0
    assert "24 training images" in capsys.readouterr().err
    specified_exp = load_exp(command[2], None, data="datasets/VOCdevkit")
    assert (len(specified_exp.get_split("train")), len(specified_exp.get_split("val"))) == (24, 12)
    run = tmp_path / "YOLOX_outputs/eyolox_s_voc"
    assert (
        len(read_checkpoint(run / "best_ckpt.pth").class_names),
        len(read_result_rows(run)),
    ) == (20, 1)


def test_paper_exp_never_trains_on_cocos_validation_images(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data", ignore=shutil.ignore_patterns("*train*"))
    with pytest.raises(EyoloxError, match=r"no .*instances_train2017\.json"):
        train(write_exp(tmp_path, data))


REJECTED_CASES = "imgid_duplicate size_wrong size_swapped bbox_normalised bbox_empty box_nan"
REJECTED_CASES += " unknown_category no_annotations_key cp1252 truncated_jpeg zero_bytes"


@parametrize_base_classes
def test_every_irregular_case_gives_ap_1_or_is_rejected(shared_directory, tmp_path, base_class):
    for case in sorted(path for path in (shared_directory / "cases").glob("[civ]*_*")):
        if base_class is YOLOX_BASE and case.name.startswith("voc"):
            continue
        overrides = ["input_size", "(256,256)", "test_size", "(256,256)", "num_classes", "2"]
        exp = load_exp(write_exp(tmp_path, case, base_class=base_class), None, overrides)
        if not case.name.startswith("voc"):
            exp.train_ann = exp.val_ann = "instances_train.json"
        if case.name.partition("_")[2] in REJECTED_CASES.split():
            with pytest.raises(EyoloxError):
                compute_oracle_ap(exp)
        else:
            assert compute_oracle_ap(exp)[1] == pytest.approx(1), case.name
