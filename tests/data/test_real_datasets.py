"""Real exports, and the malformed datasets of `shared/cases`."""

import numpy as np
import pytest

from eyolox.data.load import load_dataset
from eyolox.imaging.images import read_image
from tests.data.samples import get_load_error, list_boxes

EQUIVALENT_CASES = {
    "coco": """ann_imgid_string annid_duplicate annid_from_0 annid_missing area_zero backslash
        bbox_strings bom utf16 cat_from_0 cat_gaps cat_unsorted imgid_string_digits iscrowd_string
        no_area no_info no_iscrowd non_ascii size_missing size_zero box_neg_size roboflow_super
        val_reordered""",
    "voc": """JPG png blank_line custom_class difficult_empty no_pose no_size size_zero swapped
        upper""",
}
REJECTED_CASES = {
    "coco_imgid_duplicate": "duplicate image id",
    "coco_size_wrong": "640×480",
    "coco_size_swapped": "100×200",
    "coco_bbox_normalised": "normalised",
    "coco_bbox_empty": "bbox is []",
    "coco_box_nan": "NaN",
    "coco_unknown_category": "unknown category_id",
    "coco_no_annotations_key": '"annotations"',
    "coco_cp1252": "UTF-8",
    "img_truncated_jpeg": "truncated",
    "img_zero_bytes": "empty",
}


@pytest.mark.parametrize("format", EQUIVALENT_CASES)
def test_equivalent_cases_equal_clean_dataset(shared_directory, format):
    clean_split = load_dataset(shared_directory / f"cases/{format}_clean").split()
    for case in EQUIVALENT_CASES[format].split():
        split = load_dataset(shared_directory / f"cases/{format}_{case}").split()
        assert len(split.classes) == len(clean_split.classes), case
        for field in ("boxes_xyxy", "class_ids", "offsets", "areas", "crowd", "difficult"):
            assert np.array_equal(getattr(split, field), getattr(clean_split, field)), case


@pytest.mark.parametrize(
    ("case", "first_box", "count", "dropped_count"),
    [
        ("coco_box_neg_xy", ("cat", 0, 0, 30, 30), 6, 0),
        ("coco_box_overhang", ("cat", 180, 80, 200, 100), 6, 0),
        ("coco_box_outside", ("dog", 100, 40, 160, 90), 5, 1),
        ("coco_box_zero_size", ("dog", 100, 40, 160, 90), 5, 1),
        ("coco_val_lacks_first", ("dog", 100, 40, 160, 90), 3, 0),
        ("voc_float", ("cat", 10.6, 10.6, 49, 39), 1, 0),
        ("img_1x1000", ("cat", 0, 10, 1, 110), 1, 0),
    ],
)
def test_invalid_boxes_are_clipped_or_dropped(
    shared_directory, case, first_box, count, dropped_count
):
    split = load_dataset(shared_directory / "cases" / case).split()
    assert (list_boxes(split)[0], len(split.class_ids), split.dropped_box_count) == (
        first_box,
        count,
        dropped_count,
    )


@pytest.mark.parametrize(
    "case",
    ["exif6_upright_labels", "exif6_raw_labels", "16bit_12used", "rgba_black_on_transparent"],
)
def test_object_is_visible_in_its_box(shared_directory, case):
    split = load_dataset(shared_directory / f"cases/img_{case}").split()
    image = read_image(split.images[0].path, apply_exif=split.images[0].apply_exif)
    x1, y1, x2, y2 = split.boxes_xyxy[0].astype(int)
    assert abs(image[y1:y2, x1:x2].mean() - np.median(image)) > 150


@pytest.mark.parametrize("case", REJECTED_CASES)
def test_invalid_cases_are_rejected(shared_directory, case):
    assert REJECTED_CASES[case] in get_load_error(shared_directory / "cases" / case).replace(
        case, ""
    )


@pytest.mark.parametrize(
    ("name", "classes", "images", "box_count", "dropped_count"),
    [
        ("bccd", 3, [205, 87, 72], 4886, 2),
        ("aquarium", 7, [448, 127, 63], 4815, 2),
        ("coco206", 80, [206], 1786, 0),
        ("aerial", 5, [65], 2593, 0),
    ],
)
def test_real_datasets_have_expected_counts(
    shared_directory, name, classes, images, box_count, dropped_count
):
    dataset = load_dataset(shared_directory / "data" / name)
    splits = dataset.splits.values()
    assert (len(dataset.classes), list(map(len, splits))) == (classes, images)
    assert sum(len(split.class_ids) for split in splits) == box_count
    assert sum(split.dropped_box_count for split in splits) == dropped_count


@pytest.mark.parametrize("export", ["coco_format_v1", "coco_format_v2", "yolo_format"])
def test_exports_agree_within_one_pixel(shared_directory, export):
    split, expected_split = (
        load_dataset(shared_directory / "data/voc100" / name).split()
        for name in (export, "pascalvoc_format")
    )
    split = split.with_classes(expected_split.classes)
    split = split.select_subset(np.argsort([image.path for image in split.images]), "sorted")
    assert len(split.class_ids) == len(expected_split.class_ids) == 273
    differences = abs(split.boxes_xyxy[:, None] - expected_split.boxes_xyxy).max(axis=2)
    is_same_object = (
        split.get_box_image_indices()[:, None] == expected_split.get_box_image_indices()
    ) & (split.class_ids[:, None] == expected_split.class_ids)
    assert (is_same_object & (differences <= 1.001)).any(axis=0).all()


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("voc_multiple_bndbox", [2, 2, 3]),
        ("duplicate_boxes/duplicated", [1, 1, 1, 1]),
        ("coco_masks_as_crowd/all", "set iscrowd to 0"),
        ("coco_bbox_xyxy", "xyxy order"),
        ("yolo_merged_exports", "the class lists differ"),
        ("voc_robndbox", "<robndbox>"),
    ],
)
def test_misleading_exports_are_read_or_rejected(shared_directory, case, expected):
    path = shared_directory / "open-faults" / case
    if isinstance(expected, str):
        assert expected in get_load_error(path)
    else:
        assert load_dataset(path).split().count_objects_per_class().tolist() == expected
