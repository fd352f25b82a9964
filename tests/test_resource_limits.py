"""A container's limits, from mock cgroup files."""

import os

import psutil
import pytest
import torch

from eyolox import Detector, resource_limits
from tests.data.samples import write_file
from tests.inference.support import RANDOM_MODEL_SIZE, make_blob_image
from tests.training.support import train_small_model

GIB = 1 << 30
CGROUP_V2 = {
    "self": "0::/pod/job\n",
    "pod/cpu.max": "250000 100000\n",
    "pod/job/cpu.max": "max 100000\n",
    "pod/memory.max": "max\n",
    "pod/job/memory.max": f"{4 * GIB}\n",
    "pod/job/memory.current": f"{3 * GIB}\n",
    "pod/job/memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {GIB}\n",
}
CGROUP_V1_IN_DOCKER = {  # which names the host's path, and mounts that group as the root
    "self": "4:memory:/docker/ab\n2:cpu,cpuacct:/docker/ab\n1:name=systemd:/docker/ab\n",
    "cpu/cpu.cfs_quota_us": "300000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "memory/memory.limit_in_bytes": f"{4 * GIB}\n",
    "memory/memory.usage_in_bytes": f"{2 * GIB}\n",
    "memory/memory.stat": f"total_active_file 0\ntotal_inactive_file {GIB}\n",
}
UNLIMITED_CGROUP = CGROUP_V1_IN_DOCKER | {
    "cpu/cpu.cfs_quota_us": "-1\n",
    "memory/memory.limit_in_bytes": "9223372036854771712\n",
}


@pytest.fixture
def mock_cgroups(tmp_path, monkeypatch):
    def write_files(files):
        for name, text in files.items():
            write_file(tmp_path / "cgroup" / name, text)
        monkeypatch.setattr(resource_limits, "CGROUP_FILE", tmp_path / "cgroup/self")
        monkeypatch.setattr(resource_limits, "CGROUP_ROOT", tmp_path / "cgroup")

    return write_files


@pytest.mark.parametrize(
    ("files", "cpu_count", "memory_gib"),
    [(CGROUP_V2, 3, 3), (CGROUP_V1_IN_DOCKER, 3, 3), (UNLIMITED_CGROUP, 64, 500), ({}, 64, 500)],
)
def test_limits_are_the_minimum_of_host_and_cgroup(
    mock_cgroups, monkeypatch, files, cpu_count, memory_gib
):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: type("M", (), {"available": 500 * GIB}))
    mock_cgroups(files)
    assert (resource_limits.get_cpu_count(), resource_limits.get_available_memory()) == (
        cpu_count,
        memory_gib * GIB,
    )


def test_training_and_detection_respect_cgroup_limits(
    mock_cgroups, shapes, random_checkpoint, tmp_path, log
):
    mock_cgroups(
        CGROUP_V2 | {"pod/cpu.max": "50000 100000", "pod/job/memory.max": f"{GIB + 5_000_000}"}
    )
    thread_counts, original_count = [], torch.get_num_threads()
    torch.set_num_threads(2)
    train_small_model(
        shapes,
        tmp_path / "run",
        epochs=1,
        callbacks=[lambda _: thread_counts.append(torch.get_num_threads())],
    )
    thread_counts.append(torch.get_num_threads())
    torch.set_num_threads(original_count)
    assert thread_counts == [1, 2]
    assert any("gradients are accumulated" in line for line in log)
    detector = Detector(random_checkpoint, device="cpu")
    assert detector.engine.concurrency == 1 and len(detector(make_blob_image(RANDOM_MODEL_SIZE)))
