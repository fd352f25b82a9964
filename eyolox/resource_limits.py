"""The cores and memory that this process may use. In a container, cgroups limit them."""

import gc
import math
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

CGROUP_FILE, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

# Of cgroup v2, then v1: the limit file, the usage file, and the prefix in memory.stat.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])


def get_cpu_count() -> int:
    core_count = os.process_cpu_count() or 1
    for cgroup in _iter_cgroups("cpu"):
        for names in _QUOTA_FILES:
            with suppress(OSError, ValueError):  # the other version's files, or "max"
                quota_us, period_us = map(
                    int, " ".join((cgroup / n).read_text() for n in names).split()
                )
                core_count = (
                    min(core_count, math.ceil(quota_us / period_us)) if quota_us > 0 else core_count
                )
    return core_count


def describe_cpu() -> str:
    cpu_info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpu_info.read_text() if cpu_info.exists() else "")
    name = match[1] if match else platform.processor() or platform.machine()
    return f"{get_cpu_count()} core(s) of {name}"


def get_available_memory() -> int:
    """Return bytes. The page cache counts as available, since the kernel can reclaim it."""
    import psutil  # only training needs it

    available_bytes = psutil.virtual_memory().available
    for cgroup in _iter_cgroups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError, KeyError):
                stat = dict(map(str.split, (cgroup / "memory.stat").read_text().splitlines()))
                cached_bytes = sum(
                    int(stat[f"{prefix}{lru}_file"]) for lru in ("active", "inactive")
                )
                free_bytes = int((cgroup / limit_file).read_text())
                free_bytes -= int((cgroup / usage_file).read_text())
                available_bytes = min(available_bytes, max(free_bytes + cached_bytes, 1))
    return available_bytes


@contextmanager
def pause_gc() -> Iterator[None]:
    """For importing torch and exporting: both allocate millions of objects and free few."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _iter_cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors. A container's own cgroup is the root."""
    lines = CGROUP_FILE.read_text().splitlines() if CGROUP_FILE.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            cgroup_path = Path(path.lstrip("/"))
            mount_path = CGROUP_ROOT / controller if controllers else CGROUP_ROOT  # v1: one each
            yield from (mount_path / cgroup for cgroup in (cgroup_path, *cgroup_path.parents))
