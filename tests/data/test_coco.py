import json

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pycocotools.coco import COCO

from eyolox.data.formats import coco as coco_format
from eyolox.data.load import inspect_dataset, load_coco_split, load_dataset
from eyolox.errors import EyoloxError
from tests.data.samples import (
    CAT,
    get_load_error,
    list_boxes,
    list_split_paths,
    make_annotation,
    make_coco,
    write_files,
    write_noise_image,
)


def write_single_image(root, *annotations, **sections):
    labels = (
        make_coco("a.jpg") | ({"annotations": list(annotations)} if annotations else {}) | sections
    )
    return write_files(root, {"a.jpg": None, "labels.json": labels})


@pytest.mark.parametrize(
    "record",
    [
        make_annotation("1"),
        make_annotation(1.0, category_id=" 1"),
        make_annotation(area=0, iscrowd="0"),
        make_annotation(area=None, iscrowd=False),
        make_annotation(bbox=["10", "10,0", "40.0", " 30"]),
        make_annotation(bbox=[50, 40, -40, -30]),
        make_annotation(bbox=[], segmentation=[[10, 10, 50, 20, 30, 40]]),
        make_annotation(bbox=[15, 5, 30, 40], attributes={"rotation": 90}),
        {"Image_ID": 1, "Category_Id": 1, "BBOX": [10, 10, 40, 30]},
    ],
)
def test_nonstandard_annotations_are_normalized(tmp_path, record):
    split = load_dataset(write_single_image(tmp_path, record)).split()
    assert (list_boxes(split), split.areas.tolist(), split.crowd.tolist()) == (CAT, [1200], [False])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_encodings_are_detected(tmp_path, encoding):
    text = json.dumps(make_coco("猫.jpg"), ensure_ascii=False, indent=2).replace("\n", "\r\n")
    write_files(tmp_path, {"猫.jpg": None, "labels.json": text.encode(encoding)})
    assert list_boxes(load_dataset(tmp_path).split()) == CAT


@pytest.mark.parametrize(
    ("record", "expected_reason"),
    [
        (make_annotation(bbox=[]), "bbox is []"),
        (make_annotation(bbox=[float("nan"), 1, 2, 3]), "NaN"),
        (make_annotation(bbox=["inf", 1, 2, 3]), "not a finite number"),
        (make_annotation(bbox=["1,234", 1, 2, 3]), "not a plain number"),
        (make_annotation(bbox=[0.1, 0.1, 0.5, 0.5]), "normalised"),
        (make_annotation(category_id=9), "unknown category_id 9"),
        (make_annotation(7), "unknown image_id 7"),
        (None, "unknown image_id"),
    ],
)
def test_invalid_annotation_error_names_record(tmp_path, record, expected_reason):
    message = get_load_error(write_single_image(tmp_path, make_annotation(), record))
    assert "labels.json: annotations[1]" in message and expected_reason in message


@pytest.mark.parametrize(
    ("content", "expected_reason"),
    [
        ('{"images": [\n{"id": 1,]}', "line 2"),
        ("", "the file is empty"),
        ('{"images": [], "categories": []}', 'no "annotations" list'),
        ('{"info": "café", "images": []}'.encode("cp1252"), "save the file as UTF-8"),
        ('{"images": ' + "[" * 100_000, "nested too deeply"),
        (
            make_coco() | {"categories": [{"id": 1, "name": "a"}, {"id": 1, "name": "b"}]},
            "both a and b",
        ),
    ],
    ids=range(6),
)
def test_invalid_file_is_rejected_despite_skip_bad(tmp_path, content, expected_reason):
    write_files(tmp_path, {"a.jpg": None, "train.json": make_coco("a.jpg"), "val.json": content})
    message = get_load_error(tmp_path, skip_bad=True)
    assert "val.json" in message and expected_reason in message


def test_file_above_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(coco_format, "MAX_JSON_BYTES", 100)
    assert "larger than the limit" in get_load_error(write_single_image(tmp_path))


