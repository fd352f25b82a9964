"""Leaving cores to other programs: a thread that shares its core stalls all of torch's threads."""

import math
import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING

import psutil
import torch
from loguru import logger

from eyolox.training.hooks import Hook

if TYPE_CHECKING:
    from eyolox.training.trainer import Trainer

INTERVAL_SECONDS = 2.0
MAX_IGNORED_LOAD = 0.35  # in cores; a busy process gets at least half of the core that it shares


class ThreadBalancer(Hook):
    """Uses at most torch's initial thread count. On a quiet machine it changes nothing."""

    def __init__(self) -> None:
        self._max_thread_count, self._has_logged = torch.get_num_threads(), False
        self._cpu_ids = os.sched_getaffinity(0)

    def close(self) -> None:
        torch.set_num_threads(self._max_thread_count)  # for the run's next stage

    def before_train(self, trainer: Trainer) -> None:
        self._sample = time.monotonic(), _measure_external_seconds(self._cpu_ids)

    def after_step(self, trainer: Trainer) -> None:
        start_time, start_seconds = self._sample
        if time.monotonic() - start_time < INTERVAL_SECONDS:
            return
        self._sample = end_time, seconds = (
            time.monotonic(),
            _measure_external_seconds(self._cpu_ids),
        )
        load = (seconds - start_seconds) / (end_time - start_time)
        thread_count = select_thread_count(self._max_thread_count, len(self._cpu_ids), load)
        if thread_count != torch.get_num_threads():
            torch.set_num_threads(thread_count)
            logger.log(
                "TRACE" if self._has_logged else "INFO",
                f"Other programs use {load:.1f} core(s), so training uses {thread_count} of "
                f"{self._max_thread_count} threads. For a fixed number, set OMP_NUM_THREADS.",
            )
            self._has_logged = True


def select_thread_count(max_thread_count: int, cpu_count: int, external_load: float) -> int:
    return max(min(math.floor(cpu_count - external_load + MAX_IGNORED_LOAD), max_thread_count), 1)


def _measure_external_seconds(cpu_ids: set[int]) -> float:
    """Return the busy time of these CPUs, less that of this process and its descendants.

    Low-priority programs do not count, since they yield their core.
    """
    cpu_times = enumerate(psutil.cpu_times(percpu=True))
    seconds = sum(times.user + times.system for index, times in cpu_times if index in cpu_ids)
    for process in (parent := psutil.Process(), *parent.children(recursive=True)):
        with suppress(psutil.Error):  # it has just ended
            seconds -= sum(process.cpu_times()[:4])  # with that of its ended children
    return seconds
