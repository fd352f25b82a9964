import json

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from supervision import box_iou_batch

import eyolox
from eyolox import Detector
from eyolox.checkpoints.checkpoint import make_checkpoint_metadata
from eyolox.inference.engines.protocol import Thresholds
from eyolox.inference.tiling import detect_in_tiles
from eyolox.upstream.checkpoints import write_checkpoint
from tests.inference import color_detector
from tests.inference.support import make_scene

TILE_HW = (100, 120)


def detect_red(image):
    """Detect exactly, except for objects that would be under 6 px at the input size."""
    stats = cv2.connectedComponentsWithStats((image[..., 2] > 200).astype(np.uint8))[2][1:]
    scale = min(1, TILE_HW[0] / image.shape[0], TILE_HW[1] / image.shape[1])
    stats = stats[stats[:, 2:4].min(1) * scale >= 6]
    scores = 0.9 - stats[:, 4] / 1e6  # a fragment outscores its object
    corners = stats[:, :2], stats[:, :2] + stats[:, 2:4]
    return np.column_stack([*corners, scores, 0 * scores]).astype(np.float32)


@given(st.integers(0, 10**6), st.integers(4, 7), st.integers(4, 7))
def test_each_object_has_one_complete_box(seed, row_count, column_count):
    rng, image = np.random.default_rng(seed), make_scene((60 * row_count, 60 * column_count))
    boxes = [[0, 0, 130, 110]]  # larger than a tile
    for row, column in np.ndindex(row_count, column_count):
        if row > 1 or column > 2:
            corner = rng.integers(0, 45, 2) + np.array([column, row]) * 60
            boxes.append([*corner, *(corner + rng.integers(7, 15, 2))])
    for x1, y1, x2, y2 in boxes:
        image[y1:y2, x1:x2] = 255
    large_box, *small_boxes = sorted(
        detect_in_tiles(detect_red, image, TILE_HW, (1, 0), Thresholds())[:, :4].tolist()
    )
    assert small_boxes == sorted(boxes[1:])
    pixel_size = max(60 * row_count / 100, 60 * column_count / 120)
    assert large_box == pytest.approx(boxes[0], abs=pixel_size)


@pytest.mark.parametrize("scales", [(1,), (1, 0), (1, 1 / 4), (1, 1 / 4, 1 / 16, 1 / 64)])
@pytest.mark.parametrize("seed", range(15))
def test_object_of_any_size_and_position_has_one_complete_box(scales, seed):
    rng = np.random.default_rng(seed)
    image_wh = rng.integers(800, 1400, 2)
    size_wh = (np.geomspace(10, 800, 15)[seed] * rng.uniform(0.7, 1, 2)).astype(int)
    corner = rng.integers(0, image_wh - size_wh, endpoint=True)
    box = [*corner, *(corner + size_wh)]
    image = make_scene(tuple(image_wh[::-1]), red=box)
    (detection,) = detect_in_tiles(detect_red, image, TILE_HW, scales, Thresholds())
    assert detection[:4] == pytest.approx(box, abs=size_wh.max() / 8)


def test_buses_on_tile_seams_have_complete_boxes(shared_directory):
    directory = shared_directory / "open-faults/tile_splits_midsize"
    expected_boxes = np.array(json.loads((directory / "truth.json").read_text())["xyxy"])
    detector = Detector(shared_directory / "data/weights/yolox_nano.pth", tile=True)
    detections = detector(directory / "scene.jpg")
    ious = box_iou_batch(expected_boxes, detections.xyxy)
    is_bus = detections["class_name"] == "bus"
    assert is_bus.sum() == (ious > 0.75).sum() == (ious[:, is_bus] > 0.75).any(1).sum() == 8


def test_model_trained_on_tiles_uses_tiling_by_default(tmp_path):
    metadata = make_checkpoint_metadata(
        None, ("red", "green"), color_detector.Exp.test_size, tile_scales=(0.5,)
    )
    write_checkpoint(
        {"model": color_detector.ColorDetector().state_dict(), "eyolox": metadata},
        [tmp_path / "m.pth"],
    )
    image = make_scene((900, 1400), red=(800, 600, 824, 620))
    path = eyolox.export(tmp_path / "m.pth", format="openvino", model=color_detector.Exp())
    assert Detector(path)(image).xyxy == pytest.approx(np.array([[800, 600, 824, 620]]), abs=1)
    assert len(Detector(path, tile=False)(image)) == 0


def test_tiling_detects_objects_lost_by_downscaling(color_export):
    image = make_scene((500, 700), red=(400, 300, 410, 312), green=(20, 30, 320, 260))
    assert list(Detector(color_export)(image).class_id) == [1]
    detector = Detector(color_export, tile=True)
    detections = detector(image)
    assert list(detections.class_id) == [0, 1] and list(detections.data) == ["class_name"]
    assert detections.xyxy == pytest.approx(
        np.array([(400, 300, 410, 312), (20, 30, 320, 260)]), abs=6
    )
    assert len(detector(make_scene((500, 700)))) == 0
    assert len(detector(make_scene((60, 90), red=(5, 5, 40, 40)))) == 1
