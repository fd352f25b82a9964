"""Parsing `--device`, finding the GPUs that torch can use, and diagnosing the others."""

import ctypes
import os
import re
import sys
import warnings
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Literal, NamedTuple

from eyolox.errors import EyoloxError, OptionError

_MAJOR_ATTRIBUTE, _MINOR_ATTRIBUTE = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


class Device(NamedTuple):
    type: Literal["cpu", "cuda"] | None = None  # None: a GPU if there is one
    indices: tuple[int, ...] = ()  # of GPUs; empty for the default ones

    @property
    def option_value(self) -> str | None:
        return ",".join(map(str, self.indices)) or self.type


def parse_device(device: object) -> Device:
    """Parse `cpu`, `cuda`, `cuda:N`, GPU indices such as `0,2` or `[0, 2]`, or None."""
    if device is None or isinstance(device, Device):
        return device or Device()
    text = ",".join(map(str, device)) if isinstance(device, list | tuple) else str(device)
    match = re.fullmatch(r"cpu|cuda|(?:cuda:)?(\d+(?:,\d+)*)", text)
    if match is None:
        raise OptionError(
            f"device must be cpu, cuda, cuda:N or GPU indices such as 0,2; got {device!r}."
        )
    indices = dict.fromkeys(map(int, match[1].split(","))) if match[1] else ()
    return Device("cpu" if text == "cpu" else "cuda", tuple(indices))


class _TorchBuild(NamedTuple):
    index_name: str
    requirement: str
    driver_cuda: int  # a driver for any minor release of this CUDA runs it
    capabilities: range


_TORCH_BUILDS = (  # newest first
    _TorchBuild("cu132", "torch", 13, range(75, 999)),
    _TorchBuild("cu126", '"torch==2.14.*"', 12, range(50, 100)),  # the last with this build
)


class DriverInfo(NamedTuple):
    cuda_version: float  # the newest supported
    capability: int  # of its first GPU: 86 for 8.6


@dataclass(frozen=True)
class GpuInventory:
    device_count: int = 0
    errors_by_index: dict[int, str] = field(default_factory=dict)  # error messages, by GPU index
    cuda_error: str | None = None  # set if the driver has a GPU and torch has none

    @property
    def usable_indices(self) -> list[int]:
        return [index for index in range(self.device_count) if index not in self.errors_by_index]

    @property
    def problems(self) -> list[str]:
        return [self.cuda_error] if self.cuda_error else list(self.errors_by_index.values())

    def require_gpu(self, index: int) -> None:
        if index not in self.usable_indices:
            missing_message = f"There is no cuda:{index}: torch sees {self.device_count} GPUs."
            reason = self.errors_by_index.get(index) or self.cuda_error or missing_message
            raise EyoloxError(f"{reason}\nTo use the CPU instead, set the device to cpu.")


def find_gpus() -> GpuInventory:
    """Imports torch only where NVIDIA's driver is installed, since that takes seconds."""
    driver = query_driver()
    if not (driver or "torch" in sys.modules) or find_spec("torch") is None:
        return GpuInventory()
    import torch

    with warnings.catch_warnings(action="ignore"):  # our messages replace torch's
        if not torch.cuda.is_available():
            return GpuInventory(cuda_error=_diagnose_cuda(*driver) if driver else None)
        device_count = torch.cuda.device_count()
        errors = {
            index: _diagnose_missing_kernels(index, driver)
            for index in range(device_count)
            if driver
        }
    return GpuInventory(device_count, {index: error for index, error in errors.items() if error})


def hide_gpus() -> None:
    """Hide all GPUs from this process, since parts of upstream use any visible one."""
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # Windows deletes a variable that is set empty


def query_driver() -> DriverInfo | None:
    """Return None unless NVIDIA's driver is installed and reports a GPU."""
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version, major, minor = (ctypes.c_int() for _ in range(3))
    if (
        cuda.cuInit(0)
        or cuda.cuDriverGetVersion(ctypes.byref(version))
        or cuda.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR_ATTRIBUTE, 0)
        or cuda.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR_ATTRIBUTE, 0)
    ):
        return None
    return DriverInfo(
        version.value // 1000 + version.value % 1000 / 100, 10 * major.value + minor.value
    )


def _diagnose_cuda(driver_cuda: float, capability: int) -> str:
    import torch

    if torch.version.cuda is None:
        reason = "this build of torch is for CPUs only"
    elif int(driver_cuda) < int(float(torch.version.cuda)):
        reason = f"its driver supports CUDA {driver_cuda:.1f}, and torch needs {torch.version.cuda}"
    else:
        return (
            "torch cannot start CUDA on the NVIDIA GPU. Call torch.cuda.init() to see the reason."
        )
    return f"There is an NVIDIA GPU, but {reason}. {_get_install_hint(driver_cuda, capability)}"


def _diagnose_missing_kernels(index: int, driver: DriverInfo) -> str | None:
    import torch

    major, minor = torch.cuda.get_device_capability(index)
    capability, name = 10 * major + minor, torch.cuda.get_device_name(index)
    architectures = re.findall(r"(sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))
    # A binary runs on later GPUs of its generation, and PTX ("compute") on all later GPUs.
    target_capabilities = [
        int(n) for prefix, n in architectures if prefix == "compute" or int(n) // 10 == major
    ]
    if not architectures or any(target <= capability for target in target_capabilities):
        return None
    return (
        f"This build of torch has no kernels for cuda:{index}, a {name} of compute capability "
        f"{major}.{minor}. {_get_install_hint(driver.cuda_version, capability)}"
    )


def _get_install_hint(driver_cuda: float, capability: int) -> str:
    torch_builds = [
        torch_build for torch_build in _TORCH_BUILDS if capability in torch_build.capabilities
    ]
    for torch_build in torch_builds:
        if driver_cuda >= torch_build.driver_cuda:
            return (
                f"Run: pip install --force-reinstall {torch_build.requirement} torchvision "
                f"--index-url https://download.pytorch.org/whl/{torch_build.index_name}"
            )
    if torch_builds:
        return (
            f"Update the driver to one that supports CUDA {torch_builds[-1].driver_cuda} or later."
        )
    return "No current build of torch supports it."
