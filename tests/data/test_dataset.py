from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from eyolox.data.coco_export import to_coco
from eyolox.data.load import load_dataset
from eyolox.errors import EyoloxError
from tests.data.samples import YOLO_CAT, list_boxes, write_files


@pytest.fixture(scope="module")
def pet_dataset(tmp_path_factory):
    """40 images of 0 to 3 boxes. Only image 39 has a fox."""
    root = tmp_path_factory.mktemp("pets")
    files = {"classes.txt": "cat\ndog\nfox\nunseen"}
    for index in range(40):
        lines = [
            f"{box % 2} {0.2 + box / 5} {0.3 + index / 100} 0.1 0.2" for box in range(index % 4)
        ]
        files |= {f"{index:02}.jpg": None, f"{index:02}.txt": "\n".join(lines)}
    write_files(root, files | {"39.txt": "2" + YOLO_CAT[1:]})
    return load_dataset(root)


def copy_splits(dataset, *names):
    return replace(dataset, splits={name: replace(dataset.split(), name=name) for name in names})


@given(st.lists(st.integers(0, 39), max_size=6))
def test_subset_preserves_boxes_of_each_image(pet_dataset, indices):
    source = pet_dataset.split()
    selected_split = source.select_subset(indices, "subset")
    assert selected_split.images == tuple(source.images[index] for index in indices)
    for position, index in enumerate(indices):
        assert (
            list_boxes(selected_split)[selected_split.get_box_slice(position)]
            == list_boxes(source)[source.get_box_slice(index)]
        )


def test_classes_are_matched_by_name(pet_dataset):
    split = pet_dataset.split().with_classes(["fox", "ant", "dog", "cat"])
    assert list_boxes(split) == list_boxes(pet_dataset.split()) and split.category_ids == (
        3,
        5,
        2,
        1,
    )
    with pytest.raises(EyoloxError, match="has boxes of dog, fox, but"):
        pet_dataset.split().with_classes(["cat"])


def test_split_is_selected_by_alias_or_default(pet_dataset):
    full_dataset = copy_splits(pet_dataset, "train", "val", "test")
    assert {full_dataset.split(name).name for name in (None, "valid", "Validation", "val2017")} == {
        "val"
    }
    assert copy_splits(pet_dataset, "train", "test").split(None).name == "test"
    with pytest.raises(EyoloxError, match=r"no dev split\. It has: train, val, test"):
        full_dataset.split("dev")


def test_coco_export_gives_perfect_ap_and_ignores_difficult_boxes(pet_dataset):
    split = pet_dataset.split()
    difficult = np.arange(len(split.class_ids)) % 3 == 0
    ground_truth = COCO()
    ground_truth.dataset = to_coco(replace(split, difficult=difficult))
    ground_truth.createIndex()
    all_detections = [box | {"score": 0.9} for box in to_coco(split)["annotations"]]
    for detections in (
        all_detections,
        [
            box
            for box, is_difficult in zip(all_detections, difficult, strict=True)
            if not is_difficult
        ],
    ):
        evaluation = COCOeval(ground_truth, ground_truth.loadRes(detections), "bbox")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        assert evaluation.stats[0] == pytest.approx(1)