def test_all_errors_are_listed_and_skippable(tmp_path, log):
    labels = make_coco(*(f"{name}.jpg" for name in "abcdef"))
    labels["images"][1]["width"] = 640
    labels["images"][5]["id"] = labels["annotations"][5]["image_id"] = 5
    write_files(
        tmp_path, {"x.json": labels, "c.jpg": b"", **dict.fromkeys(f"{n}.jpg" for n in "abef")}
    )
    message = get_load_error(tmp_path)
    for expected_reason in (
        "640×100",
        "file is empty",
        "no such image",
        "duplicate image id",
        "--skip-bad",
    ):
        assert expected_reason in message
    dataset = load_dataset(tmp_path, skip_bad=True)
    assert (
        list_split_paths(dataset, tmp_path) == {"train": ["a.jpg"]}
        and list_boxes(dataset.split()) == CAT
    )
    assert [path[-5] for path in dataset.skipped_paths] == list("bcdef")
    assert all(f"{name}.jpg" in "".join(log) for name in "bcdef")


def test_long_error_list_is_truncated(tmp_path):
    labels = make_coco("a.jpg", *(f"{index}.jpg" for index in range(501)))
    write_files(tmp_path, {"x.json": labels, "a.jpg": None})
    message = get_load_error(tmp_path)
    assert len(message.splitlines()) < 50 and "461 more" in message


@pytest.mark.parametrize(
    ("declared_size", "apply_exif"), [((200, 100), False), ((100, 200), True), ((0, 0), True)]
)
def test_declared_size_determines_exif_orientation(tmp_path, declared_size, apply_exif):
    write_single_image(
        tmp_path,
        images=[
            {"id": 1, "file_name": "a.jpg", "width": declared_size[0], "height": declared_size[1]}
        ],
    )
    write_noise_image(tmp_path / "a.jpg", orientation=6)
    [image] = load_dataset(tmp_path).split().images
    assert (image.apply_exif, image.width) == (apply_exif, 100 if apply_exif else 200)


def test_categories_are_sorted_by_id_without_parent(tmp_path):
    categories = [
        {"id": 7, "name": "unseen", "supercategory": "cat"},
        {"id": 1, "name": " cat\0", "supercategory": "pets"},
        {"id": 0, "name": "pets", "supercategory": "none"},
    ]
    split = load_dataset(write_single_image(tmp_path, categories=categories)).split()
    assert (split.classes, split.category_ids) == (("cat", "unseen"), (1, 7))


def test_parent_category_with_class_name_is_dropped(tmp_path):
    categories = [{"id": 0, "name": "cat"}, {"id": 1, "name": "cat", "supercategory": "cat"}]
    split = load_dataset(write_single_image(tmp_path, categories=categories)).split()
    assert (split.classes, split.category_ids) == (("cat",), (1,))


def test_one_name_under_two_supercategories_is_rejected(tmp_path):
    categories = [
        {"id": 1, "name": "mouse", "supercategory": "animal"},
        {"id": 2, "name": "mouse", "supercategory": "device"},
    ]
    message = get_load_error(write_single_image(tmp_path, categories=categories))
    assert "1 (animal) and 2 (device) are both called mouse" in message


def test_splits_match_classes_by_name(tmp_path):
    val = make_coco("b.jpg") | {"categories": [{"id": 1, "name": "Dog"}, {"id": 2, "name": "fox"}]}
    write_files(
        tmp_path, {"a.jpg": None, "b.jpg": None, "train.json": make_coco("a.jpg"), "val.json": val}
    )
    split = load_dataset(tmp_path).split()
    assert (split.classes, split.category_ids) == (("cat", "dog", "fox"), (3, 1, 2))
    assert split.class_ids.tolist() == [1]


def test_string_image_ids_are_replaced_by_integers(tmp_path):
    labels = make_coco("a.jpg", "b.jpg")
    labels["images"][0]["id"] = labels["annotations"][0]["image_id"] = "frame-a"
    split = load_dataset(
        write_files(tmp_path, {"a.jpg": None, "b.jpg": None, "x.json": labels})
    ).split()
    assert [image.id for image in split.images] == [3, 2] and list_boxes(split) == CAT * 2


COORDINATES = st.integers(-300, 300)


