"""Running a job in one process, in one for each device, or in those that torchrun has started."""

import random
import re
import socket
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from loguru import logger
from yolox.utils import configure_module, get_local_size

from eyolox.devices import GpuInventory, find_gpus, hide_gpus, parse_device
from eyolox.distributed.global_state import preserve_global_state
from eyolox.distributed.options import LaunchOptions
from eyolox.distributed.process_group import join_process_group
from eyolox.distributed.torchrun import RankInfo, get_torchrun_rank_info, validate_launch
from eyolox.distributed.workers import (
    configure_forkserver,
    reject_rerun_of_main,
    run_in_subprocesses,
)
from eyolox.errors import EyoloxError, OptionError
from eyolox.resource_limits import get_cpu_count

# `DataLoader` re-raises a worker's error with the traceback in its message.
_LOADER_ERROR = re.compile(r"Caught \w+ in DataLoader worker .*\neyolox[\w.]+Error: (.*)", re.S)
_SHARED_MEMORY_ERROR = re.compile(r"shared memory|</torch_|[Bb]us error")


def seed_everything(*entropy: int) -> None:
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def select_worker_count(
    requested_count: int, on_gpu: bool, core_count: int, fast: bool = False
) -> int:
    """Return the number of loader workers for a process that has `core_count` cores."""
    if not on_gpu:  # a worker on a busy core stalls every torch thread
        return min(requested_count, core_count // 4)
    return min(max(requested_count, 12) if fast else requested_count, core_count)


@dataclass(frozen=True)
class Launch:
    """Where a job runs: `LaunchOptions`, resolved against this node's hardware."""

    options: LaunchOptions
    gpu_ids: tuple[int, ...]  # torch's indices; empty on a CPU
    local_size: int  # the number of processes on this node
    world_size: int
    gpu_problems: tuple[str, ...] = ()  # why the default device excludes a GPU

    @property
    def cores_per_process(self) -> int:
        return max(get_cpu_count() // self.local_size, 1)


def resolve_launch(options: LaunchOptions) -> Launch:
    validate_launch(options)
    device = parse_device(options.device)
    gpus = GpuInventory() if device.type == "cpu" else find_gpus()
    needs_gpu = device.type == "cuda" or gpus.device_count > 0
    gpu_ids = tuple(device.indices or gpus.usable_indices or ([0] if needs_gpu else []))
    for index in gpu_ids:
        gpus.require_gpu(index)
    problems = () if device.type else tuple(gpus.problems)
    if rank_info := get_torchrun_rank_info():
        if 0 < len(gpu_ids) <= rank_info.local_rank:
            raise EyoloxError(
                f"--nproc-per-node is {rank_info.local_world_size}, but this machine has "
                f"{len(gpu_ids)} usable GPUs. Lower it."
            )
        return Launch(options, gpu_ids, rank_info.local_world_size, rank_info.world_size, problems)
    local_size = options.devices or len(gpu_ids) or 1
    if 0 < len(gpu_ids) < local_size:
        raise OptionError(f"-d must be at most the GPU count, {len(gpu_ids)}; got {local_size}.")
    return Launch(options, gpu_ids, local_size, local_size * options.num_machines, problems)


def report_devices(launch: Launch, batch_size: int, fp16: bool | None) -> None:
    """Log unusable GPUs and any fallback to the CPU, and validate `batch_size`."""
    for problem in launch.gpu_problems:
        logger.warning(problem)
    if not launch.gpu_ids:
        has_cpu_reason = launch.options.device or launch.gpu_problems
        logger.info(
            ("Running on the CPU" if has_cpu_reason else "No GPU found: running on the CPU")
            + (f", in {launch.world_size} processes" if launch.world_size > 1 else "")
            + (", without --fp16" if fp16 else "")
        )
    if batch_size < launch.world_size:
        raise OptionError(
            f"-b must be at least {launch.world_size}, one image per process; got {batch_size}."
        )


def run_in_processes[Result](job: Callable[[], Result], launch: Launch) -> Result:
    """Return the result of local rank 0. `job` is pickled for any subprocess."""
    reject_rerun_of_main()
    if launch.world_size == 1:
        with torch.cuda.device(launch.gpu_ids[0]) if launch.gpu_ids else nullcontext():
            return _run_job(job)
    if rank_info := get_torchrun_rank_info():
        return _run_in_group(job, rank_info, "env://", launch)
    if (url := launch.options.dist_url) is None or url == "auto":
        with socket.create_server(("127.0.0.1", 0)) as server:
            url = f"tcp://127.0.0.1:{server.getsockname()[1]}"
    return run_in_subprocesses(partial(_run_in_subprocess, job, launch, url), launch.local_size)


def _run_in_subprocess[Result](
    job: Callable[[], Result], launch: Launch, url: str, local_rank: int
) -> Result:
    if not launch.gpu_ids:
        hide_gpus()
    if local_rank:
        logger.disable("eyolox")
    rank = launch.options.machine_rank * launch.local_size + local_rank
    rank_info = RankInfo(rank, launch.world_size, local_rank, launch.local_size)
    return _run_in_group(job, rank_info, url, launch)


def _run_in_group[Result](
    job: Callable[[], Result], rank_info: RankInfo, url: str, launch: Launch
) -> Result:
    gpu_id = launch.gpu_ids[rank_info.local_rank] if launch.gpu_ids else None
    with join_process_group(rank_info, url, launch.options.dist_backend, gpu_id):
        return _run_job(job)


def _run_job[Result](job: Callable[[], Result]) -> Result:
    try:
        with preserve_global_state():
            configure_module()
            configure_forkserver()
            core_count = max(get_cpu_count() // get_local_size(), 1)
            torch.set_num_threads(min(torch.get_num_threads(), core_count))
            return job()
    except (EyoloxError, RuntimeError) as error:
        if match := _LOADER_ERROR.fullmatch(str(error)):
            raise EyoloxError(match[1].strip()) from error
        if not _SHARED_MEMORY_ERROR.search(str(error)):
            raise
        raise EyoloxError(
            "The loader workers ran out of shared memory. Increase the container's limit with "
            "--shm-size 8g, or add the override: data_num_workers 0"
        ) from error
