"""The GPU engine. These tests do not need OpenVINO."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import eyolox
from eyolox import Detector
from eyolox.inference.engines.protocol import Thresholds
from eyolox.inference.engines.torch_engine import TorchEngine
from eyolox.resource_limits import pause_gc
from tests.inference import color_detector
from tests.inference.support import (
    RANDOM_MODEL_SIZE,
    assert_same_rows,
    build_random_network,
    detect_with_upstream,
    make_blob_image,
    make_scene,
    to_rows,
)

pytestmark = pytest.mark.cuda


def test_fp32_replay_matches_upstream(random_checkpoint):
    detector = Detector(random_checkpoint, conf=0.01, nms=0.65, device="cuda:0", precision="fp32")
    assert detector.engine.name == "CUDA graph"
    for seed in range(3):
        image = make_blob_image(RANDOM_MODEL_SIZE, seed)
        expected = detect_with_upstream(build_random_network(), image, 0.01, 0.65)
        assert_same_rows(to_rows(detector(image)), expected)


def test_default_is_an_fp16_cuda_graph_within_tolerance(random_checkpoint):
    detector, image = Detector(random_checkpoint, conf=0, nms=1), make_blob_image(RANDOM_MODEL_SIZE)
    assert (detector.engine.name, detector.engine.precision) == ("CUDA graph", "fp16")
    actual = to_rows(detector(image))
    expected = detect_with_upstream(build_random_network(), image, 0, 1)
    assert len(actual) == len(expected) == 252
    is_close = abs(actual[:, None, :5] - expected[None, :, :5]) < [1, 1, 1, 1, 0.01]
    assert is_close.all(2).any(1).all()
    assert len(Detector(random_checkpoint, conf=1)(image)) == 0


def test_concurrent_calls_are_correct_during_another_capture(random_checkpoint):
    detector = Detector(random_checkpoint, conf=0.01, precision="fp32")
    images = [make_blob_image((40 + 25 * seed, 128), seed) for seed in range(6)] * 40
    expected = [to_rows(detector(image)) for image in images]
    with ThreadPoolExecutor(6) as pool:
        results = pool.map(detector, images)
        assert Detector(random_checkpoint, size=64).engine.name == "CUDA graph"
        for actual, rows in zip(results, expected, strict=True):
            assert_same_rows(to_rows(actual), rows)  # a batch may round differently


class SynchronizingModel(color_detector.ColorDetector):
    def compute_masks(self, images):
        return super().compute_masks(images) * (images.max().item() > 0)


def test_uncapturable_network_runs_eagerly(color_checkpoint):
    detector = Detector(color_checkpoint, color_detector.Exp(SynchronizingModel), device="cuda")
    assert detector.engine.name == "PyTorch"
    detections = detector(make_scene((90, 128), red=(8, 9, 30, 40)))
    assert detections.xyxy.round().tolist() == [[8, 9, 30, 40]]
    assert torch.rand(3, device="cuda").isfinite().all()


def test_memory_is_linear_in_the_pixel_count(random_checkpoint):
    def measure_peak_bytes(size):
        torch.cuda.reset_peak_memory_stats()
        baseline_bytes = torch.cuda.memory_allocated()
        Detector(random_checkpoint, size=size)(make_blob_image((size, size)))
        return torch.cuda.max_memory_allocated() - baseline_bytes

    assert measure_peak_bytes(2560) < 6 * measure_peak_bytes(1280)


class LargeBatchOverflowModel(color_detector.ColorDetector):
    def forward(self, images):
        if len(images) > 2 and torch.cuda.is_current_stream_capturing():
            images.new_empty(1 << 40)
        return super().forward(images)


def test_smaller_batch_is_captured_after_running_out_of_memory():
    engine = TorchEngine(LargeBatchOverflowModel(), (96, 128), "cuda", "fp32", concurrency=4)
    boxes = [[8 * index, 9, 8 * index + 30, 40] for index in range(4)]
    images = np.stack([make_scene((96, 128), red=box) for box in boxes])
    with pytest.raises(torch.OutOfMemoryError):
        engine._run_batch(images, Thresholds())
    for batch_size in (2, 1, 2):  # the graphs share a pool
        actual = engine._run_batch(images[:batch_size], Thresholds())
        assert actual.boxes.round().tolist() == boxes[:batch_size]
    graphs = {shape[0]: graph for shape, (graph, *_) in engine._cuda_graphs.items()}
    assert graphs.keys() == {1, 2} and graphs[1].pool() == graphs[2].pool()


def test_dropped_engine_releases_its_memory_without_the_cycle_collector():
    network, image = build_random_network(), make_blob_image((640, 640))[None]
    with pause_gc():
        engine = TorchEngine(network, (640, 640), "cuda", None)
        engine(image, Thresholds())
        torch.cuda.empty_cache()
        reserved_bytes, weak_reference = torch.cuda.memory_reserved(), weakref.ref(engine)
        del engine
        torch.cuda.empty_cache()
        assert weak_reference() is None and torch.cuda.memory_reserved() < reserved_bytes


def test_fp32_detection_preserves_the_precision_settings(random_checkpoint):
    levels = torch.backends, torch.backends.cudnn, torch.backends.cudnn.conv
    expected = [level.fp32_precision for level in levels]
    Detector(random_checkpoint, device="0", precision="fp32")(make_blob_image(RANDOM_MODEL_SIZE))
    assert [level.fp32_precision for level in levels] == expected


def test_yolox_nano_ap_is_unchanged_in_fp16(shared_directory):
    weights, data = (
        shared_directory / "data/weights/yolox_nano.pth",
        shared_directory / "data/coco206",
    )
    report = eyolox.evaluate(weights, data, model="yolox-nano", precision="fp16", device="cuda")
    assert report.as_dict()["AP"] == pytest.approx(0.284, abs=0.005)
