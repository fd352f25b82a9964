from pathlib import Path

import pytest

from eyolox.checkpoints.model_spec import ModelSpec
from eyolox.devices import GpuInventory
from eyolox.errors import EyoloxError, OptionError
from eyolox.inference.engines import factory


@pytest.fixture
def select_device(monkeypatch):
    """Return a function that gives the device that `load_engine` selects among two GPUs."""
    monkeypatch.setattr(factory, "find_gpus", lambda: GpuInventory(2))
    monkeypatch.setattr(factory, "restore_network", lambda *_: (None, None))
    monkeypatch.setattr(factory, "_create_torch_engine", lambda _, __, device, ___: device)
    monkeypatch.setattr(factory, "_load_cpu_engine", lambda *_: "cpu")
    return lambda file, device: factory.load_engine(Path(file), ModelSpec(), None, device, None)


@pytest.mark.parametrize(
    ("file", "device", "expected"),
    [
        ("a.pth", None, "cuda"),
        ("a.pth", "cpu", "cpu"),
        ("a.pth", "cuda", "cuda"),
        ("a.pth", "cuda:1", "cuda:1"),
        ("a.pth", "0", "cuda:0"),
        ("a.pth", 0, "cuda:0"),
        ("a.pth", [1], "cuda:1"),
        ("a.onnx", None, "cpu"),
    ],
)
def test_device_is_parsed_as_in_training(select_device, file, device, expected):
    assert select_device(file, device) == expected


@pytest.mark.parametrize(
    ("file", "device", "error_type", "message"),
    [
        ("a.pth", "0,1", OptionError, r"single GPU.*\(0, 1\)"),
        ("a.onnx", "0", OptionError, "runs on the CPU"),
        ("a.pth", "2", EyoloxError, "cuda:2"),
    ],
)
def test_unusable_device_is_rejected(select_device, file, device, error_type, message):
    with pytest.raises(error_type, match=message):
        select_device(file, device)
