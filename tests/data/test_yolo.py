import pytest
from hypothesis import given
from hypothesis import strategies as st

from eyolox.data.load import load_dataset
from tests.data.samples import (
    BOX,
    CAT,
    YOLO_CAT,
    get_load_error,
    list_boxes,
    list_split_paths,
    write_files,
    write_noise_image,
)


def write_single_image(root, label=YOLO_CAT, files=None):
    return write_files(
        root, {"a.jpg": None, "a.txt": label, **(files or {"classes.txt": "cat\ndog\n"})}
    )


@pytest.mark.parametrize(
    "label",
    [
        "\r\n 0\t0.15  0.25 0.2 0.3 \r\n\r\n".encode("utf-8-sig"),
        YOLO_CAT.encode("utf-16"),
        "# a comment\r0.0 1.5e-1 .25 0.2 0.3",
        "0,0.15,0.25,0.2,0.3",
        "0, 0.15, 0.25, 0.2, 0.3",
        "0 0,15 0,250 0,2 0,3",
        "0 0.15 0.25 0.2 0.3 0.97",
        "0 0.05 0.1 0.25 0.2 0.1 0.4",
        "0 0.05 0.1 0.25 0.1 0.25 0.4 0.05 0.4",
    ],
    ids=range(9),
)
def test_nonstandard_lines_are_normalized(tmp_path, label):
    assert list_boxes(load_dataset(write_single_image(tmp_path, label)).split()) == CAT


def test_keypoints_are_not_a_polygon(tmp_path):
    config = {"data.yaml": "names: [cat]\nkpt_shape: [2, 2]"}
    write_single_image(tmp_path, "0 0.15 0.25 0.2 0.3 0.1 0.1 0.2 0.2", config)
    assert list_boxes(load_dataset(tmp_path).split()) == CAT


@pytest.mark.parametrize(
    ("line", "expected_reason"),
    [
        ("0 30 25 40 30", "not normalised"),
        ("0 nan 0.2 0.2 0.2", "nan"),
        ("0 0.1 0.1 0.1", "4 values"),
        ("2 0.1 0.1 0.1 0.1", "unknown class 2"),
        ("-1 0.1 0.1 0.1 0.1", "expected an integer"),
        ("cat 0.1 0.1 0.1 0.1", "'cat'"),
    ],
)
def test_invalid_line_error_names_line_number(tmp_path, line, expected_reason):
    message = get_load_error(write_single_image(tmp_path, f"{YOLO_CAT}\n{line}"))
    assert "a.txt: line 3" in message and expected_reason in message


@pytest.mark.parametrize(
    ("files", "classes"),
    [
        ({"data.yaml": "nc: 3\nnames: [no, 007, 猫]".encode("utf-16")}, ("no", "007", "猫")),
        ({"pets.YML": "Names:\r\n\t1:\xa0dog\r\n\t0: cat\r\ntest:\r\n"}, ("cat", "dog")),
        ({"obj.names": "\ufeffbig cat \r\ndog\r\n\r\n"}, ("big cat", "dog")),
        ({"_darknet.labels": "cat"}, ("cat",)),
        ({"obj.data": "classes=1\nnames = data/b.names", "a.names": "x", "b.names": "y"}, ("y",)),
        ({"data.yaml": "nc: 3"}, ("0", "1", "2")),
    ],
)
def test_class_names_are_read_from_each_file_type(tmp_path, files, classes):
    assert load_dataset(write_single_image(tmp_path, files=files)).classes == classes


def test_unnamed_classes_keep_their_numbers(tmp_path):
    write_files(tmp_path, {"a.jpg": None, "a.txt": "11" + YOLO_CAT[1:] + "2" + YOLO_CAT[1:]})
    split = load_dataset(tmp_path).split()
    assert (len(split.classes), split.class_ids.tolist(), split.classes[11]) == (12, [11, 2], "11")


def test_class_lists_apply_per_directory(tmp_path):
    write_single_image(tmp_path / "train")
    write_single_image(tmp_path / "val", files={"classes.txt": "dog\ncat"})
    assert list_boxes(load_dataset(tmp_path).split("val")) == [("dog", *BOX)]


@pytest.mark.parametrize(
    ("files", "expected_reason"),
    [
        ({"data.yaml": "names: !!python/tuple [cat]"}, "YAML tags"),
        ({"data.yaml": "a: &a [cat]\nnames: *a"}, "YAML aliases"),
        ({"data.yaml": "names: " + "[" * 5000}, "nested beyond the limit"),
        ({"data.yaml": "names: [cat]\n#" + "x" * 2**20}, "larger than the limit"),
        ({"data.yaml": "names: {0: cat, 0: dog}"}, "the key 0 is repeated"),
        ({"data.yaml": "names: [cat"}, "not valid YAML"),
        ({"data.yaml": "nc: 2\nnames: [cat]"}, "declares 2 classes, but names 1"),
        ({"data.yaml": "nc: 999999999"}, "integer from 0 to 99,999"),
        ({"a.yaml": "names: [cat]", "b.yaml": "names: [dog]"}, "give the path of one"),
        ({"a.names": "cat", "b.names": "dog"}, "differ"),
    ],
)
def test_invalid_class_lists_are_rejected(tmp_path, files, expected_reason):
    assert expected_reason in get_load_error(write_single_image(tmp_path, files=files))


def test_backgrounds_orphan_labels_and_unlabelled_directories_warn(tmp_path, log):
    extra_files = {
        "b.jpg": None,
        "c.jpg": None,
        "c.txt": "",
        "gone.txt": YOLO_CAT,
        "new/d.jpg": None,
    }
    dataset = load_dataset(write_files(write_single_image(tmp_path), extra_files))
    assert list_split_paths(dataset, tmp_path) == {"train": ["a.jpg", "b.jpg", "c.jpg"]}
    for expected_message in ("backgrounds: b.jpg", "left out: d.jpg", "gone.txt: not read"):
        assert expected_message in "".join(log)


def test_images_sharing_a_label_file_are_rejected(tmp_path):
    write_files(write_single_image(tmp_path), {"a.png": None, "b.jpg": None, "b.txt": YOLO_CAT})
    assert "same stem" in get_load_error(tmp_path)
    assert list_split_paths(load_dataset(tmp_path, skip_bad=True), tmp_path) == {"train": ["b.jpg"]}


def test_val_split_without_label_files_is_rejected(tmp_path):
    write_single_image(tmp_path / "train")
    write_files(tmp_path, {"val/b.jpg": None, "data.yaml": "train: train\nval: val\nnames: [cat]"})
    assert "no image of the val split has a label file" in get_load_error(tmp_path)


@given(st.lists(st.integers(0, 60), min_size=4, max_size=4, unique=True), st.sampled_from([1, 6]))
def test_normalized_boxes_round_trip_with_exif_orientation(tmp_path_factory, values, orientation):
    root = tmp_path_factory.getbasetemp() / "normalised"
    (x1, x2), (y1, y2) = sorted(values[:2]), sorted(values[2:])
    width, height = (90, 60) if orientation == 1 else (60, 90)
    sizes = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height
    write_single_image(root, " ".join(map(str, (0, *sizes))))
    write_noise_image(root / "a.jpg", (90, 60), orientation)
    assert list_boxes(load_dataset(root).split()) == [("cat", x1, y1, x2, y2)]
