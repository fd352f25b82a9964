"""Interrupted runs keep their checkpoints and resume exactly."""

import errno
import os
import random
import shutil
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import eyolox
from eyolox import EyoloxError
from eyolox.checkpoints import run_directory
from eyolox.checkpoints.checkpoint import read_checkpoint
from eyolox.cli.main import main
from tests.training.support import (
    PYTHON_TRAIN,
    YOLOX_BASE,
    assert_same_weights,
    make_mock_ap_methods,
    read_result_rows,
    read_state_dict,
    train,
    write_exp,
)

# With 12 images in batches of 3, an epoch has 4 steps, and the size changes after step 10.
FAIL_AT_STEP_TEMPLATE = """
    def preprocess(self, inputs, targets, size):
        import os, signal
        self._calls = getattr(self, "_calls", 0) + 1
        if str(self._calls) == os.environ.get("FAIL_AT_STEP"):
            {}
        return super().preprocess(inputs, targets, size)
"""
INTERRUPT_METHODS = FAIL_AT_STEP_TEMPLATE.format("signal.raise_signal(signal.SIGINT)")
# Each evaluation would spawn its own, which takes seconds.
EVALUATION_WITHOUT_WORKERS = """
    def get_eval_loader(self, *args, **kwargs):
        loader = super().get_eval_loader(*args, **kwargs)
        loader.num_workers = 0
        return loader
"""


@pytest.fixture(scope="module")
def reference_run(shapes, tmp_path_factory):
    return train(write_exp(tmp_path_factory.mktemp("reference_run"), shapes))


def test_run_directory_contains_checkpoints_metrics_and_plots(reference_run):
    names = {path.name for path in reference_run.folder.iterdir()}
    assert names >= {"best_ckpt.pth", "latest_ckpt.pth", "last_mosaic_epoch_ckpt.pth"}
    assert names >= {"settings.json", "results.csv", "curves.png", "batch.jpg", "predictions.jpg"}
    assert any((reference_run.folder / "tensorboard").iterdir())
    assert "is done" in (reference_run.folder / "train_log.txt").read_text("utf-8")
    entries = torch.load(reference_run.latest, weights_only=True)
    assert {"model", "optimizer", "best_ap"} < entries.keys()
    assert entries["start_epoch"] == 4
    assert entries["eyolox"]["class_names"] == ["disc", "square", "triangle"]
    rows = read_result_rows(reference_run.folder)
    assert [(row["epoch"], float(row["l1_loss"]) > 0) for row in rows] == [
        *(("1", False), ("2", False), ("3", True), ("4", True))
    ]


def test_weights_depend_on_the_seed_and_not_on_workers_or_cache(reference_run, shapes, tmp_path):
    exp = write_exp(tmp_path, shapes, EVALUATION_WITHOUT_WORKERS)
    multi_worker_run = train(exp, overrides={"data_num_workers": 2}, cache=True)
    assert_same_weights(multi_worker_run.latest, reference_run.latest)
    first = "head.reg_preds.0.weight"
    assert not torch.equal(
        read_state_dict(train(exp, seed=2).latest)[first],
        read_state_dict(reference_run.latest)[first],
    )


def test_ctrl_c_at_any_step_leaves_a_run_that_resumes_exactly(
    reference_run, shapes, tmp_path, monkeypatch, capsys
):
    command = ["train", "-f", str(write_exp(tmp_path, shapes, INTERRUPT_METHODS)), "-b", "3"]
    # Inside an epoch, at its last step, in the no-augmentation phase, after a size change.
    for steps, flags in [(2, []), (2, ["--resume"]), (5, ["--resume"]), (2, ["--resume"])]:
        monkeypatch.setenv("FAIL_AT_STEP", str(steps))
        assert main([*command, *flags]) == 130
        assert "To resume, add --resume" in capsys.readouterr().err
    monkeypatch.delenv("FAIL_AT_STEP")
    run = eyolox.train(out=tmp_path / "small", resume=True)  # the metadata has the other options
    assert_same_weights(run.latest, reference_run.latest)
    assert [row["total_loss"] for row in read_result_rows(run.folder)] == [
        row["total_loss"] for row in read_result_rows(reference_run.folder)
    ]


def test_finetune_recipe_resumes_exactly(shapes, tmp_path, monkeypatch):
    exp = write_exp(tmp_path, shapes, INTERRUPT_METHODS)
    options = {"data": shapes, "recipe": "finetune", "epochs": 3}
    expected_run = train(exp, **options)
    monkeypatch.setenv("FAIL_AT_STEP", "7")
    with pytest.raises(KeyboardInterrupt):
        train(exp, **options)
    monkeypatch.delenv("FAIL_AT_STEP")
    resumed_run = train(exp, **options, resume=True)
    assert resumed_run.folder.name == "small_2"
    assert_same_weights(resumed_run.latest, expected_run.latest)


