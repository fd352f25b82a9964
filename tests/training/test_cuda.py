import json
import multiprocessing

import pytest
import torch

from eyolox.checkpoints.checkpoint import read_checkpoint
from eyolox.cli.main import main
from eyolox.training.fast.cuda_graph import GraphedPass
from tests.training.support import read_result_rows, save_yolox, train, train_small_model, write_exp
from tests.training.test_freezing import STAGES, list_changed_stages
from tests.training.test_runs import INTERRUPT_METHODS

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("flags", [["--fp16"], ["--fast"], ["--accumulate", "2"]])
def test_run_resumes_and_evaluates(shapes, tmp_path, monkeypatch, capsys, flags):
    monkeypatch.chdir(tmp_path)
    exp = str(write_exp(tmp_path, shapes, INTERRUPT_METHODS))
    command = ["train", "-f", exp, "-d", "1", "-b", "4", "--cache", *flags, "data_num_workers", "2"]
    monkeypatch.setenv("FAIL_AT_STEP", "5")
    assert main(command) == 130
    monkeypatch.delenv("FAIL_AT_STEP")
    assert main([*command, "--resume"]) == 0
    assert len(read_result_rows(tmp_path / "small")) == 4
    scaler = read_checkpoint(tmp_path / "small/latest_ckpt.pth").entries["resume"]["scaler"]
    assert bool(scaler) == ("--fp16" in flags)
    assert main(["eval", "-f", exp, "-d", "1", "--fp16", "--fuse", "--conf", "0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["images"] == 5


def test_oversized_batch_is_split_into_micro_batches(shapes, tmp_path):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1.5e9 / torch.cuda.mem_get_info()[1])
    try:
        options = {"epochs": 1, "size": 640, "batch_size": 12, "overrides": {"width": 0.25}}
        run = train(write_exp(tmp_path, shapes), **options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert read_checkpoint(run.latest).entries["resume"]["progress"]["parts"] > 1


def test_graph_is_captured_again_when_a_stage_freezes(shapes, tmp_path, monkeypatch):
    capture_pass, gradient_counts, states = GraphedPass._capture_pass, [], []

    def count_gradients(*args):
        capture = capture_pass(*args)
        gradient_counts.append(sum(gradient is not None for gradient in capture.gradients))
        return capture

    def record_state(epoch):
        entries = read_checkpoint(epoch.folder / "latest_ckpt.pth").entries
        states.append(entries["resume"]["raw_model"])

    monkeypatch.setattr(GraphedPass, "_capture_pass", count_gradients)
    options = {"pretrained": str(save_yolox(tmp_path / "yolox.pth")), "epochs": 12}
    options["overrides"] = {"freeze_fractions": (0, 0.5), "data_num_workers": 2}
    train_small_model(shapes, tmp_path / "run", "yolox-s", callbacks=[record_state], **options)
    assert gradient_counts[0] > gradient_counts[-1] > 0
    for suffix in ("weight", "var"):
        assert list_changed_stages(states[3], states[5], suffix) == STAGES[2:]
        assert list_changed_stages(states[9], states[11], suffix) == STAGES[3:]
    assert not multiprocessing.active_children()  # the loader's workers


def test_run_continues_without_a_graph_that_does_not_fit(shapes, tmp_path, monkeypatch, log):
    capture_pass = GraphedPass._capture_pass

    def capture_without_memory(*args):
        torch.cuda.empty_cache()
        limit_bytes = torch.cuda.memory_reserved() + 30e6
        torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
        try:
            return capture_pass(*args)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    monkeypatch.setattr(GraphedPass, "_capture_pass", capture_without_memory)
    run = train_small_model(shapes, tmp_path / "run", "yolox-s", size=512)
    assert sum("without a CUDA graph" in message for message in log) == 1
    progress = read_checkpoint(run.latest).entries["resume"]["progress"]
    assert (progress["steps_taken"], progress["parts"]) == (6, 1)
