"""Callbacks, loggers, Exp objects, --lr and --device."""

import json
import os
import re
import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from yolox.exp import Exp as YOLOXExp

import eyolox
from eyolox import EyoloxError
from eyolox.cli.main import main
from eyolox.distributed.launch import resolve_launch
from eyolox.distributed.options import LaunchOptions
from eyolox.training import loggers
from eyolox.training.exp import EYOLOXExp
from eyolox.training.metadata import read_metadata
from tests.training.support import (
    assert_same_weights,
    plan_run,
    read_result_rows,
    train,
    train_small_model,
    write_exp,
)

CUSTOM_LAYER_METHODS = """
    def get_model(self):
        import torch
        model = super().get_model()
        model.backbone.backbone.stem.conv.act = torch.nn.Mish()
        return model
"""


def stop_after_first_epoch(epoch):
    (epoch.folder / f"called_in_{os.getpid()}").touch()
    return True


def test_callbacks_get_each_epoch_and_a_stopped_run_resumes_exactly(shapes, tmp_path):
    epochs, options = [], {"epochs": 3, "overrides": {"eval_interval": 2}}
    expected_run = train_small_model(
        shapes, tmp_path / "a", callbacks=[epochs.append, lambda _: 1], **options
    )
    assert [(epoch.number, epoch.epochs, epoch.folder) for epoch in epochs] == [
        (number, 3, expected_run.folder) for number in (1, 2, 3)
    ]
    for epoch, row in zip(epochs, read_result_rows(expected_run.folder), strict=True):
        assert epoch.figures == pytest.approx({k: float(v) for k, v in row.items() if v}, rel=1e-5)
    assert [epoch.is_best for epoch in epochs[:2]] == [False, True]

    stopped_run = train_small_model(
        shapes, tmp_path / "b", callbacks=[stop_after_first_epoch], **options
    )
    (row,) = read_result_rows(stopped_run.folder)
    assert row["AP"] and stopped_run.best.is_file()  # though that epoch was not due for evaluation
    eyolox.train(out=stopped_run.folder, resume=True)
    assert_same_weights(stopped_run.latest, expected_run.latest)
    event_accumulator = EventAccumulator(str(stopped_run.folder / "tensorboard")).Reload()
    assert [event.step for event in event_accumulator.Scalars("val/COCOAP50_95")] == [1, 2, 3]


def test_callbacks_run_on_rank_0_and_stop_both_processes(shapes, tmp_path):
    with pytest.raises(EyoloxError, match="must pickle"):
        train_small_model(shapes, tmp_path, devices=2, device="cpu", callbacks=[lambda _: True])
    run = train_small_model(
        shapes, tmp_path, devices=2, device="cpu", callbacks=[stop_after_first_epoch]
    )
    assert len(read_result_rows(run.folder)) == len(list(run.folder.glob("called_in_*"))) == 1


@pytest.mark.parametrize("create_exp", [YOLOXExp, lambda: EYOLOXExp("yolox-s")])
def test_exp_object_trains_and_is_not_modified(shapes, tmp_path, create_exp):
    exp = create_exp()
    vars(exp).update(width=0.125, flip_prob=0.25, data_num_workers=0)
    initial_state = dict(vars(exp))
    options = {"size": 64, "batch_size": 4, "out": tmp_path, "pretrained": "none"}
    run = eyolox.train(shapes, exp, epochs=1, **options)
    exp_settings = json.loads((run.folder / "settings.json").read_text())["exp"]
    assert (exp_settings["flip_prob"], exp_settings["num_classes"], vars(exp)) == (
        0.25,
        3,
        initial_state,
    )
    assert eyolox.load_model(run.best).head.stems[0].conv.out_channels == 32
    with pytest.raises(EyoloxError, match="Give it again"):
        eyolox.train(out=tmp_path, resume=True, epochs=2)
    assert (
        len(read_result_rows(eyolox.train(model=exp, out=tmp_path, resume=True, epochs=2).folder))
        == 2
    )
    exp.get_model()
    with pytest.raises(EyoloxError, match="built its model already"):
        eyolox.train(shapes, exp, **options)


def test_run_copies_its_exp_file_and_never_executes_the_copy(shapes, tmp_path):
    source = write_exp(
        tmp_path, shapes, CUSTOM_LAYER_METHODS + f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    )
    run = train(source, epochs=1)
    exp_copy_path = run.folder / "exp.py"
    assert exp_copy_path.read_bytes() == source.read_bytes()
    source.unlink()
    (tmp_path / "ran").unlink()
    with pytest.raises(EyoloxError, match=re.escape(f"kept a copy, {exp_copy_path}")):
        eyolox.Detector(run.best)
    with pytest.raises(EyoloxError, match=re.escape(f"kept a copy, {exp_copy_path}")):
        eyolox.train(shapes, checkpoint=run.best, pretrained="none")
    assert not (tmp_path / "ran").exists()
    assert (
        type(eyolox.load_model(run.best, exp_copy_path).backbone.backbone.stem.conv.act).__name__
        == "Mish"
    )