@pytest.mark.posix
def test_resume_is_exact_after_sigkill_at_random_times_and_during_saves(
    reference_run, shapes, tmp_path
):
    directory, rng = tmp_path / "small", random.Random(0)
    command = [*PYTHON_TRAIN, "-f", write_exp(tmp_path, shapes), "-b", "3"]
    best_ap = 0.0
    for attempt in range(2):
        process = subprocess.Popen(
            command + ["--resume"] * bool(attempt), stderr=subprocess.DEVNULL
        )
        partial_files, stale_files = set(), set(directory.glob(".partial-*.pth"))
        while (
            process.poll() is None and len(partial_files) <= 3 * attempt + 1
        ):  # wait for a save under way
            partial_files |= set(directory.glob(".partial-*.pth")) - stale_files
        time.sleep(rng.random() * 0.3 * (attempt % 2))
        process.kill()
        assert process.wait() == -signal.SIGKILL
        for file in directory.glob("*_ckpt.pth"):
            read_checkpoint(file)
        if (directory / run_directory.BEST_CHECKPOINT).exists():
            best_ap, initial_bytes = (
                read_checkpoint(directory / run_directory.BEST_CHECKPOINT).entries["best_ap"],
                best_ap,
            )
            assert best_ap >= initial_bytes
    eyolox.train(out=directory, resume=True)
    assert_same_weights(directory / run_directory.LATEST_CHECKPOINT, reference_run.latest)
    assert not list(directory.glob(".partial-*"))


@pytest.mark.posix
def test_sigterm_to_every_process_saves_the_step(shapes, tmp_path):
    exp = write_exp(tmp_path, shapes, FAIL_AT_STEP_TEMPLATE.format("os.killpg(0, signal.SIGTERM)"))
    command = [*PYTHON_TRAIN, "-f", exp, "-b", "3", "data_num_workers", "1"]
    env = {**os.environ, "FAIL_AT_STEP": "2"}
    completed_process = subprocess.run(
        command, env=env, start_new_session=True, capture_output=True, timeout=120
    )
    assert completed_process.returncode == 130, completed_process.stderr
    latest_checkpoint = read_checkpoint(tmp_path / "small" / run_directory.LATEST_CHECKPOINT)
    assert latest_checkpoint.entries["resume"]["progress"]["done"] == 2


def test_best_checkpoint_is_kept_when_a_resume_has_lower_ap(shapes, tmp_path):
    run = train(write_exp(tmp_path, shapes, make_mock_ap_methods(0.1, 0.9)), epochs=2)
    best_ap = run.best.read_bytes()
    # As after a kill between writing the best checkpoint and the latest:
    run.latest.write_bytes((run.folder / "epoch_1_ckpt.pth").read_bytes())
    run = train(
        write_exp(tmp_path, shapes, make_mock_ap_methods(0.1, 0.5, 0.5)), epochs=3, resume=True
    )
    assert run.best_ap == 0.9
    assert run.best.read_bytes() == best_ap


def test_new_run_overwrites_nothing_and_has_a_best_checkpoint_at_ap_zero(shapes, tmp_path):
    exp = write_exp(tmp_path, shapes, make_mock_ap_methods(0.0))
    first = train(exp, epochs=1)
    initial_bytes = first.best.read_bytes()
    with pytest.raises(EyoloxError, match="another model"):  # a failed start claims no directory
        train(exp, checkpoint=first.best, overrides={"width": 0.25})
    second_run = train(exp, epochs=1, seed=5)
    branched_run = train(exp, checkpoint=first.folder / "epoch_1_ckpt.pth", resume=True)
    assert [run.folder.name for run in (first, second_run, branched_run)] == [
        "small",
        "small_2",
        "small_3",
    ]
    assert run_directory.find_newest_run(first.folder) == branched_run.folder
    assert first.best.read_bytes() == initial_bytes
    assert_same_weights(second_run.best, second_run.latest)


def test_resume_without_the_latest_checkpoint_keeps_the_best(shapes, tmp_path):
    exp = write_exp(tmp_path, shapes, make_mock_ap_methods(0.9, 0.1, 0.2))
    run = train(exp, epochs=2)
    train(exp, epochs=1)  # a later run of the same name
    best_ap = run.best.read_bytes()
    run.latest.unlink()
    resumed_run = eyolox.train(out=run.folder, resume=True, overrides={"max_epoch": 3})
    assert (resumed_run.folder, resumed_run.best_ap, run.best.read_bytes()) == (
        run.folder,
        0.9,
        best_ap,
    )
    assert [row["epoch"] for row in read_result_rows(run.folder)] == ["1", "2", "3"]


def test_resume_without_a_run_is_rejected(shapes, tmp_path):
    with pytest.raises(EyoloxError, match="nothing to resume"):
        train(write_exp(tmp_path, shapes), resume=True)


