import json
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import batched_nms
from yolox.data.data_augment import preproc

import eyolox
from eyolox import Detector, EyoloxError
from eyolox.checkpoints.checkpoint import make_checkpoint_metadata
from eyolox.cli.main import main
from eyolox.inference.engines.graph import decode_outputs
from eyolox.inference.engines.protocol import Thresholds
from eyolox.inference.engines.torch_engine import TorchEngine
from eyolox.inference.letterbox import letterbox, map_boxes_to_image
from eyolox.upstream.checkpoints import write_checkpoint
from tests.inference import color_detector as color_model
from tests.inference.support import (
    COLOR_CLASSES,
    RANDOM_MODEL_CLASSES,
    RANDOM_MODEL_SIZE,
    SMALL_ARCHITECTURE,
    assert_same_rows,
    build_random_network,
    detect_with_upstream,
    make_blob_image,
    make_scene,
    to_rows,
)

image_sizes = st.integers(1, 700)


@pytest.fixture(scope="module")
def color_detector(color_export):
    return Detector(color_export)


@pytest.mark.parametrize(("conf", "nms"), [(0.01, 0.65), (0.25, 0.3)])
def test_boxes_equal_upstream(random_checkpoint, conf, nms):
    detector = Detector(random_checkpoint, conf=conf, nms=nms, device="cpu", precision="fp32")
    image = make_blob_image((192, 256))
    detections = detector(image)
    assert_same_rows(
        to_rows(detections), detect_with_upstream(build_random_network(), image, conf, nms)
    )
    assert 3 < len(detections) < 252 and len(set(detections.class_id)) > 1
    assert list(detections.confidence) == sorted(detections.confidence, reverse=True)
    assert list(detections.data["class_name"]) == [
        RANDOM_MODEL_CLASSES[i] for i in detections.class_id
    ]
    assert (detector.class_names, detector.input_size) == (RANDOM_MODEL_CLASSES, RANDOM_MODEL_SIZE)


def test_torch_engine_returns_upstreams_highest_scoring_boxes():
    image, network = make_blob_image(RANDOM_MODEL_SIZE), build_random_network()
    engine = TorchEngine(network, RANDOM_MODEL_SIZE, "cpu", None)
    expected = detect_with_upstream(network, image, 0.01, 0.65)[:7]
    assert_same_rows(np.column_stack(engine(image[None], Thresholds(0.01, 0.65, 7))[:3]), expected)


@pytest.fixture(scope="module")
def detector_and_torch_engine(random_checkpoint):
    detector = Detector(random_checkpoint, device="cpu", precision="fp32")
    return detector, TorchEngine(build_random_network(), RANDOM_MODEL_SIZE, "cpu", None)


@given(st.sets(st.integers(0, 2)), st.booleans(), st.integers(1, 20), st.floats(0.1, 0.9))
def test_classes_are_filtered_before_nms_and_max_detections(
    detector_and_torch_engine, classes, agnostic, max_detections, nms
):
    (detector, torch_engine), image = detector_and_torch_engine, make_blob_image(RANDOM_MODEL_SIZE)
    rows = torch.from_numpy(to_rows(detector(image, conf=0.05, nms=1)))
    rows = rows[np.isin(rows[:, 5], list(classes))]
    expected = rows[batched_nms(rows[:, :4], rows[:, 4], rows[:, 5] * (not agnostic), nms)][
        :max_detections
    ]
    options = {"conf": 0.05, "nms": nms, "max_detections": max_detections, "agnostic_nms": agnostic}
    detections = detector(image, classes=[RANDOM_MODEL_CLASSES[i] for i in classes], **options)
    boxes = torch_engine(image[None], Thresholds(classes=tuple(classes), **options))
    for rows in (to_rows(detections), np.column_stack(boxes[:3])):
        if classes:
            assert_same_rows(rows, expected.numpy())
        else:
            assert not len(rows)


