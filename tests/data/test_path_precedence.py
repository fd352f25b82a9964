"""Explicit paths take precedence over naming conventions, and all file usage is reported."""

import os
import shutil

import pytest

from eyolox.data.file_index import MODEL_LABELLED
from eyolox.data.load import inspect_dataset, load_dataset
from tests.data.samples import (
    CAT,
    OTHER_CAT,
    YOLO_CAT,
    get_load_error,
    list_boxes,
    list_split_paths,
    make_annotation,
    make_coco,
    make_voc_xml,
    write_files,
    write_noise_image,
)


def make_yolo_files(*images):
    labels = (name.replace("images/", "labels/").replace(".jpg", ".txt") for name in images)
    return dict.fromkeys(images) | dict.fromkeys(labels, YOLO_CAT)


def count_images(dataset):
    return {name: len(split) for name, split in dataset.splits.items()}


@pytest.mark.parametrize(
    ("case", "images", "counts"),
    [
        ("yolo_masks_folder", {"train": 4}, {"helmet": 2, "mask": 2}),
        ("yaml_names_another_set/A/data.yaml", {"train": 3, "val": 2}, {"tile": 3}),
        ("yolo_named_val_subset", {"train": 6, "val": 3}, {"a": 6}),
        ("yolo_numbered_subsets", {"train": 6, "val": 3}, {"a": 6}),
        ("yolo_notes_json_ids", {"train": 6}, {"red": 3, "blue": 2, "green": 1}),
        ("yolo_comment_in_classes", {"train": 3}, {"cat": 1, "dog": 1, "bird": 1}),
        ("yolo_same_class_name", {"train": 3}, {"bolt (0)": 1, "bolt (1)": 1, "nut": 1}),
        ("yaml_lists_images", {"train": 2, "val": 1}, {"tile": 2}),
    ],
)
def test_tool_exports_have_expected_splits_and_classes(shared_directory, case, images, counts):
    dataset = load_dataset(shared_directory / "faults" / case)
    assert count_images(dataset) == images
    actual = zip(dataset.classes, dataset.split("train").count_boxes_per_class(), strict=True)
    assert list(actual) == list(counts.items())


def test_tool_exports_have_expected_boxes(shared_directory):
    def load_split(case):
        return load_dataset(shared_directory / "faults" / case).split()

    oriented_split = load_split("coco_exif_upright_boxes")
    assert {(image.width, image.height) for image in oriented_split.images} == {(64, 96)}
    assert oriented_split.boxes_xyxy.tolist() == [[8, 10, 28, 50], [10, 68, 50, 90]]
    assert (~load_split("coco_ignore_flag").crowd).sum() == 2
    assert list_boxes(load_split("voc_cvat_rotation")) == [("car", 94, 9, 104, 89)]
    assert [len(load_split(case).class_ids) for case in ("voc_gb2312", "voc_utf8_spelling")] == [
        1,
        1,
    ]
    assert "could be polygons" in get_load_error(shared_directory / "faults/yolo_extra_columns")


def test_literal_config_path_takes_precedence_with_warning(tmp_path, monkeypatch, log):
    config = {"A/data.yaml": "path: sets/B\ntrain: images/train\nnames: [cat]"}
    write_files(
        tmp_path, config | make_yolo_files("A/images/train/a.jpg", "sets/B/images/train/b.jpg")
    )
    monkeypatch.chdir(tmp_path)
    assert list_split_paths(load_dataset("A"), tmp_path) == {"train": ["sets/B/images/train/b.jpg"]}
    assert any("sets/B/images/train is read as written, not" in line for line in log)
    shutil.rmtree(tmp_path / "sets")
    assert list_split_paths(load_dataset("A"), tmp_path) == {"train": ["A/images/train/a.jpg"]}
    assert any("sets/B/images/train doesn't exist, so" in line for line in log)


@pytest.mark.parametrize(
    "config_files",
    [
        {"data.yaml": "path: {}\ntrain: images/train"},
        {"data.yaml": "train: {}/images/train"},
        {"data.yaml": "path: {}\ntrain: train.txt", "train.txt": "./images/train/a.jpg"},
        {"lists/train.txt": "{}/images/train/a.jpg"},
    ],
)
def test_modified_copy_with_absolute_path_of_original_is_rejected(tmp_path, config_files):
    original, copy = tmp_path / "original", tmp_path / "copy"
    files = {name: text.format(original) for name, text in config_files.items()}
    write_files(original, files | make_yolo_files("images/train/a.jpg") | {"classes.txt": "cat"})
    shutil.copytree(original, copy)
    assert list_boxes(load_dataset(copy).split()) == CAT
    message = get_load_error(write_files(copy, {"labels/train/a.txt": "0 .5 .5 .2 .2"}))
    assert str(original / "images/train") in message and str(copy / "images/train") in message


