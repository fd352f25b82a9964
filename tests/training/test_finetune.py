"""`eyolox train --data`."""

import json
import os
import random
import shutil
import sys

import numpy as np
import pytest
import torch

import eyolox
from examples.shapes import write_shapes
from eyolox import EyoloxError
from eyolox.checkpoints.checkpoint import read_checkpoint
from eyolox.cli.main import main
from eyolox.models import ARCHITECTURES, Architecture
from eyolox.training import memory_estimation
from eyolox.training.ema import FusedModelEMA
from tests.data.samples import YOLO_CAT, write_files
from tests.training.support import (
    make_mock_ap_methods,
    plan_run,
    read_result_rows,
    read_state_dict,
    train,
    train_small_model,
    write_exp,
)


def test_model_learns_to_find_shapes_in_new_images(tmp_path):
    data = write_shapes(tmp_path / "data", {"train": 160, "val": 8, "test": 30}, size_px=272)
    run = train_small_model(
        data, tmp_path / "run", epochs=16, batch_size=8, overrides={"eval_interval": 8}
    )
    assert eyolox.evaluate(run.best, data, split="test")["AP50"] > 0.5
    assert eyolox.evaluate(run.best, data)["AP"] == pytest.approx(run.best_ap, abs=1e-4)


def test_first_log_line_names_the_recipe_and_exp_files_default_to_paper(shapes, tmp_path, log):
    config, exp = plan_run(data=shapes)
    assert log[0] == "Recipe: finetune"
    assert (exp.optimizer_name, config.fast, exp.num_classes) == ("adamw", True, 3)
    log.clear()
    paper_config, exp = plan_run(data=shapes, model=write_exp(tmp_path, "nowhere"))
    assert log[0].startswith("Recipe: paper")
    assert (exp.optimizer_name, paper_config.fast, paper_config.batch_size) == ("sgd", False, 64)


@pytest.mark.parametrize(("epochs", "warmup_epochs"), [(2, 2 / 3), (10, 8 / 3), (80, 4), (1000, 5)])
def test_phase_lengths_scale_with_the_epoch_count(shapes, epochs, warmup_epochs):
    """An epoch has 12 steps. Warm-up gets 5% or 32 steps, and at most a third or 5 epochs."""
    _, exp = plan_run(data=shapes, epochs=epochs, batch_size=1, overrides={"degrees": 7})
    assert exp.warmup_epochs == pytest.approx(warmup_epochs)
    assert exp.no_aug_epochs + 1 <= epochs / 2
    assert (exp.max_epoch, exp.degrees) == (epochs, 7)


def test_ema_decay_scales_with_the_step_count():
    layer = torch.nn.Linear(1, 1)
    assert FusedModelEMA(layer).decay(1000) < 0.4
    assert FusedModelEMA(layer, get_step_count=lambda: 1000).decay(1000) > 0.95


def test_early_stopping_still_runs_the_no_aug_phase(shapes, tmp_path):
    exp = write_exp(tmp_path, shapes, make_mock_ap_methods(0.2, 0.5, *[0.4] * 18))
    run = train(exp, epochs=20, patience=2, batch_size=12)
    rows = [(row["epoch"], float(row["l1_loss"]) > 0) for row in read_result_rows(run.folder)]
    assert rows == [*((str(epoch), False) for epoch in (1, 2, 3, 4)), ("19", True), ("20", True)]
    assert read_checkpoint(run.best).entries["best_ap"] == 0.5


DUPLICATED_BATCH_METHODS = """
    def preprocess(self, inputs, targets, size):
        return inputs[:2].repeat(2, 1, 1, 1), targets[:2].repeat(2, 1, 1)
"""


def test_gradient_accumulation_equals_the_full_batch_update(shapes, tmp_path):
    """With equal micro-batches, BatchNorm sees the same statistics either way."""
    exp = write_exp(tmp_path, shapes, DUPLICATED_BATCH_METHODS)
    options = {"epochs": 1, "batch_size": 12, "overrides": {"warmup_epochs": 0, "ema": False}}
    key = "head.obj_preds.0.bias"
    single_batch_run, accumulated_run = (
        read_state_dict(train(exp, **options, accumulate=n).latest)[key] for n in (1, 2)
    )
    initial_tensor = Architecture(width=0.125).build(3).state_dict()[key]
    assert single_batch_run != initial_tensor
    torch.testing.assert_close(
        accumulated_run - initial_tensor, single_batch_run - initial_tensor, rtol=0.01, atol=0
    )


def test_accumulation_steps_follow_the_available_memory(monkeypatch):
    monkeypatch.setattr(memory_estimation, "get_available_memory", lambda: 16e9)
    network = Architecture().build(80)
    assert memory_estimation.estimate_accumulation_steps(network, 4, (640, 640)) == 1
    assert 4 <= memory_estimation.estimate_accumulation_steps(network, 64, (832, 832)) <= 16