def test_call_options_apply_only_to_that_call(color_export):
    image = make_scene((96, 128), (20, 30, 60, 70), (70, 10, 100, 40))
    detector = Detector(color_export, classes="red")
    options = [{}, {"classes": 1}, {"classes": None}, {"classes": None, "conf": 0.7}] * 10
    with ThreadPoolExecutor(4) as pool:
        detections = list(
            pool.map(lambda call_options: list(detector(image, **call_options).class_id), options)
        )
    assert detections == [[0], [1], [0, 1], [0]] * 10
    detector.classes = np.array([1])
    assert list(pickle.loads(pickle.dumps(detector))(image).class_id) == [1]
    with pytest.raises(TypeError, match=r"'iou'.*conf, nms"):
        detector(image, iou=0.5)
    for invalid_class in (2, -1, 0.0, True, "blue"):
        with pytest.raises(EyoloxError, match="no class"):
            detector(image, classes=invalid_class)


def test_pickled_copy_keeps_its_options_and_loads_at_first_use(color_export, tmp_path):
    path = shutil.copy(color_export, tmp_path)
    detector = Detector(path, tile=True, names=["a", "b"])
    detector.conf, detector.max_detections = 0.7, 5
    loaded_copy, lazy_copy = (pickle.loads(pickle.dumps(detector)) for _ in range(2))
    assert (loaded_copy.class_names, loaded_copy.tile_scales) == (("a", "b"), detector.tile_scales)
    Path(path).unlink()
    lazy_copy = pickle.loads(pickle.dumps(lazy_copy))
    assert (lazy_copy.conf, lazy_copy.max_detections) == (0.7, 5)
    with pytest.raises(EyoloxError, match=color_export.name):
        lazy_copy(make_scene((96, 128)))


def test_list_input_returns_results_in_order(color_detector):
    boxes = [[10 + shift, 10, 40 + shift, 50] for shift in range(0, 80, 8)]
    images = [cv2.imencode(".tif", make_scene((96, 128), box))[1].tobytes() for box in boxes]
    assert [detections.xyxy.round().tolist() for detections in color_detector(images)] == [
        [box] for box in boxes
    ]
    assert color_detector([]) == []


def test_reduced_precision_keeps_coordinates_exact(tmp_path):
    """The boxes of a head that always predicts the same offsets are known exactly."""
    network = build_random_network()
    for layer in network.head.reg_preds:
        layer.weight.data.zero_()
        layer.bias.data = torch.tensor([0.28125, 0.28125, 0, 0])
    path, metadata = (
        tmp_path / "fixed.pth",
        make_checkpoint_metadata(SMALL_ARCHITECTURE, RANDOM_MODEL_CLASSES, (64, 2048)),
    )
    write_checkpoint({"model": network.state_dict(), "eyolox": metadata}, [path])
    detections = Detector(path, conf=0, nms=1, max_detections=5000, device="cpu")(
        make_blob_image((64, 2048))
    )
    boxes = detections.xyxy[(detections.xyxy[:, :2] > 0).all(1)]
    strides = boxes[:, 2] - boxes[:, 0]
    assert len(boxes) > 2000 and set(strides) == {8, 16, 32}
    assert set((boxes[:, 0] / strides + 0.5) % 1) == {0.28125}


def test_half_precision_grids_are_decoded_in_full_precision():
    raw = torch.zeros(1, 4 * 512 + 2 * 256 + 128, 6, dtype=torch.float16)
    raw[..., 0] = 0.28125
    boxes_xyxy = decode_outputs(raw, 32, 4096, (8, 16, 32))[0]
    assert boxes_xyxy[0, 511].tolist() == [4086.25, 0, 4094.25, 4]


