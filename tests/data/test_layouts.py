"""The directory layouts that labelling tools export, also after being moved."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eyolox.data.load import inspect_dataset, load_dataset
from tests.data.samples import (
    CAT,
    YOLO_CAT,
    get_load_error,
    list_boxes,
    list_split_paths,
    make_annotation,
    make_coco,
    make_voc_xml,
    write_files,
)

NAMES_ENTRY = "\nnames: [cat]"
ULTRALYTICS = {"labels/train/a.txt": YOLO_CAT, "labels/val/a.txt": YOLO_CAT}
TRAIN_VAL_PATHS = {"train": ["images/train/a.jpg"], "val": ["images/val/a.jpg"]}

# The label files, and the expected images of each split.
LAYOUTS = {
    "coco": (
        {
            "annotations/instances_train2017.json": make_coco("a.jpg"),
            "annotations/instances_val2017.json": make_coco("a.jpg"),
            "annotations/person_keypoints_val2017.json": make_coco("a.jpg"),
            "annotations/image_info_test2017.json": {"images": []},
            "results.json": '[{"image_id": 1}]',
            "log.txt": "1 2 3 4 5",
        },
        {"train": ["train2017/a.jpg"], "val": ["val2017/a.jpg"]},
    ),
    "coco, one image directory": (
        {
            "train.json": make_coco("b.jpg", "a.jpg"),
            "val.json": make_coco("c.jpg"),
            "all.json": make_coco("c.jpg"),
        },
        {"train": ["train/b.jpg", "train/a.jpg"], "val": ["train/c.jpg"]},
    ),
    "coco, two batches": (
        {"one/result.json": make_coco("a.jpg"), "two/result.json": make_coco("a.jpg")},
        {"train": ["one/images/a.jpg", "two/images/a.jpg"]},
    ),
    "coco, frames of many videos": (
        {"x.json": make_coco(*(f"D:\\clips\\v{index}\\1.jpg" for index in range(12)))},
        {"train": [f"images/v{index}/1.jpg" for index in range(12)]},
    ),
    "roboflow coco": (
        {
            f"{name}/_annotations.coco.json": make_coco("a.jpg")
            for name in ("train", "valid", "test")
        },
        {"train": ["train/a.jpg"], "val": ["valid/a.jpg"], "test": ["test/a.jpg"]},
    ),
    "cvat coco": (
        {
            f"annotations/instances_{name}.json": make_coco("a.jpg")
            for name in ("Train", "Validation")
        },
        {"train": ["images/Train/a.jpg"], "val": ["images/Validation/a.jpg"]},
    ),
    "label studio coco": (
        {
            "result.json": make_coco(
                "/data/upload/1/a%20b.jpg", "/data/local-files/?d=caf\u00e9.jpg"
            )
        },
        {"train": ["images/a b.jpg", "images/cafe\u0301.jpg"]},
    ),
    "roboflow voc": (
        {"train/a.xml": make_voc_xml(), "valid/a.xml": make_voc_xml()},
        {"train": ["train/a.jpg"], "val": ["valid/a.jpg"]},
    ),
    "voc, two years": (
        {
            "VOC2007/Annotations/a.xml": make_voc_xml(),
            "VOC2007/ImageSets/Main/test.txt": "a",
            "VOC2012/Annotations/a.xml": make_voc_xml(),
            "VOC2012/ImageSets/Main/trainval.txt": "a",
            "VOC2012/ImageSets/Layout/val.txt": "a 1",
        },
        {"train": ["VOC2012/JPEGImages/a.jpg"], "test": ["VOC2007/JPEGImages/a.jpg"]},
    ),
    "ultralytics": (
        {
            "pets.yaml": "path: ../datasets/pets\ntrain: images/train\nval: [images/val]"
            + NAMES_ENTRY,
            **ULTRALYTICS,
        },
        TRAIN_VAL_PATHS,
    ),
    "ultralytics, stale paths": (
        {
            "data.yaml": "train: C:\\pets\\Images\\train\nval: /content/images/valid/"
            + NAMES_ENTRY,
            **ULTRALYTICS,
        },
        TRAIN_VAL_PATHS,
    ),
    "yolo without a config": ({"classes.txt": "cat", **ULTRALYTICS}, TRAIN_VAL_PATHS),
    "roboflow yolo": (
        {
            "data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images"
            + NAMES_ENTRY,
            "README.roboflow.txt": "2 images",
            "train/labels/a.txt": YOLO_CAT,
            "valid/labels/a.txt": YOLO_CAT,
        },
        {"train": ["train/images/a.jpg"], "val": ["valid/images/a.jpg"]},
    ),
    "darknet": (
        {
            "obj.data": "classes = 1\ntrain = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names\neval = coco",  # noqa: E501
            "obj.names": "cat",
            "train.txt": "data/obj/c.jpg\r\n/home/me/obj/a.jpg\r\n",
            "test.txt": "data\\obj\\b.jpg",
            **dict.fromkeys(("obj/a.txt", "obj/b.txt", "obj/c.txt"), YOLO_CAT),
        },
        {"train": ["obj/c.jpg", "obj/a.jpg"], "val": ["obj/b.jpg"]},
    ),
    "label studio yolo": (
        {
            "classes.txt": "cat",
            "notes.json": {"categories": []},
            "labels/a.txt": YOLO_CAT,
            "labels/A.txt": YOLO_CAT,
        },
        {"train": ["images/A.jpg", "images/a.jpg"]},
    ),
}


def write_layout(root, name):
    labels, images = LAYOUTS[name]
    return write_files(
        root, labels | dict.fromkeys(path for paths in images.values() for path in paths)
    )


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_is_loaded_without_writing_files(tmp_path, name, is_nested):
    root = write_layout(tmp_path / "test" / "My test export", name)
    if is_nested:
        write_layout(tmp_path / "test" / "__MACOSX", name)
        write_files(root, {"._a.jpg": b"x", "._a.xml": b"x", ".ipynb_checkpoints/a.txt": YOLO_CAT})
    initial_paths = sorted(tmp_path.rglob("*"))
    dataset = load_dataset(root.parent if is_nested else root)
    assert list_split_paths(dataset, root) == LAYOUTS[name][1]
    assert all(list_boxes(split) == CAT * len(split) for split in dataset.splits.values())
    assert sorted(tmp_path.rglob("*")) == initial_paths


@pytest.mark.parametrize(
    ("name", "path", "split"),
    [
        ("coco", "annotations/instances_val2017.json", "val"),
        ("coco", "annotations", "val"),
        ("roboflow yolo", "data.yaml", "val"),
        ("roboflow yolo", "valid", "val"),
        ("label studio yolo", "labels", "train"),
    ],
)
def test_path_inside_export_is_loaded(tmp_path, name, path, split):
    dataset = load_dataset(write_layout(tmp_path, name) / path)
    assert list_split_paths(dataset, tmp_path)[split] == LAYOUTS[name][1][split]
    assert dataset.classes[0] == "cat"


def test_config_outside_dataset_is_loaded(tmp_path):
    root = write_layout(tmp_path / "far" / "pets", "yolo without a config")
    write_files(
        tmp_path, {"cfg/x.yaml": f"path: {root}\ntrain: images/train\nval: images/val{NAMES_ENTRY}"}
    )
    dataset = load_dataset(tmp_path / "cfg/x.yaml")
    assert list_split_paths(dataset, root) == TRAIN_VAL_PATHS and list_boxes(dataset.split()) == CAT


def test_image_of_other_split_does_not_replace_missing_image(tmp_path):
    (write_layout(tmp_path, "coco") / "val2017/a.jpg").rename(tmp_path / "val2017/b.jpg")
    assert "instances_val2017.json: images[0] (a.jpg): there is no such" in get_load_error(tmp_path)
    assert list(load_dataset(tmp_path, splits=["train"]).splits) == ["train"]
    assert "a.jpg" in get_load_error(tmp_path, splits=["test"])


def test_ambiguous_images_and_label_files_are_rejected(tmp_path):
    write_files(
        tmp_path / "1", {"x.json": make_coco("a.jpg"), "day/a.jpg": None, "night/a.jpg": None}
    )
    assert "could mean any of" in get_load_error(tmp_path / "1")
    write_files(
        tmp_path / "2",
        {"v1.json": make_coco("a.jpg"), "v2.json": make_coco("a.jpg"), "a.jpg": None},
    )
    assert "give the path of the file to use" in get_load_error(tmp_path / "2")


def test_multiple_formats_require_explicit_format(tmp_path):
    write_files(tmp_path, {"a.jpg": None, "a.xml": make_voc_xml(), "x.json": make_coco("a.jpg")})
    assert "--format" in get_load_error(tmp_path)
    assert load_dataset(tmp_path, format="voc").format == "voc"
    assert load_dataset(tmp_path / "x.json").format == "coco"
    assert "no labels in yolo" in get_load_error(tmp_path, format="yolo")


def test_missing_empty_or_too_deep_dataset_is_rejected(tmp_path):
    assert "no such directory" in get_load_error(tmp_path / "missing")
    assert "found no labels" in get_load_error(write_files(tmp_path, {"a.jpg": None}))
    assert "no box" in get_load_error(
        write_files(tmp_path, {"x.json": make_coco("a.jpg") | {"annotations": []}})
    )
    tmp_path.joinpath(*"d" * 40).mkdir(parents=True)
    assert "nested beyond the limit" in get_load_error(tmp_path)


@pytest.mark.posix
def test_symlinks_are_followed_without_cycles(tmp_path):
    write_files(tmp_path, {"set/x.json": make_coco("a.jpg"), "store/a.jpg": None})
    (tmp_path / "set/images").symlink_to(tmp_path / "store")
    (tmp_path / "set/loop").symlink_to(tmp_path / "set")
    assert list_split_paths(load_dataset(tmp_path / "set"), tmp_path) == {
        "train": ["set/images/a.jpg"]
    }


def make_coco_files(objects, classes):
    labels = make_coco("a.jpg")
    labels["categories"] = [{"id": id_, "name": name} for id_, name in enumerate(classes)]
    labels["annotations"] = [
        make_annotation(category_id=classes.index(name), bbox=[x1, y1, x2 - x1, y2 - y1], area=0)
        for name, x1, y1, x2, y2 in objects
    ]
    return {"x.json": labels}


def make_voc_files(objects, classes):
    return {"a.xml": make_voc_xml(objects=objects)}


def make_grouped_voc_files(objects, classes):
    """Each <object> has all the <bndbox> elements of its class."""
    xml = make_voc_xml(objects=sorted(objects))
    for name in classes:
        head, separator, tail = xml.partition(f"<object><name>{name}</name>")
        xml = head + separator + tail.replace(f"</object>\n{separator}" if separator else "?", "")
    return {"a.xml": xml}


def make_yolo_files(objects, classes):
    lines = (
        f"{classes.index(name)} {(x1 + x2) / 400} {(y1 + y2) / 200} {(x2 - x1) / 200} {(y2 - y1) / 100}"  # noqa: E501
        for name, x1, y1, x2, y2 in objects
    )
    return {"a.txt": "\n".join(lines), "data.yaml": f"names: [{', '.join(classes)}]"}


def make_labelme_files(objects, classes):
    shapes = [
        {"label": name, "points": [box[:2], box[2:]], "shape_type": "rectangle"}
        for name, *box in objects
    ]
    return {"a.json": {"shapes": shapes, "imagePath": "a.jpg"}}


FILE_MAKERS = (
    make_coco_files,
    make_voc_files,
    make_grouped_voc_files,
    make_yolo_files,
    make_labelme_files,
)
CLASSES = ["cat", "dog", "fox"]
X_VALUES, Y_VALUES = st.sampled_from([0, 2.5, 80, 199, 200]), st.sampled_from([0, 7.25, 60, 100])
OBJECTS = st.builds(
    lambda name, xs, ys: (name, min(xs), min(ys), max(xs), max(ys)),
    st.sampled_from(CLASSES),
    st.tuples(X_VALUES, X_VALUES),
    st.tuples(Y_VALUES, Y_VALUES),
)
EXPORTS = st.tuples(st.lists(OBJECTS, min_size=1, max_size=6), st.permutations(CLASSES))


@settings(max_examples=150)
@given(st.sampled_from(FILE_MAKERS), st.lists(EXPORTS, min_size=1, max_size=2), st.integers(0, 2))
def test_boxes_of_merged_exports_round_trip_or_are_rejected(make_files, exports, repeat_count):
    files, expected, record_count = {"data.yaml": "names: [cat, dog, fox]"}, [], 0
    for index, (objects, classes) in enumerate(exports):
        objects = objects + objects[:repeat_count]
        export_files = make_files(objects, classes) | {"a.jpg": None}
        files |= {f"export{index}/{name}": content for name, content in export_files.items()}
        expected += {box for box in objects if box[1] < box[3] and box[2] < box[4]}
        record_count += len(objects)
    with TemporaryDirectory() as directory:
        inspection = inspect_dataset(write_files(Path(directory), files))
    is_ambiguous = make_files is make_yolo_files and any(c != CLASSES for _, c in exports)
    assert bool(inspection.errors) == (is_ambiguous or not expected)
    if not inspection.errors:
        assert sorted(list_boxes(inspection.dataset.split())) == sorted(expected)
        usage = inspection.boxes["train"]
        assert (usage.read, usage.used) == (record_count, len(expected))
        assert usage.read == usage.used + usage.ignored.total() + usage.dropped.total()


@pytest.mark.parametrize("order", ["xyxy", "xywh", "cxcywh"])
@pytest.mark.parametrize(
    ("make_files", "expected_order"),
    [(make_coco_files, "xywh"), (make_voc_files, "xyxy"), (make_yolo_files, "cxcywh")],
)
def test_values_in_another_order_are_rejected(tmp_path, make_files, expected_order, order):
    to_corners = {"xyxy": np.eye(2), "xywh": [[1, 0], [1, 1]], "cxcywh": [[1, -0.5], [1, 0.5]]}
    corners = np.sort(np.random.default_rng(0).uniform(0, (200, 100), (30, 2, 2)), axis=1)
    values = np.linalg.inv(to_corners[order]) @ corners
    objects = [("cat", *box.ravel().tolist()) for box in to_corners[expected_order] @ values]
    write_files(tmp_path, make_files(objects, ["cat"]) | {"a.jpg": None})
    problems = inspect_dataset(tmp_path).problems
    assert [f"in {order} order" in p.cause for p in problems] == [True] * (order != expected_order)