def test_lr_is_the_peak_rate_and_the_latest_option_applies_on_resume(shapes, tmp_path):
    for recipe in ("paper", "finetune"):
        _, exp = plan_run(data=shapes, lr=0.003, batch_size=6, recipe=recipe)
        assert exp.basic_lr_per_img * 6 == pytest.approx(0.003)
    constant_lr_overrides = {"min_lr_ratio": 1, "warmup_epochs": 0}
    run = train_small_model(shapes, tmp_path, lr=0.003, epochs=1, overrides=constant_lr_overrides)
    eyolox.train(out=tmp_path, resume=True, epochs=2, overrides={"basic_lr_per_img": 0.0005})
    assert main(["train", "--resume", "--out", str(tmp_path), "--epochs=3", "--lr=0.001"]) == 0
    assert [float(row["lr"]) for row in read_result_rows(run.folder)] == [0.003, 0.002, 0.001]


def test_device_option_selects_gpu_ids(shapes, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    expected_ids_by_device = {
        None: [0, 1, 2],
        "cuda": [0, 1, 2],
        "cpu": [],
        "cuda:1": [1],
        "2,0": [2, 0],
    }
    assert {
        device: list(resolve_launch(LaunchOptions(device=device)).gpu_ids)
        for device in expected_ids_by_device
    } == expected_ids_by_device
    for device, model in (("cpu", "yolox-nano"), ([0, 2], "yolox-s")):
        config, _ = plan_run(data=shapes, device=device)
        assert (config.model.name, config.on_gpu) == (model, device != "cpu")
    for device, message in (("cuda:3", "no cuda:3"), ("mps", "cpu, cuda")):
        with pytest.raises(EyoloxError, match=message):
            plan_run(data=shapes, device=device)


def test_mlflow_gets_one_run_across_a_resume(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "shapes")
    run = train_small_model(shapes, tmp_path / "mine", logger="mlflow", epochs=1)
    eyolox.train(out=run.folder, resume=True, epochs=2)
    from mlflow import MlflowClient

    client = MlflowClient()
    (log_bytes,) = client.search_runs([client.get_experiment_by_name("shapes").experiment_id])
    info = log_bytes.info
    assert (info.run_name, info.status, log_bytes.data.params["width"]) == (
        "mine",
        "FINISHED",
        "0.125",
    )
    losses = {m.step: m.value for m in client.get_metric_history(info.run_id, "train/total_loss")}
    expected = {int(row["epoch"]): float(row["total_loss"]) for row in read_result_rows(run.folder)}
    assert losses == pytest.approx(expected, rel=1e-5) and len(losses) == 2
    assert [file.path for file in client.list_artifacts(info.run_id)] == ["best_ckpt.pth"]

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/other.db")  # it lacks the run
    eyolox.train(out=run.folder, resume=True, epochs=3)
    history = MlflowClient().get_metric_history(read_metadata(run.folder).mlflow_id, "train/lr")
    assert [metric.step for metric in history] == [3]


def test_unresponsive_logger_neither_stops_nor_stalls_training(shapes, tmp_path, monkeypatch, log):
    server_responds = threading.Event()
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setattr("mlflow.start_run", lambda **_: 1 / (1 - server_responds.wait(100)))
    monkeypatch.setattr(loggers, "FLUSH_TIMEOUT_SECONDS", 0.1)
    run = train_small_model(shapes, tmp_path, logger="mlflow", epochs=1)
    assert run.best.exists() and any("mlflow does not respond" in line for line in log)
    server_responds.set()


def test_wandb_gets_the_metrics_offline(shapes, tmp_path, monkeypatch, log):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": "http://127.0.0.1:9"}
    settings |= dict.fromkeys(("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path))
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    try:
        options = {"logger": "wandb", "overrides": {"wandb-project": "my-shapes"}}
        options["overrides"] |= {"wandb-num_eval_images": 5, "wandb-log_checkpoints": True}
        run = train_small_model(shapes, tmp_path / "run", **options)
        assert wandb.run is None and any("wandb-num_eval_images" in line for line in log)
    finally:
        wandb.teardown()
    (file,) = run.folder.glob("wandb/offline-run-*/*.wandb")
    log_bytes = file.read_bytes()
    for text in ("my-shapes", "val/COCOAP50_95", "best_ckpt.pth", "mosaic_prob"):
        assert text.encode() in log_bytes
    losses = re.findall(rb"train/total_loss.{1,4}?(\d+\.\d+)", log_bytes, re.S)
    assert {f"{float(x):.6g}" for x in losses} == {
        row["total_loss"] for row in read_result_rows(run.folder)
    }