@given(st.lists(st.tuples(st.integers(1, 2), st.tuples(*[COORDINATES] * 4)), max_size=12))
def test_boxes_are_ordered_clipped_and_counted(tmp_path_factory, records):
    root = tmp_path_factory.getbasetemp() / "geometry"
    labels = make_coco("a.jpg", "b.jpg") | {
        "annotations": [make_annotation(i, bbox=b) for i, b in records]
    }
    write_files(root, {"a.jpg": None, "b.jpg": None, "x.json": labels})
    inspection = inspect_dataset(root)
    assume(not any("seem to be in" in error.cause for error in inspection.errors))
    split = inspection.dataset.split()
    expected = {1: [], 2: []}
    for image_id, (x, y, width, height) in records:
        x1, x2 = sorted(min(max(value, 0), 200) for value in (x, x + width))
        y1, y2 = sorted(min(max(value, 0), 100) for value in (y, y + height))
        if x1 < x2 and y1 < y2 and [x1, y1, x2, y2] not in expected[image_id]:
            expected[image_id].append([x1, y1, x2, y2])
    assert [split.boxes_xyxy[split.get_box_slice(i)].tolist() for i in (0, 1)] == list(
        expected.values()
    )
    assert split.dropped_box_count + len(split.class_ids) == len(records)


def test_order_and_coordinates_equal_pycocotools(tmp_path):
    """Parity with YOLOX, which reads labels through pycocotools, depends on this."""
    rng = np.random.default_rng(0)
    labels = make_coco("c.jpg", "a.jpg", "b.jpg")
    labels["images"].reverse()
    labels["categories"] = [{"id": 9, "name": "dog"}, {"id": 4, "name": "cat"}]
    labels["annotations"] = [
        make_annotation(
            int(rng.integers(1, 4)),
            id=id_,
            category_id=(4, 9)[id_ % 2],
            bbox=rng.uniform(2, 90, 4).tolist(),
            iscrowd=int(id_ % 7 == 0),
            area=id_,
        )
        for id_ in range(1, 40)
    ]
    write_files(
        tmp_path, {"annotations/x.json": labels, **dict.fromkeys(f"im/{n}.jpg" for n in "abc")}
    )
    expected_coco = COCO(tmp_path / "annotations/x.json")
    split = load_coco_split(tmp_path / "annotations/x.json", tmp_path / "im", name="train")
    assert [image.id for image in split.images] == expected_coco.getImgIds() == [3, 2, 1]
    assert split.category_ids == (4, 9)
    expected = []
    for record in expected_coco.loadAnns(expected_coco.getAnnIds(expected_coco.getImgIds())):
        x, y, width, height = record["bbox"]
        expected.append(
            [x, y, x + width, min(y + height, 100), (4, 9).index(record["category_id"])]
        )
    assert np.column_stack([split.boxes_xyxy, split.class_ids]).tolist() == expected
    assert sorted(split.areas) == list(range(1, 40)) and split.crowd.sum() == 5


def test_load_coco_split_finds_images_and_reports_missing_file(tmp_path):
    labels = make_coco("A.JPG")
    del labels["annotations"]
    write_files(tmp_path, {"annotations/x.json": labels, "elsewhere/a.jpg": None})
    for image_dir in ("test2017", "elsewhere"):
        split = load_coco_split(
            tmp_path / "annotations/x.json", tmp_path / image_dir, name="test", labelled=False
        )
        assert (len(split), split.classes, list_boxes(split)) == (1, ("cat", "dog"), [])
    with pytest.raises(EyoloxError, match=r"no .*y\.json.*annotations/y\.json.*val2017/"):
        load_coco_split(tmp_path / "annotations/y.json", tmp_path / "val2017", name="val")


@pytest.mark.parametrize(
    "boxes",
    [
        [[20 + i, 10, 150, 80 + 13 * (i < 4)] for i in range(20)],
        [[30 + 5 * i, 40 + i, 20, 70] for i in range(20)],
    ],
    ids=["close-ups", "pedestrians"],
)
def test_overhanging_boxes_are_not_taken_for_another_order(tmp_path, boxes):
    document = make_coco("a.jpg")
    document["annotations"] = [make_annotation(bbox=box, area=box[2] * box[3]) for box in boxes]
    split = load_dataset(write_files(tmp_path, {"train.json": document, "a.jpg": None})).split()
    assert split.boxes_xyxy[:, :2].tolist() == [box[:2] for box in boxes]
