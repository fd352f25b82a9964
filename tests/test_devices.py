"""GPUs that torch cannot use. The hardware queries are mocked."""

import os

import pytest
import torch

from eyolox import Detector, EyoloxError, devices
from eyolox.cli.main import main
from eyolox.distributed.launch import report_devices, resolve_launch
from eyolox.distributed.options import LaunchOptions
from eyolox.distributed.process_group import join_process_group, select_backend
from eyolox.distributed.torchrun import RankInfo
from eyolox.inference.engines.factory import select_default_device
from eyolox.inference.engines.protocol import Thresholds
from eyolox.inference.engines.torch_engine import TorchEngine
from eyolox.upstream.checkpoints import write_checkpoint
from tests.inference.support import RANDOM_MODEL_SIZE, build_random_network, make_blob_image
from tests.sources.servers import find_free_port
from tests.training.support import train, train_small_model, write_exp

V100, GTX_1650, RTX_4090, K80, FUTURE_GPU = (7, 0), (7, 5), (8, 9), (3, 7), (13, 0)
CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def mock_gpus(monkeypatch):
    def install_mocks(*capabilities, driver=(13.0, 86), torch_cuda="13.2"):
        monkeypatch.setattr(devices, "query_driver", lambda: devices.DriverInfo(*driver))
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GPU")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_13_ARCHITECTURES)

    return install_mocks


def test_gpu_without_kernels_is_reported_with_a_torch_build(mock_gpus, shapes, tmp_path, log):
    mock_gpus(V100)
    for device in (None, "cuda:0"):
        with pytest.raises(EyoloxError, match=r"no kernels for cuda:0.* 7\.0\..*whl/cu126"):
            train_small_model(shapes, tmp_path, device=device)
    assert resolve_launch(LaunchOptions(device="cpu")).gpu_ids == ()
    assert select_default_device() == "cpu" and "whl/cu126" in log[-1]
    mock_gpus(K80)
    assert "No current build" in devices.find_gpus().problems[0]


def test_unusable_gpus_are_excluded_by_default(mock_gpus, log):
    mock_gpus(V100, GTX_1650, RTX_4090, FUTURE_GPU)
    assert devices.find_gpus().usable_indices == [1, 2, 3] and select_default_device() == "cuda:1"
    log.clear()
    launch = resolve_launch(LaunchOptions())
    assert (launch.gpu_ids, launch.world_size) == ((1, 2, 3), 3)
    report_devices(launch, 64, None)
    assert sum("no kernels for cuda:0" in line for line in log) == 1


@pytest.mark.parametrize(
    ("driver", "torch_cuda", "message"),
    [
        ((12.4, 86), "13.2", r"CUDA 12\.4, and torch needs 13\.2.*torch==2\.14\.\*.*whl/cu126"),
        ((11.8, 86), "13.2", "Update the driver to one that supports CUDA 12"),
        ((12.8, 120), "13.2", "Update the driver to one that supports CUDA 13"),
        ((13.0, 86), None, "for CPUs only.* torch torchvision .*whl/cu132"),
        ((13.0, 61), None, "for CPUs only.*torch==2.14.*whl/cu126"),
    ],
)
def test_unavailable_cuda_is_diagnosed(
    mock_gpus, random_checkpoint, log, driver, torch_cuda, message
):
    mock_gpus(driver=driver, torch_cuda=torch_cuda)
    with pytest.raises(EyoloxError, match=message) as error_info:
        Detector(random_checkpoint, device="cuda")
    log.clear()
    report_devices(resolve_launch(LaunchOptions()), 64, None)
    assert log == [str(error_info.value).splitlines()[0], "Running on the CPU"]


def test_backend_falls_back_to_gloo_without_nccl(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    assert select_backend(None, on_gpu=True) == select_backend("nccl", on_gpu=False) == "gloo"
    with pytest.raises(EyoloxError, match="has no nccl"):
        select_backend("nccl", on_gpu=True)


def test_gpu_is_selected_before_the_process_group_is_initialized(monkeypatch):
    calls = []

    def init_process_group(backend, *_, device_id):
        calls.append((backend, device_id))
        raise InterruptedError

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(torch.distributed, "is_backend_available", lambda _: True)
    monkeypatch.setattr(torch.distributed, "init_process_group", init_process_group)
    url = f"tcp://127.0.0.1:{find_free_port()}"
    with (
        pytest.raises(InterruptedError),
        join_process_group(RankInfo(0, 1, 0, 1), url, "nccl", gpu_id=2),
    ):
        pass
    assert calls == [2, ("nccl", torch.device("cuda:2"))]


def test_nan_triggers_fallback_in_fp16_and_raises_in_fp32(monkeypatch, log):
    network, image = build_random_network(), make_blob_image(RANDOM_MODEL_SIZE)[None]
    expected = TorchEngine(network, RANDOM_MODEL_SIZE, "cpu", None)(image, Thresholds())
    network.head.register_forward_hook(lambda *a: a[2] * torch.nan if a[2].itemsize == 2 else None)
    engine = TorchEngine(network, RANDOM_MODEL_SIZE, "cpu", None)
    engine._build_module("fp16")  # as on a GPU
    assert len(expected.scores) and (engine(image, Thresholds()).scores == expected.scores).all()
    assert engine.precision == "fp32" and "now runs in fp32" in log[-1]
    network.head.register_forward_hook(lambda *a: a[2] * torch.nan)
    with pytest.raises(EyoloxError, match="outputs contain NaN"):
        TorchEngine(network, RANDOM_MODEL_SIZE, "cpu", None)(image, Thresholds())


def test_nan_outputs_fail_exp_evaluation(shapes, tmp_path, capsys):
    weights = build_random_network().state_dict()
    weights["head.obj_preds.0.bias"].fill_(torch.nan)
    write_checkpoint(weights, [checkpoint := tmp_path / "nan.pth"])
    assert main(["eval", "-f", str(write_exp(tmp_path, shapes)), "-c", str(checkpoint)]) == 1
    assert "outputs contain NaN" in capsys.readouterr().err


def test_divergence_error_suggests_no_fast(shapes, tmp_path):
    nan_inputs = (
        "    def preprocess(self, inputs, targets, size): return inputs * float('nan'), targets\n"
    )
    with pytest.raises(EyoloxError, match=r"diverged.*or with --no-fast\."):
        train(write_exp(tmp_path, shapes, nan_inputs), fast=True, epochs=8)
