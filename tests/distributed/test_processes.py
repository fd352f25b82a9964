"""Several processes, with gloo on loopback."""

import json
import shutil
import subprocess
import warnings
from functools import partial

import pytest
import torch
from yolox.utils import all_gather, all_reduce_norm

from eyolox.distributed.process_group import join_process_group, wrap_ddp
from eyolox.distributed.torchrun import RankInfo
from tests.distributed.support import run_concurrently, run_in_subprocess
from tests.sources.servers import find_free_port
from tests.training.support import PYTHON_TRAIN, YOLOX_BASE, write_exp

CRASH_IN_UPSTREAM_TRAINER = """
    def get_trainer(self, args):
        return super().get_trainer(args)
    def preprocess(self, inputs, targets, size):
        import torch
        self._step_count = getattr(self, "_step_count", 0) + 1
        if self._step_count == 2 and torch.distributed.get_rank() == 1:
            raise RuntimeError("injected failure")
        return super().preprocess(inputs, targets, size)
"""


def check_collectives(rank, url):
    with join_process_group(RankInfo(rank, 2, rank, 2), url, None, None):
        model = torch.nn.BatchNorm2d(1)
        model.weight.data.fill_(rank + 1)
        model.running_mean.fill_(4 * rank)
        model = torch.nn.Sequential(model).eval()
        with warnings.catch_warnings(action="error"):
            wrap_ddp(model, torch.device("cpu"))(torch.zeros(1, 1, 1, 1))
            assert all_gather(model[0].weight.item()) == [1, 1]
            assert all_gather(model[0].running_mean.item()) == [0, 4]
            all_reduce_norm(model)
        assert model[0].running_mean.item() == 2


def test_ddp_keeps_buffers_local_and_collectives_emit_no_warning(tmp_path_factory):
    url = f"tcp://127.0.0.1:{find_free_port()}"
    results = run_concurrently(
        {tmp_path_factory.mktemp("rank"): partial(check_collectives, rank, url) for rank in (0, 1)}
    )
    assert [result.status for result in results] == [0, 0], results


def test_crash_in_one_process_is_the_error_of_the_command(shapes, tmp_path):
    exp_file = write_exp(tmp_path, shapes, CRASH_IN_UPSTREAM_TRAINER, YOLOX_BASE)
    status, _, stderr = run_in_subprocess(
        tmp_path,
        ["eyolox", "train", "-f", exp_file, "-d", "2", "-b", "4"],
        PYTHONWARNINGS="error::FutureWarning:yolox.core.trainer",
    )
    assert status == 1
    assert stderr.strip().splitlines()[-1] == "RuntimeError: injected failure", stderr


def test_two_processes_evaluate_each_image_once(shapes, tmp_path):
    command = ["eyolox", "eval", "-f", write_exp(tmp_path, shapes), "--speed", "--seed", "0"]
    command += ["--conf", "0", "-b", "2", "--json"]
    image_ids = {}
    for process_count in (1, 2):
        path = tmp_path / f"detections_{process_count}.json"
        result = run_in_subprocess(tmp_path, [*command, "-d", process_count, "--save-json", path])
        assert json.loads(result.stdout)["images"] == 5, result.stderr
        image_ids[process_count] = sorted(row["image_id"] for row in json.loads(path.read_text()))
    assert image_ids[1] == image_ids[2]
    assert set(image_ids[1]) == {1, 2, 3, 4, 5}


def test_exhausted_shared_memory_is_reported_with_a_hint(shapes, tmp_path):
    mount_command = "mount -t tmpfs -o size=256k tmpfs /dev/shm"
    container_prefix = ["unshare", "-rm", "sh", "-c", f'{mount_command} && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.call([*container_prefix, "true"]):
        pytest.skip("This user may not create a mount namespace.")
    command = [*container_prefix, *PYTHON_TRAIN, "-f", write_exp(tmp_path, shapes), "-b", "8"]
    command += ["input_size", "(128,128)", "data_num_workers", "1"]
    status, _, stderr = run_in_subprocess(tmp_path, command)
    assert status == 1
    assert "--shm-size" in stderr and "data_num_workers 0" in stderr
