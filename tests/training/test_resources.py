"""What a run takes from its machine: threads and loader processes."""

import gc
import multiprocessing
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from yolox.data import DataPrefetcher

from eyolox.checkpoints.checkpoint import read_checkpoint
from eyolox.training import thread_balancer, trainer
from eyolox.training.thread_balancer import ThreadBalancer
from tests.training.support import train_small_model


@pytest.mark.parametrize(
    ("cpu_count", "max_count", "loads", "expected_counts"),
    [(2, 2, (0.2, 0.5, 1, 2, 0), [2, 1, 1, 1, 2]), (16, 8, (3, 8.2, 12, 0), [8, 8, 4, 8])],
)
def test_threads_follow_the_load_of_other_programs(
    cpu_count, max_count, loads, expected_counts, monkeypatch, request, log
):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    clock = SimpleNamespace(seconds=0.0, external_seconds=0.0)
    monkeypatch.setattr(thread_balancer, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(cpu_count)), raising=False)
    monkeypatch.setattr(
        thread_balancer, "_measure_external_seconds", lambda _: clock.external_seconds
    )
    torch.set_num_threads(max_count)
    (balancer := ThreadBalancer()).before_train(None)
    counts = []
    for load in loads:
        clock.seconds += 3
        clock.external_seconds += 3 * load
        balancer.after_step(None)
        counts.append(torch.get_num_threads())
    assert counts == expected_counts and len(log) == 1
    torch.set_num_threads(1)
    balancer.close()
    assert torch.get_num_threads() == max_count


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux balances threads")
def test_own_cpu_time_is_not_external():
    start_seconds, start_time = (
        thread_balancer._measure_external_seconds(set()),
        time.process_time(),
    )
    while time.process_time() - start_time < 0.3:
        pass
    assert thread_balancer._measure_external_seconds(set()) - start_seconds < -0.2


def test_step_runs_eagerly_if_only_the_graph_lacks_memory(shapes, tmp_path, monkeypatch, log):
    def fail_capture(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(trainer.components, "can_replay_steps", lambda *_: True)
    monkeypatch.setattr(trainer.GraphedPass, "_capture_pass", fail_capture)
    monkeypatch.setattr("eyolox.training.fast.cuda_graph.WARM_UP_STEP_COUNT", 0)
    run = train_small_model(shapes, tmp_path, "yolox-s", epochs=1)
    assert read_checkpoint(run.latest).entries["resume"]["progress"]["parts"] == 1
    assert sum("CUDA graph" in line for line in log) == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="this prefetcher would use the GPU")
def test_gpu_prefetcher_leaves_no_worker_for_the_exit_to_wait_on(
    shapes, tmp_path, monkeypatch, request
):
    monkeypatch.setattr(trainer, "CpuPrefetcher", DataPrefetcher)
    monkeypatch.setattr("eyolox.training.config.select_worker_count", lambda *_: 1)
    request.addfinalizer(gc.enable)
    gc.disable()
    earlier_children, counts = set(multiprocessing.active_children()), []

    def count_workers(*_):
        counts.append(len(set(multiprocessing.active_children()) - earlier_children))

    overrides = {"no_aug_epochs": 0, "data_num_workers": 1}  # the last epoch starts a second loader
    train_small_model(shapes, tmp_path, "yolox-s", callbacks=[count_workers], overrides=overrides)
    count_workers()
    assert counts == [1, 1, 0]
