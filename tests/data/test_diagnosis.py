"""A problem's cause is named once."""

import shutil

import pytest

from eyolox.data.load import inspect_dataset, load_coco_split, load_dataset
from eyolox.errors import EyoloxError
from tests.data.samples import (
    YOLO_CAT,
    get_load_error,
    make_annotation,
    make_coco,
    make_voc_xml,
    write_files,
)

LABELME = {"shapes": [{"label": "cat", "points": [[1, 1], [9, 9]]}]}
DOTA_LINE = "10 10 50 10 50 40 10 40 small-vehicle 0\n"
POLYGON_XML = "<annotation><object><name>a</name><polygon><pt></pt></polygon></object></annotation>"


def get_only_error(path):
    [problem] = inspect_dataset(path).problems
    assert (problem.severity, problem.skippable) == ("error", False)
    return str(problem)


@pytest.mark.parametrize(
    ("name", "content", "expected_cause"),
    [
        ("labelTxt/{}.txt", "imagesource:GoogleEarth\ngsd:0.14\n" + 2 * DOTA_LINE, "DOTA"),
        ("label_2/{}.txt", "Car 0.0 0 -1.5 10 10 50 40 1.6 1.6 3.6 -0.6 1.7 46.7 -1.5", "KITTI"),
        ("{}.xml", POLYGON_XML, "LabelMe XML"),
        ("{}.xml", make_voc_xml().replace("bndbox", "robndbox"), "<robndbox>"),
        ("annotations.xml", "<annotations><version>1.1</version></annotations>", "CVAT's own"),
        ("export.json", '[{"annotations": [{"result": [{"from_name": "a"}]}]}]', "Label Studio"),
        ("_annotations.csv", "filename,class,xmin,ymin,xmax,ymax", "CSV"),
        ("result.json", "", "result.json is empty"),
        ("train.json", "{}", "the file is empty"),
        ("result.json", make_coco(), "the COCO file is empty"),
    ],
    ids=range(10),
)
def test_unreadable_format_is_named(tmp_path, name, content, expected_cause):
    labels = {name.format(stem): content for stem in "ab"}
    write_files(tmp_path, {"images/a.jpg": None, "images/b.jpg": None, **labels})
    assert expected_cause in get_only_error(tmp_path)


@pytest.mark.parametrize(
    "labels",
    [
        {"x.json": make_coco("img_1.jpg", "img_2.jpg")},
        {f"img_{n}.xml": make_voc_xml(f"img_{n}.jpg") for n in (1, 2)},
        {f"img_{n}.json": LABELME for n in (1, 2)},
        {f"labels/img_{n}.txt": YOLO_CAT for n in (1, 2)},
    ],
    ids=["coco", "voc", "labelme", "yolo"],
)
def test_missing_images_are_one_error_with_a_similar_name(tmp_path, labels):
    write_files(tmp_path, labels | {"img_1_small.jpg": None, "other.jpg": None})
    [error] = inspect_dataset(tmp_path).errors
    assert "none of its 2 images" in error.cause and not error.skippable
    assert "expects img_1" in error.cause and error.cause.endswith("img_1_small.jpg")


def test_missing_images_of_an_exp_are_one_error(tmp_path):
    write_files(tmp_path, {"x.json": make_coco("a.png", "b.png"), "train2017/a.jpg": None})
    with pytest.raises(EyoloxError, match=r"expects a\.png, .* is a\.jpg"):
        load_coco_split(tmp_path / "x.json", tmp_path / "train2017", name="train")


def test_embedded_images_are_named(tmp_path):
    write_files(tmp_path, {f"{n}.json": LABELME | {"imageData": "AAAA"} for n in "ab"})
    assert "embedded in imageData" in get_only_error(tmp_path)


def test_each_format_has_its_own_example(tmp_path):
    write_files(tmp_path, {"a.json": make_coco("b.jpg"), "b.json": LABELME, "b.jpg": None})
    assert "coco (a.json), labelme (b.json)" in get_only_error(tmp_path)


@pytest.mark.parametrize("encoding", ["cp866", "gbk", "cp932"])
def test_zip_file_with_code_page_names_must_be_unpacked(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("EYOLOX_CACHE", str(tmp_path / "cache"))
    name = "Фото".encode(encoding)
    placeholder = "Q" * len(name)
    write_files(tmp_path / "set", {"x.json": make_coco("Фото.jpg"), f"{placeholder}.jpg": None})
    shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set")
    file = tmp_path / "set.zip"
    file.write_bytes(file.read_bytes().replace(f"{placeholder}.jpg".encode(), name + b".jpg"))
    for _ in range(2):  # the second load finds it in the cache
        assert "code page, not UTF-8, so Фото.jpg is not found; unpack it" in get_only_error(file)


def test_untouched_roboflow_export_has_no_warning(tmp_path):
    config = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [cat]"
    files = {"data.yaml": config, "README.roboflow.txt": "2 images"}
    for name in ("train", "valid"):
        files |= {f"{name}/images/a.jpg": None, f"{name}/labels/a.txt": YOLO_CAT}
    assert not inspect_dataset(write_files(tmp_path, files)).problems


def test_many_crowds_warn(tmp_path, log):
    labels = make_coco("a.jpg")
    labels["annotations"].append(make_annotation(iscrowd=1))
    load_dataset(write_files(tmp_path, {"a.jpg": None, "train.json": labels}))
    assert any("1 of the 2 boxes in the train split are crowds" in line for line in log)


def test_val_split_needs_scored_boxes_only_for_training(tmp_path):
    files = {"train/a.xml": make_voc_xml(), "val/a.xml": make_voc_xml(objects=[])}
    write_files(tmp_path, files | {"train/a.jpg": None, "val/a.jpg": None})
    assert "the val split has no boxes" in get_load_error(tmp_path)
    assert len(load_dataset(tmp_path, splits=["val"]).split()) == 1
    write_files(tmp_path, {"val/a.xml": make_voc_xml(extra_xml="<difficult>1</difficult>")})
    assert "1 marked difficult" in get_load_error(tmp_path, splits=["val"])
