"""A run validates before it writes, and does not trust metadata that has become stale."""

import json
import shutil
import signal

import numpy as np
import pytest
import torch

import eyolox
from examples.shapes import write_shapes
from eyolox import EyoloxError
from eyolox.checkpoints import run_directory
from eyolox.checkpoints.checkpoint import read_checkpoint
from eyolox.cli.main import main
from eyolox.exp.loader import load_exp
from eyolox.training.best_epoch import ValidationResult
from eyolox.training.trainer import Trainer
from tests.data.samples import YOLO_CAT, write_files
from tests.training.support import (
    CHECKOUT,
    YOLOX_BASE,
    make_mock_ap_methods,
    plan_run,
    read_result_rows,
    save_yolox,
    train,
    train_small_model,
    write_exp,
)
from tests.training.test_runs import INTERRUPT_METHODS


def write_cat_images(root, *names):
    return write_files(
        root, {f"{n}.jpg": None for n in names} | {f"{n}.txt": YOLO_CAT for n in names}
    )


def test_best_checkpoint_is_reevaluated_on_new_validation_images(tmp_path):
    data = write_shapes(tmp_path / "data", {"train": 6, "val": 2}, size_px=64)
    run = train(write_exp(tmp_path, data, make_mock_ap_methods(0.9)), epochs=1)
    write_shapes(data, {"train": 6, "val": 4}, size_px=64)
    resumed_run = train(write_exp(tmp_path, data), epochs=1, resume=True)
    assert resumed_run.best_ap == read_checkpoint(run.best).entries["best_ap"] < 0.1


def test_validation_split_is_stable_after_adding_images(tmp_path):
    data = write_cat_images(tmp_path / "data", *(f"day1/{n}" for n in range(12)))
    first_run = train_small_model(data, tmp_path / "run", epochs=1)
    first_record = read_checkpoint(first_run.latest).fingerprints
    write_cat_images(data, *(f"day2/{n}" for n in range(12)))
    for options in (
        {"checkpoint": first_run.latest, "out": tmp_path / "b"},
        {"out": tmp_path / "run", "resume": True},
    ):
        record = read_checkpoint(eyolox.train(data, epochs=2, **options).latest).fingerprints
        assert (len(record.held_out), len(record.trained_on)) == (4, 20)
        assert {*first_record.held_out} < {*record.held_out}
        assert {*first_record.trained_on} < {*record.trained_on}


def test_noise_selects_neither_the_checkpoint_nor_the_end(shapes, tmp_path, monkeypatch, log):
    def make_result(ap, evaluator):
        """The APs of epochs 1 to 3 differ by noise, and the later ones are clearly lower."""
        ap = next(aps)
        return ValidationResult(
            ap, tuple(rng.normal(ap, 0.03, 200).tolist()), 50, (ap - 0.1, ap + 0.1)
        )

    aps, rng = iter([0.5, 0.46, 0.44, 0.38, 0.1, 0.1, 0.1]), np.random.default_rng(0)
    monkeypatch.setattr(ValidationResult, "from_evaluator", make_result)
    options = {"batch_size": 12, "patience": 2, "overrides": {"no_aug_epochs": 0}}
    stop_once = [lambda epoch: epoch.number == 2]
    train_small_model(shapes, tmp_path / "run", epochs=8, callbacks=stop_once, **options)
    run = eyolox.train(out=tmp_path / "run", resume=True)
    assert [row["epoch"] for row in read_result_rows(run.folder)] == [*"123458"]
    best_entries = read_checkpoint(run.best).entries
    assert (best_entries["start_epoch"], best_entries["best_ap"], run.best_ap) == (3, 0.44, 0.44)
    assert "0.440 (95% interval 0.340 to 0.540)" in log[-1]