@given(st.tuples(image_sizes, image_sizes), st.tuples(st.integers(1, 6), st.integers(1, 6)))
def test_letterbox_equals_upstream_and_tight_removes_only_padding(image_hw, grid_hw):
    image, size = make_blob_image(image_hw), (32 * grid_hw[0], 32 * grid_hw[1])
    full_input, pad_to_stride = (
        letterbox(image, image_hw, size, pad_to_stride=t) for t in (False, True)
    )
    ratio = min(size[0] / image_hw[0], size[1] / image_hw[1])
    if min(image_hw) * ratio >= 1 and ratio > 0.5:  # else upstream crashes, or skips pixels
        assert np.array_equal(full_input, preproc(image, size)[0].transpose(1, 2, 0))
    height, width = pad_to_stride.shape[:2]
    assert height % 32 == width % 32 == 0 and np.array_equal(
        pad_to_stride, full_input[:height, :width]
    )
    assert (full_input[height:] == 114).all() and (full_input[:, width:] == 114).all()
    assert (pad_to_stride[-32:] != 114).any() and (pad_to_stride[:, -32:] != 114).any()
    oversized_box = np.array([[-5, -5, size[1] + 1, size[0] + 1]], np.float32)
    assert map_boxes_to_image(oversized_box, image_hw, size).tolist() == [[0, 0, *image_hw[::-1]]]


@given(st.integers(100, 400), st.integers(100, 400), st.floats(0, 0.7), st.floats(0, 0.7))
def test_boxes_match_object_coordinates(color_detector, height, width, left, top):
    box = np.array([left * width, top * height, (left + 0.3) * width, (top + 0.3) * height], int)
    detections = color_detector(make_scene((height, width), green=box))
    assert list(detections.data["class_name"]) == [COLOR_CLASSES[1]]
    assert detections.xyxy[0] == pytest.approx(box, abs=2 * max(height, width) / 128)


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_exif_orientation_is_applied_for_every_input_type(color_detector, tmp_path, orientation):
    box = (100, 200, 500, 400)
    transposed_image, path, exif = (
        make_scene((600, 1100), red=box),
        tmp_path / "rotated.jpg",
        Image.Exif(),
    )
    exif[0x0112] = orientation
    stored_pixels = np.rot90(transposed_image, {1: 0, 3: 2, 6: 1, 8: 3}[orientation])
    Image.fromarray(stored_pixels[..., ::-1]).save(path, exif=exif, quality=95)
    with Image.open(path) as pil_image:
        for source in (
            path,
            str(path),
            path.read_bytes(),
            pil_image,
            transposed_image,
            transposed_image / 255,
        ):
            assert color_detector(source).xyxy.tolist() == [pytest.approx(box, abs=10)]


@pytest.mark.parametrize("size_hw", [(1, 1), (1, 1000), (300, 200)])
def test_image_without_objects_returns_empty_detections(color_detector, size_hw):
    detections = color_detector(make_scene(size_hw))
    assert detections.xyxy.shape == (0, 4) and len(detections.data["class_name"]) == 0


def test_boxes_are_clipped_to_the_image(random_checkpoint):
    detections = Detector(random_checkpoint, conf=0, nms=1, device="cpu")(
        make_blob_image((33, 128))
    )
    assert 0 < len(detections) < 168  # the anchors of 64×128; some lie wholly in the padding
    assert (detections.xyxy >= 0).all() and (detections.xyxy <= [128, 33, 128, 33]).all()
    assert (detections.box_area > 0).all()


def test_detector_is_thread_safe(random_checkpoint):
    detector = Detector(random_checkpoint, conf=0.01, device="cpu")
    images = [make_blob_image((40 + 25 * seed, 128), seed) for seed in range(6)] * 5
    expected = [to_rows(detector(image)) for image in images]
    with ThreadPoolExecutor(6) as pool:
        for detections, rows in zip(pool.map(detector, images), expected, strict=True):
            assert np.array_equal(to_rows(detections), rows)


def test_size_is_rounded_up(color_checkpoint):
    detector = Detector(color_checkpoint, color_model.__file__, size=(33, 100), device="cpu")
    assert detector.input_size == (64, 128)
    assert detector(make_scene((50, 128), red=(8, 9, 30, 40))).xyxy.round().tolist() == [
        [8, 9, 30, 40]
    ]