def test_absolute_path_may_add_another_dataset(tmp_path):
    config = f"train: [images/train, {tmp_path}/B/images/train]\nnames: [cat]"
    files = make_yolo_files("A/images/train/a.jpg", "B/images/train/b.jpg")
    write_files(tmp_path, files | {"A/data.yaml": config})
    assert count_images(load_dataset(tmp_path / "A")) == {"train": 2}


@pytest.mark.parametrize("config_directory", [".", "merged"])
@pytest.mark.parametrize("names", ["[dog, cat]", "[fox]", "[cat]", "[cat, dog]"])
def test_merged_exports_with_conflicting_classes_are_rejected(tmp_path, config_directory, names):
    config = f"train: [{tmp_path}/a/train/images, {tmp_path}/b/train/images]\nnames: [cat, dog]"
    files = make_yolo_files("a/train/images/1.jpg", "b/train/images/2.jpg")
    files |= {f"{config_directory}/data.yaml": config, "b/data.yaml": f"names: {names}"}
    root = write_files(tmp_path, files) / config_directory
    if names.startswith("[cat"):
        assert list_boxes(load_dataset(root).split()) == 2 * CAT
    else:
        message = get_load_error(root)
        assert str(root / "data.yaml") in message and str(tmp_path / "b/data.yaml") in message


def test_two_stale_paths_to_one_directory_are_rejected(tmp_path):
    config = {"data.yaml": "train: /old/day/images\nval: /old/night/images\nnames: [cat]"}
    assert "would both be read from" in get_load_error(
        write_files(tmp_path, config | make_yolo_files("images/a.jpg"))
    )


def test_conflicting_class_lists_are_rejected(tmp_path, log):
    write_files(
        tmp_path,
        {"data.yaml": "names: [cat, dog]", "classes.txt": "dog\ncat", **make_yolo_files("a.jpg")},
    )
    assert "0: cat, 1: dog, but" in get_load_error(tmp_path)
    write_files(tmp_path, {"classes.txt": "Katze\nHund"})
    assert list_boxes(load_dataset(tmp_path).split()) == CAT
    assert any("0: Katze, 1: Hund; the first is used" in line for line in log)


def test_class_ids_are_unchanged_by_notes_json_comments_and_duplicate_names(tmp_path):
    notes = {"categories": [{"id": 1, "name": "ant"}, {"id": 0, "name": "cat"}]}
    write_files(
        tmp_path / "a", {"notes.json": notes, "classes.txt": "ant\ncat", **make_yolo_files("a.jpg")}
    )
    write_files(
        tmp_path / "b",
        {"classes.txt": "####\n# 4 classes\ncat\n#1\n#1\ndog", **make_yolo_files("a.jpg")},
    )
    assert load_dataset(tmp_path / "a").classes == ("cat", "ant")
    assert load_dataset(tmp_path / "b").classes == ("cat", "#1 (1)", "#1 (2)", "dog")


@pytest.mark.parametrize("extra_values", ["0.9 1", "0.9 0.8", "7 0.9", "0.1 0.1 2 0.2 0.2 0"])
def test_box_with_extra_values_is_not_read_as_polygon(tmp_path, extra_values):
    write_files(tmp_path, {"a.jpg": None, "a.txt": f"{YOLO_CAT.strip()} {extra_values}"})
    get_load_error(tmp_path)


@pytest.mark.parametrize(
    ("bboxes", "width"),
    [
        ([[10, 10, 40, 30]], 200),
        ([[10, 10, 40, 30], [10, 150, 40, 30]], 100),
        ([[150, 10, 40, 30], [10, 150, 40, 30]], None),
    ],
    ids=["stored", "upright", "both"],
)
def test_box_extents_determine_exif_orientation(tmp_path, bboxes, width):
    labels = make_coco("a.jpg", "b.jpg")
    labels["annotations"] = [make_annotation(n, bbox=bbox) for n, bbox in enumerate(bboxes, 1)]
    write_files(tmp_path, {"train.json": labels})
    for name in ("a.jpg", "b.jpg"):
        write_noise_image(tmp_path / name, orientation=6)
    if width is None:
        assert "fit only the upright photo" in get_load_error(tmp_path)
    else:
        assert {image.width for image in load_dataset(tmp_path).split().images} == {width}


