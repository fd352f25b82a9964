"""Interleaved timing of tasks, each in its own process so that they share no settings."""

import gc
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

Task = Callable[[], object]

_task: list[Task] = []


class BenchmarkRow(NamedTuple):
    workload: str
    peer: str
    peer_seconds: float
    eyolox_seconds: float
    yolox_seconds: float | None = None  # our code with the YOLOX network, if that differs


class Command(NamedTuple):
    arguments: Sequence[object]
    environment: Mapping[str, str]
    time_slice_seconds: float


def measure_median_seconds(
    builders: Mapping[str, Callable[[], Task]], round_count: int, warm_up_count: int = 1
) -> dict[str, float]:
    """Each builder runs once in its process, and returns the task that is timed there."""
    seconds: dict[str, list[float]] = {name: [] for name in builders}
    with ExitStack() as stack:
        spawn_context = multiprocessing.get_context("spawn")
        pools = {
            name: stack.enter_context(ProcessPoolExecutor(1, spawn_context)) for name in builders
        }
        for future in [
            pools[name].submit(_build_task, builder) for name, builder in builders.items()
        ]:
            future.result()
        for _ in range(warm_up_count + round_count):
            for name, pool in pools.items():
                time.sleep(0.05)  # the previous task's threads spin before they sleep
                seconds[name].append(pool.submit(_time_task).result())
        for pool in pools.values():
            pool.submit(_release_task).result()
    return {
        name: statistics.median(durations[warm_up_count:]) for name, durations in seconds.items()
    }


def measure_command_seconds(commands: Mapping[str, Command], directory: Path) -> dict[str, float]:
    """Run each command to its end. They take turns, since a machine's speed drifts over minutes."""
    seconds, processes = dict.fromkeys(commands, 0.0), dict[str, subprocess.Popen]()
    unfinished_commands = dict(commands)
    with ExitStack() as stack:
        while unfinished_commands:
            for name, (arguments, environment, time_slice_seconds) in list(
                unfinished_commands.items()
            ):
                start_time = time.perf_counter()
                if name not in processes:
                    processes[name] = subprocess.Popen(
                        [*map(str, arguments)], stdout=sys.stderr, cwd=directory, env=environment
                    )
                    stack.callback(_call_on_process_tree, processes[name], psutil.Process.kill)
                _call_on_process_tree(process := processes[name], psutil.Process.resume)
                try:
                    if status := process.wait(time_slice_seconds):
                        raise subprocess.CalledProcessError(status, name)
                    del unfinished_commands[name]
                except subprocess.TimeoutExpired:
                    _call_on_process_tree(process, psutil.Process.suspend)
                seconds[name] += time.perf_counter() - start_time
    return seconds


def _call_on_process_tree(root: subprocess.Popen, method: Callable[[psutil.Process], None]) -> None:
    if root.poll() is None:
        for process in (parent := psutil.Process(root.pid), *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                method(process)


def _build_task(builder: Callable[[], Task]) -> None:
    multiprocessing.set_start_method(None, force=True)  # loaders start as in a user's process
    _task.append(builder())


def _time_task() -> float:
    start_time = time.perf_counter()
    _task[0]()
    return time.perf_counter() - start_time


def _release_task() -> None:
    _task.clear()
    gc.collect()  # terminates a trainer's loader workers