class UnexportableNetwork(color_model.ColorDetector):
    def compute_masks(self, images):
        return super().compute_masks(images).digamma().isfinite().float()


def test_unexportable_network_falls_back_to_torch(color_checkpoint):
    detector = Detector(color_checkpoint, color_model.Exp(UnexportableNetwork), device="cpu")
    assert detector.engine.name == "PyTorch"
    assert detector(make_scene((90, 128), red=(8, 9, 30, 40))).xyxy.round().tolist() == [
        [8, 9, 30, 40]
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conf": 25}, "conf must be a number from 0 to 1"),
        ({"nms": float("nan")}, "nms must be a number from 0 to 1"),
        ({"max_detections": 0}, "max_detections is 1 or more"),
        ({"size": (64, 0)}, "A size is"),
        ({"size": "640"}, "A size is"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:99"}, "There is no cuda:99"),
        ({"device": "cpu", "precision": "fp16"}, "'fp32' or 'bf16'"),
    ],
)
def test_invalid_options_are_rejected(random_checkpoint, options, message):
    with pytest.raises(EyoloxError, match=message):
        Detector(random_checkpoint, **options)


@pytest.mark.parametrize("image", [None, [1, 2], np.zeros((3, 64, 64)), "absent.jpg", b"text"])
def test_invalid_images_are_rejected(color_detector, image):
    with pytest.raises(EyoloxError, match=r"Expected|absent\.jpg|in 4 bytes"):
        color_detector(image)


class CodeExecutingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_invalid_checkpoint_errors_name_the_file(random_checkpoint, tmp_path):
    entries = torch.load(random_checkpoint)
    (tmp_path / "cut.pth").write_bytes(random_checkpoint.read_bytes()[:50_000])
    torch.save(entries | {"eyolox": {"version": 99}}, tmp_path / "newer.pth")
    torch.save({"model": CodeExecutingPickle(tmp_path / "ran")}, tmp_path / "code.pth")
    torch.save({"model": entries["model"]}, tmp_path / "plain.pth")
    entries["model"]["head.obj_preds.0.bias"][0] = float("nan")
    torch.save(entries, tmp_path / "nan.pth")
    for name, message in {
        "cut": "truncated",
        "newer": "Upgrade",
        "code": "was not run",
        "plain": "needs the Exp",
        "nan": "NaN",
        "absent": "no checkpoint",
    }.items():
        with pytest.raises(EyoloxError, match=message) as error_info:
            Detector(tmp_path / f"{name}.pth", device="cpu")
        assert f"{name}.pth" in str(error_info.value)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(EyoloxError, match=r"no .*model\.param"):
        Detector(tmp_path / "model.param")


def test_info_parameters_and_gflops_equal_upstream(capsys):
    assert main(["info", "-n", "yolox-s", "--json"]) == 0
    info = json.loads(capsys.readouterr().out)
    assert (info["params"], round(info["gflops"], 1)) == (8_968_255, 26.9)
    assert main(["info", "-n", "yolox-s", "--size", "320x640"]) == 0
    assert "13.46" in capsys.readouterr().out


def test_yolox_nano_keeps_its_ap_at_default_precision(shared_directory):
    """test_evaluate.py checks fp32."""
    weights, data = (
        shared_directory / "data/weights/yolox_nano.pth",
        shared_directory / "data/coco206",
    )
    report = eyolox.evaluate(weights, data, model="yolox-nano", precision=None, device="cpu")
    assert report["AP"] == pytest.approx(0.284, abs=0.005)


def test_sigint_is_handled_after_detectors_are_collected(color_export):
    script = """
import gc, signal, sys, eyolox
first, second = (eyolox.Detector(sys.argv[1], device="cpu") for _ in range(2))
del first
gc.collect()
del second
gc.collect()
signal.signal(signal.SIGINT, lambda *_: print("handled"))
signal.raise_signal(signal.SIGINT)
"""
    assert subprocess.check_output([sys.executable, "-c", script, color_export]) == b"handled\n"