def test_ignore_flags_rotations_and_xml_encodings_are_read(tmp_path):
    labels = make_coco("a.jpg")
    labels["annotations"] += [make_annotation(ignore=1), make_annotation(ignore="1", category_id=2)]
    write_files(tmp_path / "coco", {"a.jpg": None, "train.json": labels})
    assert load_dataset(tmp_path / "coco").split().crowd.tolist() == [False, True, True]
    rotation = (
        "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    )
    xml = '<?xml version="1.0" encoding="GB2312"?>' + make_voc_xml(
        objects=[("猫", 60, 45, 140, 55)], extra_xml=rotation
    )
    write_files(tmp_path / "voc", {"a.jpg": None, "a.xml": xml.encode("gb2312")})
    assert list_boxes(load_dataset(tmp_path / "voc").split()) == [("猫", 95, 10, 105, 90)]


def test_segmentation_masks_are_excluded(tmp_path):
    files = {
        "JPEGImages/a.jpg": None,
        "SegmentationClass/a.png": None,
        "Annotations/a.xml": make_voc_xml(),
    }
    assert list_split_paths(load_dataset(write_files(tmp_path, files)), tmp_path) == {
        "train": ["JPEGImages/a.jpg"]
    }


def test_output_directories_are_read_only_without_other_images(tmp_path, log):
    predictions = make_yolo_files(
        "out/yolo/images/train/b.jpg", "YOLOX_outputs/old/images/train/c.jpg"
    )
    write_files(
        tmp_path,
        make_yolo_files("images/train/a.jpg") | predictions | {f"out/yolo/{MODEL_LABELLED}": ""},
    )
    assert list_split_paths(load_dataset(tmp_path), tmp_path) == {"train": ["images/train/a.jpg"]}
    assert sum("results of a model" in line for line in log) == 2
    assert count_images(load_dataset(tmp_path / "out")) == {"train": 1}


def test_file_usage_covers_every_file(tmp_path, log):
    files = make_yolo_files(
        "images/train/a.jpg", "images/val/b.jpg", "images/spare/c.jpg", "images/train/bad.jpg"
    )
    files |= {"labels/train/bad.txt": "0 1 2", "labels/train/lost.txt": YOLO_CAT, "new/d.jpg": None}
    usage = inspect_dataset(write_files(tmp_path, files | {"classes.txt": "cat"})).files

    def list_unused(file_type):
        return {
            reason: [*map(os.path.basename, paths)]
            for reason, paths in usage[file_type].unused.items()
        }

    assert usage["images"].used == usage[".txt files"].used == {"train": 1, "val": 1}
    assert list_unused("images") == {
        "in no split": ["c.jpg"],
        "rejected": ["bad.jpg"],
        "left out as unlabelled": ["d.jpg"],
    }
    assert list_unused(".txt files") == {
        "in no split": ["c.txt"],
        "rejected": ["bad.txt"],
        "without an image": ["lost.txt"],
        "not read as labels": ["classes.txt"],
    }
    load_dataset(tmp_path, skip_bad=True)
    assert log[-1].startswith("Files: images: 1 in train, 1 in val, 1 in no split, 1 rejected")


def test_cross_validation_folds_are_rejected(tmp_path):
    folds = {
        "train_a.txt": "a.jpg",
        "val_a.txt": "b.jpg",
        "train_b.txt": "b.jpg",
        "val_b.txt": "a.jpg",
    }
    assert "both train and val" in get_load_error(
        write_files(tmp_path, make_yolo_files("a.jpg", "b.jpg") | folds)
    )


def test_devkit_lists_of_class_train_are_not_splits(tmp_path):
    files = {f"JPEGImages/{n}.jpg": None for n in "ab"} | {
        f"Annotations/{n}.xml": make_voc_xml(f"{n}.jpg") for n in "ab"
    }
    lists = {
        "train": "a",
        "val": "b",
        "train_train": "a -1",
        "train_val": "b  1",
        "training_log": "fine",
    }
    write_files(
        tmp_path, files | {f"ImageSets/Main/{name}.txt": text for name, text in lists.items()}
    )
    assert count_images(load_dataset(tmp_path)) == {"train": 1, "val": 1}


def test_exporter_prefix_resolves_within_export(tmp_path, monkeypatch):
    monkeypatch.chdir(
        write_files(tmp_path, make_yolo_files("train/images/a.jpg", "data/obj/a.jpg"))
    )
    write_files(
        tmp_path / "robo",
        {
            "data.yaml": "train: ../train/images\nnames: [cat]\nroboflow: {version: 1}",
            **make_yolo_files("train/images/a.jpg"),
        },
    )
    write_files(
        tmp_path / "cvat",
        {
            "train.txt": "data/obj/a.jpg",
            "obj.data": "train = data/train.txt",
            **make_yolo_files("obj/a.jpg"),
        },
    )
    assert list_split_paths(load_dataset("robo"), tmp_path) == {
        "train": ["robo/train/images/a.jpg"]
    }
    assert list_split_paths(load_dataset("cvat"), tmp_path) == {"train": ["cvat/obj/a.jpg"]}


def test_literal_image_path_outside_root_takes_precedence_with_warning(tmp_path, log):
    write_files(
        tmp_path,
        {
            "old/a.jpg": None,
            "new/a.jpg": None,
            "new/train.json": make_coco(str(tmp_path / "old/a.jpg")),
        },
    )
    assert list_split_paths(load_dataset(tmp_path / "new"), tmp_path) == {"train": ["old/a.jpg"]}
    assert any(f"{tmp_path}/old/a.jpg and not {tmp_path}/new/a.jpg" in line for line in log)


def test_masks_in_listed_directory_are_not_backgrounds(tmp_path):
    files = {
        "data.yaml": "train: train\nnames: [cat]",
        "train/masks/a.png": None,
        "train/empty/b.jpg": None,
        "cfg/coco.names": "dog\ncat",
    }
    actual = list_split_paths(
        load_dataset(write_files(tmp_path, files | make_yolo_files("train/images/a.jpg"))), tmp_path
    )
    assert actual == {"train": ["train/empty/b.jpg", "train/images/a.jpg"]}


def test_orientation_evidence_applies_across_splits(tmp_path):
    train = make_coco("a.jpg") | {"annotations": [make_annotation(bbox=[10, 150, 40, 30])]}
    write_files(tmp_path, {"train.json": train, "val.json": make_coco("b.jpg")})
    for name in ("a.jpg", "b.jpg"):
        write_noise_image(tmp_path / name, orientation=6)
    assert load_dataset(tmp_path, splits=["val"]).split().images[0].width == 100


def test_class_name_ambiguous_with_comment_is_rejected(tmp_path):
    write_files(tmp_path, {"classes.txt": "#A bolt\nnut", **make_yolo_files("a.jpg")})
    assert "classes.txt: line 1: #A bolt could be a comment or a class" in get_load_error(tmp_path)


@pytest.mark.parametrize(
    "lines",
    [
        "0 .7 .7 .2 .2 .9\n0 .7 .7 .2 .2 .9 1",  # a track has no id in its first frame
        "0 .7 .7 .2 .2 .9 1\n0 .95 .7 .14 .2 .9 2",  # one box exceeds the image
        "0 .5 .5 .2 .25 .45 .45 .55 .55",  # two keypoints, and so as long as an oriented box
    ],
)
def test_irregular_line_does_not_convert_boxes_to_polygons(tmp_path, lines):
    assert "could be polygons" in get_load_error(
        write_files(tmp_path, {"a.jpg": None, "a.txt": lines})
    )


def test_sixth_value_warns_and_angle_is_rejected(tmp_path, log):
    write_files(tmp_path, {"a.jpg": None, "a.txt": YOLO_CAT.strip() + " 0.9", "classes.txt": "cat"})
    assert list_boxes(load_dataset(tmp_path).split()) == CAT
    assert any("read as a score or id" in line for line in log)
    assert "angle" in get_load_error(write_files(tmp_path, {"a.txt": YOLO_CAT.strip() + " 1.5708"}))


@pytest.mark.parametrize("unrelated_directory", ["labels_old", "runs/detect/predict/labels"])
def test_background_ignores_labels_in_unrelated_directory(tmp_path, unrelated_directory):
    files = {"images/bg.jpg": None, f"{unrelated_directory}/bg.txt": YOLO_CAT, "classes.txt": "cat"}
    inspection = inspect_dataset(write_files(tmp_path, make_yolo_files("images/a.jpg") | files))
    split = inspection.dataset.split()
    assert (len(split), list_boxes(split)) == (2, CAT)
    list_unused = inspection.files[".txt files"].unused
    assert list_unused["in an unrelated directory"] == [
        str(tmp_path / unrelated_directory / "bg.txt")
    ]


def test_single_polygon_among_boxes_is_read(tmp_path):
    lines = YOLO_CAT + "0 .3 .1 .5 .1 .5 .4 .35 .4 .3 .3"
    write_files(tmp_path, {"a.jpg": None, "a.txt": lines, "classes.txt": "cat"})
    assert list_boxes(load_dataset(tmp_path).split()) == CAT + OTHER_CAT