def test_best_checkpoint_has_been_evaluated(shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exp = write_exp(tmp_path, shapes, INTERRUPT_METHODS)
    first_checkpoint = train(exp, epochs=1)
    monkeypatch.setenv("FAIL_AT_STEP", "1")
    with pytest.raises(KeyboardInterrupt):
        train(exp)
    assert not (tmp_path / "small_2" / run_directory.BEST_CHECKPOINT).exists()
    assert main(["eval", "-f", str(exp)]) == 0
    assert f"Weights: {first_checkpoint.best}" in capsys.readouterr().err


def test_signal_in_the_teachers_last_evaluation_stops_the_run(shapes, tmp_path, monkeypatch):
    original_evaluate = Trainer.evaluate_and_save_model
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="saved"):
        patch.setattr(
            Trainer,
            "evaluate_and_save_model",
            lambda self: (signal.raise_signal(signal.SIGTERM), original_evaluate(self)),
        )
        train_small_model(
            shapes, tmp_path / "run", pretrained=save_yolox(tmp_path / "y.pth"), epochs=1
        )
    assert not (tmp_path / "run" / run_directory.LATEST_CHECKPOINT).exists()
    assert eyolox.train(out=tmp_path / "run", resume=True).best.exists()


def test_rejected_resume_keeps_the_metadata_and_explicit_options_take_precedence(shapes, tmp_path):
    run = train_small_model(shapes, tmp_path / "run", epochs=1, skip_bad=True)
    initial_bytes = (run.folder / run_directory.METADATA_FILE).read_bytes()
    with pytest.raises(EyoloxError, match="another model"):
        eyolox.train(model="yolox-s", out=run.folder, resume=True)
    with pytest.raises(EyoloxError, match="only a new run"):
        eyolox.train(out=run.folder, resume=True, backbone_only=True)
    assert (run.folder / run_directory.METADATA_FILE).read_bytes() == initial_bytes

    assert (
        main(
            [
                "train",
                "--out",
                str(run.folder),
                "--resume",
                "--epochs",
                "2",
                "--no-skip-bad",
                "weight_decay",
                "0",
            ]
        )
        == 0
    )
    assert {
        group["weight_decay"] for group in torch.load(run.latest)["optimizer"]["param_groups"]
    } == {0}
    assert (
        json.loads((run.folder / run_directory.METADATA_FILE).read_bytes())["exp"]["skip_bad"]
        is False
    )


def test_unsupported_exp_features_are_logged_or_rejected(shapes, tmp_path, log, capsys):
    old_exp_file = write_exp(
        tmp_path,
        shapes,
        "    def get_data_loader(self, batch_size, is_distributed, no_aug=False): ...",
        YOLOX_BASE,
    )
    with pytest.raises(EyoloxError, match=r"predates YOLOX 0\.3\.0.*--data"):
        plan_run(model=old_exp_file)
    plan_run(model=old_exp_file, data=shapes)
    assert "--data replaces the Exp's own get_data_loader" in log
    with pytest.raises(EyoloxError, match="teacher none"):
        load_exp(CHECKOUT / "exps/eyolox_s_taught.py", None).get_trainer(None)
    assert (
        main(["eval", "-n", "yolox-s", "-c", "m.pth", "--data", str(shapes), "--tile", "--legacy"])
        == 1
    )
    assert "don't work with --tile" in capsys.readouterr().err


def test_class_names_can_be_specified_and_an_assumed_order_is_logged(tmp_path, log):
    stored_directory = tmp_path / "stored"
    shutil.unpack_archive(CHECKOUT / "tests/released/version_1.tar.xz", stored_directory)
    entries, order = torch.load(stored_directory / "eyolox.pth"), [2, 0, 1]
    entries["eyolox"]["class_names"] = None
    entries["model"] = {k: v[order] if "cls_preds" in k else v for k, v in entries["model"].items()}
    torch.save(entries, tmp_path / "m.pth")
    assumed_order_ap = eyolox.evaluate(tmp_path / "m.pth", stored_directory / "data")["AP"]
    assert any("assumed to be, in this order: disc, square, triangle" in line for line in log)
    explicit_report = eyolox.evaluate(
        tmp_path / "m.pth", stored_directory / "data", names=["triangle", "disc", "square"]
    )
    assert (
        assumed_order_ap
        < explicit_report["AP"]
        == pytest.approx(
            json.loads((stored_directory / "scores.json").read_text())["eyolox.pth"], abs=1e-3
        )
    )
    with pytest.raises(EyoloxError, match="has 3 classes"):
        eyolox.Detector(tmp_path / "m.pth", names=["disc"])
