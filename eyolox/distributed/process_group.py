"""The `torch.distributed` process group of a job."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from yolox.utils import all_gather, get_world_size, is_main_process
from yolox.utils.dist import _get_global_gloo_group as get_gloo_group

from eyolox.distributed.torchrun import RankInfo
from eyolox.errors import EyoloxError

GROUP_TIMEOUT = timedelta(minutes=30)  # upstream's


@contextmanager
def join_process_group(
    rank_info: RankInfo, url: str, backend: str | None, gpu_id: int | None
) -> Iterator[None]:
    """Initialize a process group at `url`, unless the calling program has initialized one."""
    os.environ.update({name.upper(): str(value) for name, value in rank_info._asdict().items()})
    if gpu_id is not None:
        torch.cuda.set_device(gpu_id)
    owns_group = not distributed.is_initialized()
    try:
        if owns_group:
            _initialize_group(rank_info, url, select_backend(backend, gpu_id is not None), gpu_id)
        yield
    except RuntimeError as error:
        is_disconnected = re.search(r"Connection (closed|reset) by peer", str(error))
        if not (is_disconnected or isinstance(error, distributed.DistError)):
            raise
        raise EyoloxError(
            f"Process {rank_info.rank} cannot reach another one. If that one has failed, its log "
            f"has the reason. torch reports: {str(error).strip().splitlines()[0]}"
        ) from error
    if owns_group:  # not after a failure, since NCCL would wait for the others
        distributed.destroy_process_group()
        get_gloo_group.cache_clear()


def select_backend(requested_backend: str | None, on_gpu: bool) -> str:
    if not on_gpu:
        return "gloo"
    backend = requested_backend or ("nccl" if distributed.is_nccl_available() else "gloo")
    if not distributed.is_backend_available(backend):
        raise EyoloxError(f"This build of torch has no {backend}. Omit --dist-backend.")
    return backend


def broadcast_from_main[Value](compute_value: Callable[[], Value]) -> Value:
    """Call `compute_value` on rank 0 only, and return its result on every rank."""
    values: list[Any] = [compute_value() if is_main_process() else None]
    if get_world_size() > 1:
        distributed.broadcast_object_list(values, 0, get_gloo_group())
    return values[0]


def wrap_ddp(model: nn.Module, device: torch.device) -> nn.Module:
    """Wrap `model` for data-parallel training. Each rank keeps its BatchNorm statistics."""
    local_buffers = [buffer.clone() for buffer in model.buffers()]
    device_ids = [device.index] if device.type == "cuda" else None
    ddp_model = DistributedDataParallel(model, device_ids, forward_sync_buffers=False)
    for buffer, local_buffer in zip(model.buffers(), local_buffers, strict=True):
        buffer.copy_(local_buffer)  # the constructor has broadcast those of rank 0
    return ddp_model


def _initialize_group(rank_info: RankInfo, url: str, backend: str, gpu_id: int | None) -> None:
    rank, size = rank_info.rank, rank_info.world_size
    store, *_ = next(distributed.rendezvous(url, rank, size, timeout=GROUP_TIMEOUT))
    # torchrun's store outlives a group, and still holds the addresses of its processes.
    prefix_store = distributed.PrefixStore(f"eyolox/{store.add('eyolox/groups', 0)}", store)
    # Without this, NCCL's first barrier guesses the GPU from the rank.
    device = torch.device(f"cuda:{gpu_id}") if backend == "nccl" else None
    distributed.init_process_group(
        backend, None, GROUP_TIMEOUT, size, rank, prefix_store, device_id=device
    )
    all_gather(None)  # a barrier: every rank has read the counter
    broadcast_from_main(lambda: store.add("eyolox/groups", 1))
