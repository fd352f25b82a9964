import re
from types import SimpleNamespace

import pytest

from eyolox.data.load import load_dataset, load_devkit
from eyolox.errors import EyoloxError
from tests.data.samples import (
    BOX,
    CAT,
    get_load_error,
    list_boxes,
    list_split_paths,
    make_voc_xml,
    write_files,
)

PART_XML = "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></part>"  # noqa: E501


def write_devkit(root, sets, classes=("cat",) * 4):
    files = {f"ImageSets/Main/{name}.txt": "\n".join(stems) for name, stems in sets.items()}
    for stem, name in zip("abcd", classes, strict=True):
        files[f"Annotations/{stem}.xml"] = make_voc_xml(f"{stem}.jpg", [(name, *BOX)])
        files[f"JPEGImages/{stem}.jpg"] = files[f"SegmentationClass/{stem}.png"] = None
    return write_files(root, files)


@pytest.mark.parametrize(
    "xml",
    [
        make_voc_xml().replace("\n", "\r\n").encode("utf-8-sig"),
        ('<?xml version="1.0" encoding="UTF-16"?>' + make_voc_xml()).encode("utf-16"),
        '\n <?xml version="1.0"?>' + make_voc_xml(),
        re.sub("<.*?>", lambda tag: tag[0].upper(), make_voc_xml()),
        make_voc_xml().replace("<annotation>", '<annotation xmlns="urn:x" verified="yes">'),
        make_voc_xml().replace(">cat<", ">\n cat <").replace(">11<", "> 11.0\n<"),
        make_voc_xml("old name.png"),
        make_voc_xml(objects=[("cat", 50, 40, 10, 10)]),
        make_voc_xml(extra_xml=PART_XML + "<difficult/>"),
        re.sub("<size>.*</size>", "", make_voc_xml()),
    ],
    ids=range(10),
)
def test_nonstandard_xml_is_normalized(tmp_path, xml):
    split = load_dataset(write_files(tmp_path, {"a.XML": xml, "a.JPG": None})).split()
    assert list_boxes(split) == CAT and not split.difficult.any()


def test_fractional_clipped_and_difficult_boxes_are_read(tmp_path):
    xml = make_voc_xml(
        objects=[("cat", -1, 10.6, 300, 40), ("cat", 5, 5, 5, 9)],
        extra_xml="<difficult>1</difficult>",
    )
    split = load_dataset(write_files(tmp_path, {"a.xml": xml, "a.jpg": None})).split()
    assert (list_boxes(split), split.dropped_box_count) == ([("cat", 0, 10.6, 200, 40)], 1)
    assert split.difficult.tolist() == [True]


@pytest.mark.parametrize(
    ("xml", "expected_reason"),
    [
        (make_voc_xml()[:-20], "not valid XML"),
        ("", "not valid XML"),
        ('<!DOCTYPE a [<!ENTITY x "cat">]>' + make_voc_xml().replace("cat", "&x;"), "entities"),
        (
            make_voc_xml().replace("<xmin>11", "<xmin>left"),
            "object 1: <xmin> in <bndbox> is 'left'",
        ),
        (make_voc_xml().replace("cat", ""), "object 1: <name>"),
        (make_voc_xml(objects=[("cat", -0.9, -0.9, -0.5, -0.5)]), "normalised"),
        (make_voc_xml().replace("200", "400"), "400×100"),
        (make_voc_xml(extra_xml="<name>dog</name>"), "<name> has several values: cat, dog"),
        (make_voc_xml().replace("object>", "item>"), "<bndbox> is in <item>"),
    ],
    ids=range(9),
)
def test_invalid_file_is_reported_and_skippable(tmp_path, xml, expected_reason):
    write_files(
        tmp_path, {"a.xml": xml, "a.jpg": None, "b.xml": make_voc_xml("b.jpg"), "b.jpg": None}
    )
    assert "a.xml" in get_load_error(tmp_path) and expected_reason in get_load_error(tmp_path)
    assert list_split_paths(load_dataset(tmp_path, skip_bad=True), tmp_path) == {"train": ["b.jpg"]}


def test_unpaired_images_and_labels_are_reported(tmp_path, log):
    write_files(tmp_path, {"1.xml": make_voc_xml("photo.jpg"), "photo.jpg": None, "new.jpg": None})
    assert list_split_paths(load_dataset(tmp_path), tmp_path) == {"train": ["photo.jpg"]}
    assert "left out: new.jpg" in "".join(log)
    assert "2.xml" in get_load_error(write_files(tmp_path, {"2.xml": make_voc_xml("gone.jpg")}))
    assert "labels the same image" in get_load_error(
        write_files(tmp_path, {"2.xml": make_voc_xml("photo.jpg")})
    )


def test_class_names_merge_by_case_except_single_letters(tmp_path, log):
    dataset = load_dataset(write_devkit(tmp_path / "1", {}, ("Cat", "cat", "cat", "RBC")))
    assert dataset.classes == ("RBC", "cat") and "Cat is read as cat" in "".join(log)
    assert load_dataset(write_devkit(tmp_path / "2", {}, "aAaB")).classes == ("A", "B", "a")


@pytest.mark.parametrize(
    ("sets", "expected"),
    [
        (
            {"train": "ba", "val": "c", "trainval": "abc", "test": "d", "cat_train": "d"},
            {"train": "ba", "val": "c", "test": "d"},
        ),
        ({"trainval": "abc", "test": "d"}, {"train": "abc", "test": "d"}),
        ({"trainval": "abc", "val": "b"}, {"train": "ac", "val": "b"}),
        ({"Valid": ["", "JPEGImages\\b.jpg "]}, {"train": "acd", "val": "b"}),
        ({"default": "abcd", "test": "xyz"}, {"train": "abcd"}),
    ],
)
def test_image_set_lists_define_splits(tmp_path, sets, expected):
    actual = list_split_paths(load_dataset(write_devkit(tmp_path, sets)), tmp_path)
    assert actual == {name: [f"JPEGImages/{s}.jpg" for s in expected[name]] for name in expected}


def test_listed_image_without_label_file_is_rejected(tmp_path):
    assert "train.txt: line 2: x has no label file" in get_load_error(
        write_devkit(tmp_path, {"train": "ax"})
    )


def test_devkit_sets_are_concatenated_with_shared_classes(tmp_path):
    write_devkit(
        tmp_path / "VOC2007", {"trainval": "ba", "test": "c"}, ("dog", "cat", "cat", "ant")
    )
    write_devkit(tmp_path / "VOC2012", {"trainval": "a"})
    train = load_devkit(tmp_path, [("2012", "trainval"), ("2007", "trainval")], ("bus",))
    assert [image.path[-18:] for image in train.images] == [
        f"{year}/JPEGImages/{stem}.jpg" for year, stem in ("2a", "7b", "7a")
    ]
    assert [name for name, *_ in list_boxes(train)] == ["cat", "cat", "dog"]
    assert len({image.id for image in train.images}) == 3
    assert (
        load_devkit(tmp_path, [("2007", "test")], ("bus",)).classes
        == train.classes
        == ("ant", "cat", "dog")
    )
    mapped_split = load_devkit(
        tmp_path, [("2007", "test")], ("bus",), SimpleNamespace(class_to_ind={"cat": 1, "fox": 0})
    )
    assert (mapped_split.class_ids.tolist(), mapped_split.classes) == ([1], ("fox", "cat"))
    with pytest.raises(EyoloxError, match=r"val\.txt: no such file"):
        load_devkit(tmp_path, [("2007", "val")], ("bus",))
