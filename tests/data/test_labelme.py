import pytest

from eyolox.data.load import load_dataset
from tests.data.samples import get_load_error, list_boxes, write_files


def make_shape(shape_type, *points, label="cat", **fields):
    return {"label": label, "points": points, "shape_type": shape_type, "group_id": None, **fields}


def write_labelme(root, *shapes, **fields):
    record = {"version": "5.5.0", "flags": {}, "shapes": shapes, "imagePath": "..\\old\\a.jpg"}
    record |= {"imageData": None, "imageHeight": 100, "imageWidth": 200, **fields}
    return write_files(root, {"a.jpg": None, "a.json": record})


@pytest.mark.parametrize(
    "shapes",
    [
        [make_shape("rectangle", [40, 40], [10, 10])],
        [make_shape("rectangle", [10, 10], [40, 10], [40, 40], [10, 40], difficult=False)],
        [make_shape("rotation", [25, 10], [40, 25], [25, 40], [10, 25], direction=0.78)],
        [make_shape("polygon", [10, 10], [40, 20], [20, 40])],
        [make_shape("circle", [25, 25], [34, 37])],
        [
            make_shape("polygon", [10, 10], [20, 10], [20, 20], group_id=1),
            make_shape("polygon", [30, 30], [40, 30], [40, 40], group_id=1),
        ],
    ],
)
def test_shapes_are_converted_to_enclosing_boxes(tmp_path, shapes):
    for path in (write_labelme(tmp_path, *shapes), tmp_path / "a.json"):
        assert list_boxes(load_dataset(path).split()) == [("cat", 10, 10, 40, 40)]


def test_points_and_lines_are_counted_and_excluded(tmp_path, log):
    shapes = make_shape("rectangle", [1, 1], [9, 9]), make_shape("point", [5, 5], label="nose")
    assert load_dataset(write_labelme(tmp_path, *shapes)).classes == ("cat",)
    assert any("left out: 1 point" in line for line in log)


def test_reserved_labels_are_not_classes(tmp_path):
    labels = ("cat", "__ignore__", "_background_")
    shapes = [
        make_shape("rectangle", [1, 1], [9, 9], label=label, difficult=None) for label in labels
    ]
    assert list_boxes(load_dataset(write_labelme(tmp_path, *shapes)).split()) == [
        ("cat", 1, 1, 9, 9)
    ]


def test_errors_name_file_and_shape(tmp_path):
    valid_shape = make_shape("rectangle", [1, 1], [9, 9])
    assert "a.json: object 2" in get_load_error(
        write_labelme(tmp_path, valid_shape, make_shape("rectangle", [1, 1]))
    )
    assert "object 1" in get_load_error(
        write_labelme(tmp_path, make_shape("polygon", [1, "x"], [2, 2]))
    )
    assert "200×99" in get_load_error(write_labelme(tmp_path, valid_shape, imageHeight=99))
    write_files(write_labelme(tmp_path, valid_shape), {"b.jpg": None, "b.json": '{"shapes": ['})
    assert "b.json: line 1: not valid JSON" in get_load_error(tmp_path)


def test_image_path_conflicting_with_same_stem_image_is_rejected(tmp_path):
    write_files(
        write_labelme(tmp_path, make_shape("rectangle", [1, 1], [9, 9]), imagePath="b.jpg"),
        {"b.jpg": None},
    )
    assert "could mean any of" in get_load_error(tmp_path)
    (tmp_path / "a.jpg").unlink()
    assert load_dataset(tmp_path).split().images[0].path.endswith("b.jpg")