def test_finetuning_accepts_other_classes(shapes, tmp_path):
    first_run = train_small_model(shapes, tmp_path / "first", epochs=1)
    data = shutil.copytree(shapes, tmp_path / "data")
    for labels in (data / "annotations").iterdir():
        coco = json.loads(labels.read_text())
        coco["categories"] = [{"id": 3, "name": "triangle"}, {"id": 1, "name": "ball"}]
        coco["annotations"] = [box for box in coco["annotations"] if box["category_id"] != 2]
        labels.write_text(json.dumps(coco))
    overrides = {"basic_lr_per_img": 0}  # the checkpoint records its architecture
    second_run = eyolox.train(
        data, checkpoint=first_run.best, epochs=1, out=tmp_path / "2", overrides=overrides
    )
    checkpoint, key = read_checkpoint(second_run.best), "head.cls_preds.0.weight"
    assert (checkpoint.class_names, checkpoint.input_size) == (("ball", "triangle"), (64, 64))
    torch.testing.assert_close(checkpoint.weights[key][1], read_state_dict(first_run.best)[key][2])
    with pytest.raises(EyoloxError, match="other classes"):
        eyolox.train(data, out=first_run.folder, resume=True)


def test_invalid_data_is_rejected_before_training_unless_skip_bad_is_set(shapes, tmp_path, capsys):
    data = shutil.copytree(shapes, tmp_path / "data")
    (data / "train2017/train_0003.jpg").write_bytes(b"")
    command = ["train", "--data", str(data), "--out", str(tmp_path / "run"), "--size", "64"]
    command += ["--pretrained", "none", "--epochs", "1", "width", "0.125"]
    assert main(command) == 1
    assert "train_0003.jpg" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
    assert main([*command, "--skip-bad"]) == 0
    stderr = capsys.readouterr().err
    assert "train_0003.jpg" in stderr
    assert "11 training images" in stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs"),
        ({"epoch": 3}, "unknown field `epoch`"),
        ({"model": "yolo-s"}, "Choose from"),
        ({"freeze_backbone": True}, "needs trained weights"),
        ({"overrides": {"width": 0.3}}, "width"),
    ],
)
def test_invalid_settings_are_rejected(shapes, tmp_path, options, message):
    with pytest.raises(EyoloxError, match=message):
        eyolox.train(shapes, **{"pretrained": "none", "out": tmp_path / "run", **options})


@pytest.mark.parametrize(("gpu", "name"), [(False, "yolox-nano"), (True, "yolox-s")])
def test_default_model_depends_on_the_device(shapes, monkeypatch, log, gpu, name):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(gpu))
    assert plan_run(data=shapes)[0].model.name == name
    assert any(line.startswith(f"Model: {name}") for line in log)
    assert plan_run(data=shapes, recipe="paper")[0].model.name == "eyolox-s"


@pytest.mark.parametrize("flag", ["pretrained", "checkpoint"])
@pytest.mark.parametrize("name", ["yolox-tiny", "eyolox-nano"])
def test_model_defaults_to_the_checkpoint_architecture(shapes, tmp_path, name, flag):
    torch.save({"model": ARCHITECTURES[name].build(80).state_dict()}, tmp_path / "start.pth")
    config, exp = plan_run(data=shapes, **{flag: tmp_path / "start.pth"})
    assert (exp.get_architecture(), config.initial_weights.description) == (
        ARCHITECTURES[name],
        "all of start.pth",
    )


def test_full_eyolox_checkpoint_trains_in_one_stage(shapes, tmp_path):
    first_run = train_small_model(shapes, tmp_path / "first", epochs=1)
    overrides = {"basic_lr_per_img": 0}
    run = train_small_model(
        shapes, tmp_path / "run", pretrained=first_run.best, epochs=1, overrides=overrides
    )
    assert not (run.folder / "teacher").exists()
    assert "teacher_loss" not in read_result_rows(run.folder)[0]
    initial_state, final_state = read_state_dict(first_run.best), read_state_dict(run.best)
    for name, _ in Architecture(width=0.125).build(3).named_parameters():
        torch.testing.assert_close(final_state[name], initial_state[name])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_file_names_that_are_not_utf_8_work_throughout(tmp_path):
    names = [os.fsdecode(b"caf\xe9/\xe9t\xe9_%d" % number) for number in range(6)]
    write_files(tmp_path, {f"{n}.jpg": None for n in names} | {f"{n}.txt": YOLO_CAT for n in names})
    data = tmp_path / names[0].partition("/")[0]
    run = train_small_model(data, tmp_path / "run", epochs=1)
    assert len((run.folder / "validation_images.txt").read_text().splitlines()) == 1
    assert eyolox.evaluate(run.best, data, out=tmp_path / "eval")["images"] == 1
    assert os.path.exists(
        json.loads((tmp_path / "eval/metrics.json").read_bytes())["worst_images"][0]
    )
    assert eyolox.train(out=run.folder, resume=True, epochs=2).folder == run.folder


def test_mosaic_padding_fraction_is_small(shapes):
    def measure_padding(**overrides):
        _, exp = plan_run(data=shapes, size=64, overrides={"hsv_prob": 0, **overrides})
        samples = exp.get_data_loader(1, False).dataset
        random.seed(0)
        return np.mean([(samples[True, n % 12][0] == 114).all(0) for n in range(100)])

    assert measure_padding() < 0.1 < 0.2 < measure_padding(centred_mosaic=False)
