"""The GPU engine's resource handling, on a CPU with mocks of `torch.cuda`."""

import gc
import weakref
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from eyolox.inference.engines.protocol import Thresholds
from eyolox.inference.engines.torch_engine import TorchEngine, _disable_tf32
from eyolox.resource_limits import pause_gc
from tests.inference import color_detector


class LimitedMemoryModel(color_detector.ColorDetector):
    def __init__(self, max_batch_size):
        super().__init__()
        self.max_batch_size = max_batch_size

    def forward(self, images):
        if len(images) > self.max_batch_size:
            raise torch.OutOfMemoryError("out of memory")
        return super().forward(images)


def make_batch(batch_size):
    return np.zeros((batch_size, 64, 64, 3), np.uint8)


@pytest.fixture
def mock_cuda(monkeypatch):
    cuda = MagicMock(graphs=[])

    def create_graph():
        cuda.graphs.append(MagicMock(was_gc_enabled=gc.isenabled()))
        return cuda.graphs[-1]

    cuda.CUDAGraph = create_graph
    names = "CUDAGraph device stream current_stream empty_cache"
    for name in (*names.split(), "get_sync_debug_mode", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    return cuda


def create_capturing_engine(network):
    engine = TorchEngine(network, (64, 64), "cpu", None, concurrency=4)
    engine._capture_stream = MagicMock()
    return engine


def test_smaller_batch_is_captured_after_running_out_of_memory(mock_cuda):
    engine = create_capturing_engine(LimitedMemoryModel(max_batch_size=2))
    engine._run_batch(make_batch(1), Thresholds())
    with pytest.raises(torch.OutOfMemoryError):
        engine._run_batch(make_batch(4), Thresholds())
    engine._run_batch(make_batch(2), Thresholds())

    first_graph, _, last_graph = mock_cuda.graphs
    assert [graph.replay.call_count for graph in mock_cuda.graphs] == [1, 0, 1]
    assert last_graph.capture_begin.call_args.kwargs["pool"] is first_graph.pool()
    assert {call.args for call in mock_cuda.stream.call_args_list} == {(engine._capture_stream,)}
    assert mock_cuda.empty_cache.call_count == 2 and not last_graph.was_gc_enabled
    assert engine.name == "CUDA graph"


def test_failed_capture_of_one_image_falls_back_to_eager_mode(mock_cuda, log):
    engine = create_capturing_engine(color_detector.ColorDetector())
    engine._capture_stream.synchronize.side_effect = RuntimeError("capture failed")
    for _ in range(2):
        assert len(engine(make_batch(1), Thresholds()).scores) == 0
    assert engine.name == "PyTorch" and len(mock_cuda.graphs) == len(log) == 1


def test_engine_is_freed_without_the_cycle_collector(mock_cuda):
    with pause_gc():
        engine = create_capturing_engine(color_detector.ColorDetector())
        engine(make_batch(1), Thresholds())
        weak_reference = weakref.ref(engine)
        del engine
        assert weak_reference() is None


@pytest.fixture
def levels():
    """torch's levels of `fp32_precision`, from the top down, each set to inherit."""
    levels = torch.backends, torch.backends.cudnn, torch.backends.cudnn.conv
    previous_values = [level.fp32_precision for level in levels]
    for level in levels:
        level.fp32_precision = "none"
    yield levels
    for level, value in zip(levels, previous_values, strict=True):
        level.fp32_precision = value


@pytest.mark.parametrize("explicit_index", [None, 0, 1, 2])
def test_disabling_tf32_preserves_inherited_and_explicit_settings(levels, explicit_index):
    if explicit_index is not None:
        levels[explicit_index].fp32_precision = "tf32"

    def probe_settings():
        settings = [level.fp32_precision for level in levels]
        for value in ("ieee", "tf32", settings[0]):
            torch.backends.fp32_precision = value
            settings += [level.fp32_precision for level in levels]
        return settings

    expected = probe_settings()
    with _disable_tf32():
        assert levels[-1].fp32_precision == "ieee"
    assert probe_settings() == expected