def test_adding_resume_to_a_finetuning_command_resumes_that_run(
    reference_run, shapes, tmp_path, monkeypatch
):
    exp = write_exp(tmp_path, shapes, INTERRUPT_METHODS)
    monkeypatch.setenv("FAIL_AT_STEP", "3")
    for resume in (False, True):
        with pytest.raises(KeyboardInterrupt):
            train(exp, checkpoint=reference_run.latest, resume=resume)
    progress = read_checkpoint(tmp_path / "small" / run_directory.LATEST_CHECKPOINT).entries[
        "resume"
    ]["progress"]
    assert (progress["epoch"], progress["done"]) == (1, 2)


def test_run_of_upstreams_trainer_resumes(shapes, tmp_path):
    exp = write_exp(tmp_path, shapes, base_class=YOLOX_BASE)
    entries = read_checkpoint(train(exp, epochs=1, out=tmp_path / "first").latest).entries
    (tmp_path / "theirs").mkdir()
    upstream_entries = {key: entries[key] for key in ("model", "optimizer", "start_epoch")}
    for name in (run_directory.BEST_CHECKPOINT, run_directory.LATEST_CHECKPOINT):
        torch.save({**upstream_entries, "best_ap": np.float64(0.7)}, tmp_path / "theirs" / name)
    run = train(exp, epochs=2, resume=True)
    assert run.best_ap == 0.7
    assert [row["epoch"] for row in read_result_rows(run.folder)] == ["2"]


@pytest.mark.parametrize("fast", ["--fast", "--no-fast"])
def test_nan_loss_stops_with_the_last_valid_checkpoint(shapes, tmp_path, monkeypatch, capsys, fast):
    exp = write_exp(
        tmp_path, shapes, FAIL_AT_STEP_TEMPLATE.format("inputs = inputs * float('nan')")
    )
    monkeypatch.setenv("FAIL_AT_STEP", "6")
    assert main(["train", "-f", str(exp), "-b", "3", fast]) == 1
    assert "The loss is nan in epoch 2" in capsys.readouterr().err
    assert "is done" not in (tmp_path / "small/train_log.txt").read_text("utf-8")
    latest_checkpoint = read_checkpoint(tmp_path / "small" / run_directory.LATEST_CHECKPOINT)
    assert latest_checkpoint.entries["start_epoch"] == 1
    assert all(tensor.isfinite().all() for tensor in latest_checkpoint.weights.values())


def test_full_disk_stops_with_the_last_valid_checkpoint(shapes, tmp_path, monkeypatch, capsys):
    exp = write_exp(tmp_path, shapes)
    run = train(exp, epochs=1)
    initial_bytes = run.latest.read_bytes()

    def write_partially_and_fail(path, data):
        with path.open("wb") as file:
            file.write(data[: len(data) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_partially_and_fail)
    assert main(["train", "-f", str(exp), "--resume", "--epochs", "2"]) == 1
    message = capsys.readouterr().err
    assert "No space left on device" in message
    assert "latest_ckpt.pth, is intact" in message
    assert run.latest.read_bytes() == initial_bytes
    assert not list(run.folder.glob(".partial-*"))


def test_two_processes_cannot_train_in_one_directory(reference_run, monkeypatch):
    monkeypatch.setattr(run_directory, "LOCK_TIMEOUT_SECONDS", 0.1)
    with (
        run_directory.lock_run_directory(reference_run.folder),
        pytest.raises(EyoloxError, match="Another process"),
    ):
        eyolox.train(out=reference_run.folder, resume=True)


def test_new_input_size_applies_from_the_first_resumed_step(shapes, tmp_path):
    exp = write_exp(
        tmp_path, shapes, FAIL_AT_STEP_TEMPLATE.format("assert size == self.input_size, size")
    )
    run = train(exp, epochs=1, size=96, batch_size=12)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FAIL_AT_STEP", "1")
        eyolox.train(out=run.folder, resume=True, size=64, epochs=2)
    assert read_checkpoint(run.latest).entries["resume"]["progress"]["input_size"] == (64, 64)


def test_metadata_is_complete_as_soon_as_it_exists(shapes, tmp_path, monkeypatch):
    replace, directory = os.replace, tmp_path / "small"

    def kill_after_metadata(source, target):
        replace(source, target)
        if Path(target).name == "settings.json":
            shutil.copytree(directory, tmp_path / "killed")
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", kill_after_metadata)
        train(write_exp(tmp_path, shapes), epochs=1, batch_size=12)
    assert eyolox.train(out=tmp_path / "killed", resume=True).best.exists()


def test_concurrent_runs_get_different_directories(tmp_path):
    claim_directory = partial(run_directory.claim_run_directory, tmp_path / "run")
    with claim_directory() as first, claim_directory() as second_run:
        assert (first.name, second_run.name) == ("run", "run_2")


def test_resume_starts_at_the_specified_epoch(shapes, tmp_path):
    exp = write_exp(tmp_path, shapes)
    with pytest.raises(EyoloxError, match="only with --resume"):
        train(exp, start_epoch=2)
    run = train(exp, epochs=1)
    assert main(["train", "-f", str(exp), "--resume", "--epochs", "4", "-e", "4"]) == 0
    assert [row["epoch"] for row in read_result_rows(run.folder)] == ["1", "4"]
