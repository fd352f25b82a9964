"""Resolving a run's configuration: the order of its layers, and what a resumed run keeps."""

import json
import pickle
from collections import Counter
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch

from eyolox.checkpoints.model_spec import ModelSpec
from eyolox.data import load
from eyolox.distributed.launch import Launch, resolve_launch
from eyolox.errors import EyoloxError, OptionError
from eyolox.exp.adapter import get_settings
from eyolox.exp.loader import load_exp
from eyolox.training import planner
from eyolox.training.builders import build_exp
from eyolox.training.config import RunContext, SettingLayers, resolve_config
from eyolox.training.distillation.stages import split_into_stages
from eyolox.training.exp import EYOLOXExp
from eyolox.training.initial_weights import InitialWeights
from eyolox.training.metadata import read_metadata
from eyolox.training.options import merge_options, parse_train_options
from eyolox.training.recording import record_run
from tests.data.samples import YOLO_CAT, make_voc_xml, write_files
from tests.training.support import (
    YOLOX_BASE,
    plan_run,
    save_yolox,
    train,
    train_small_model,
    write_exp,
)

DEFAULTS = get_settings(EYOLOXExp("yolox-s"))


def plan_command(directory, **flags):
    """Plan and record a command as `eyolox.train` does, without training. Return its config."""
    options, saved_metadata = parse_train_options(out=directory, **flags), read_metadata(directory)
    options = merge_options(saved_metadata.options, options) if saved_metadata else options
    plan, exp = planner.plan_run(
        options, resolve_launch(options), saved_metadata, planner.PlanResources()
    )
    record_run(plan, exp)
    return plan.config


@pytest.mark.parametrize("top_layer", SettingLayers._fields[1:])
def test_later_setting_layers_take_precedence(shapes, top_layer):
    names = SettingLayers._fields[2 : SettingLayers._fields.index(top_layer) + 1]
    values = {name: {"degrees": name} if name in names else {} for name in SettingLayers._fields}
    layers = SettingLayers(**values | {"defaults": DEFAULTS})
    split = load.load_dataset(shapes).split("train")
    context = RunContext(ModelSpec("yolox-s"), Path(), DEFAULTS, InitialWeights(), split)
    original_layers = deepcopy(layers)
    config = resolve_config(parse_train_options(recipe="finetune"), layers, context, None)
    assert config.exp_settings["degrees"] == (0 if top_layer == "recipe" else top_layer)
    assert layers == original_layers


@pytest.mark.parametrize(
    "base_class", [{}, {"base_class": YOLOX_BASE}], ids=["EYOLOXExp", "upstream"]
)
def test_exp_settings_override_the_recipe_and_are_logged(shapes, tmp_path, log, base_class):
    settings_source = "        self.mosaic_prob, self.weight_decay, self.degrees = 0, 0, 30\n"
    model = write_exp(tmp_path, shapes, settings_source, **base_class)
    _, exp = plan_run(data=shapes, model=model, recipe="finetune", overrides={"degrees": 5})
    assert (exp.mosaic_prob, exp.weight_decay, exp.degrees) == (0, 0, 5)
    assert (exp.optimizer_name, exp.shear, exp.enable_mixup) == ("adamw", 0, False)
    (line,) = (line for line in log if "weight_decay=0" in line)
    assert "mosaic_prob=0" in line and "degrees" not in line


@pytest.mark.parametrize("recipe", ["finetune", "paper"])
@pytest.mark.parametrize(
    ("names", "is_mirrored"),
    [
        ("arrow_left, arrow_right", True),
        ("handL, handR", True),
        ("C, L, R, diode", False),
        ("LeftHand, RightHand", True),
        ("hand-L, hand-R", True),
        ("left turn, copyright", False),
    ],
)
def test_flipping_is_off_for_mirrored_classes(tmp_path, log, recipe, names, is_mirrored):
    files = {"data.yaml": f"names: [{names}]", "train/a.txt": YOLO_CAT, "val/a.txt": YOLO_CAT}
    data = write_files(tmp_path, files | {"train/a.jpg": None, "val/a.jpg": None})
    _, exp = plan_run(data=data, model="yolox-nano", recipe=recipe)
    assert (exp.flip_prob == 0 and not exp.enable_mixup) == is_mirrored
    assert any("Flipping and mixup are off" in line for line in log) == is_mirrored
    if is_mirrored and recipe == "paper":
        assert plan_run(data=data, overrides={"flip_prob": 0.5})[1].flip_prob == 0.5
        assert any(f"Flipping mislabels {names}" in line for line in log)


@pytest.mark.parametrize(
    ("model", "batch_size", "expected"),
    [("yolox-nano", 8, 6e-3), ("yolox-tiny", 8, 1.5e-3), ("eyolox-s", 32, 3e-3)],
)
def test_learning_rate_from_random_weights_depends_on_width(shapes, model, batch_size, expected):
    _, exp = plan_run(data=shapes, model=model, batch_size=batch_size)
    assert exp.basic_lr_per_img * batch_size == pytest.approx(expected)


def test_pretrained_model_keeps_the_full_learning_rate(shapes, tmp_path):
    weights = str(save_yolox(tmp_path / "yolox.pth", width=0.375))
    _, exp = plan_run(data=shapes, model="yolox-tiny", pretrained=weights, batch_size=8)
    assert exp.basic_lr_per_img * exp.pretrained_lr_scale * 8 == pytest.approx(1e-3)


def test_hold_out_without_scored_boxes_is_rejected(tmp_path):
    for stem in "abc":
        xml = make_voc_xml(f"{stem}.jpg", extra_xml="<difficult>1</difficult>")
        write_files(tmp_path, {f"{stem}.xml": xml, f"{stem}.jpg": None})
    with pytest.raises(EyoloxError, match="none to score"):
        plan_run(data=tmp_path)


def test_resumed_run_keeps_max_epoch_unless_epochs_is_specified(shapes, tmp_path):
    first_plan = plan_command(tmp_path, data=shapes, pretrained="none", batch_size=1)
    assert first_plan.exp_settings["max_epoch"] == 250
    resumed_config = plan_command(tmp_path, batch_size=4)
    assert (resumed_config.batch_size, resumed_config.exp_settings) == (4, first_plan.exp_settings)
    short_plan = plan_command(tmp_path, epochs=20)
    assert (short_plan.exp_settings["max_epoch"], short_plan.exp_settings["no_aug_epochs"]) == (
        20,
        3,
    )
    assert short_plan.batch_size == 4


def test_resumed_run_keeps_settings_removed_from_the_recipe(shapes, tmp_path):
    plan_command(tmp_path, data=shapes, pretrained="none")
    entries = json.loads((path := tmp_path / "settings.json").read_bytes())
    recorded_settings = {
        "warmup_epochs": 0.1,
        "no_aug_epochs": 2,
        "mosaic_scale": (0.2, 3),
        "flip_prob": 0,
    }
    entries["exp"] |= recorded_settings
    path.write_text(json.dumps(entries))
    assert recorded_settings.items() <= plan_command(tmp_path).exp_settings.items()


def test_resumed_run_applies_exp_file_changes(shapes, tmp_path):
    model = write_exp(tmp_path, shapes)
    plan_command(tmp_path / "run", model=model, recipe="finetune")
    write_exp(tmp_path, shapes, "        self.max_epoch, self.degrees = 9, 30\n")
    config = plan_command(tmp_path / "run")
    assert set(config.changed_settings) == {"max_epoch", "degrees"}
    assert (config.exp_settings["max_epoch"], config.exp_settings["degrees"]) == (9, 30)


def test_later_options_supersede_earlier_ones(shapes, tmp_path):
    plan_command(tmp_path, data=shapes, pretrained="none", epochs=100, patience=5, size=96)
    config = plan_command(tmp_path, overrides={"flip_prob": 0, "input_size": (128, 128)})
    assert [config.exp_settings[key] for key in ("max_epoch", "test_size", "random_size")] == [
        *(100, (128, 128), (4, 4))
    ]
    config = plan_command(tmp_path, time="20m")
    assert (config.time_budget, config.patience, config.exp_settings["flip_prob"]) == (1200, 0, 0)
    config = plan_command(tmp_path, overrides={"max_epoch": 7})
    assert (config.time_budget, config.exp_settings["max_epoch"]) == (None, 7)
    with pytest.raises(OptionError):
        plan_command(tmp_path, time="20m", epochs=3)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({}, (14, 26)), ({"input_size": (320, 320)}, (7, 13)), ({"multiscale_range": 1}, (19, 21))],
)
def test_random_size_is_derived_from_size_overrides(shapes, overrides, expected):
    assert plan_run(data=shapes, recipe="paper", overrides=overrides)[1].random_size == expected


@pytest.mark.parametrize("text", ['{"settings": {"epochs": 0}, "exp": {}}', '{"settings": {', "[1"])
def test_damaged_metadata_is_rejected(tmp_path, text):
    (tmp_path / "settings.json").write_text(text)
    with pytest.raises(EyoloxError, match=r"settings\.json"):
        read_metadata(tmp_path)


@pytest.mark.posix
def test_another_process_builds_the_same_exp_without_the_data(shapes, tmp_path):
    (data := tmp_path / "data").symlink_to(shapes)
    config, exp = plan_run(data=data, size=(64, 100))
    data.unlink()
    rebuilt_exp = build_exp(pickle.loads(pickle.dumps(config)), {})
    assert get_settings(rebuilt_exp) == get_settings(exp)
    assert (rebuilt_exp.input_size, rebuilt_exp.num_classes) == ((64, 128), 3)


def test_run_with_a_teacher_has_two_stages(shapes, tmp_path):
    weights, resources = save_yolox(tmp_path / "y.pth"), planner.PlanResources()
    options = parse_train_options(
        "eyolox-s", data=shapes, pretrained=weights, overrides={"width": 0.125}
    )
    plan, exp = planner.plan_run(options, resolve_launch(options), None, resources)
    teacher, student = (
        stage.config for stage in split_into_stages(plan, exp, resources.checkpoints)
    )
    assert [build_exp(config, {}).neck for config in (teacher, student)] == ["pafpn", "eyolox"]
    expected = str(teacher.run_directory / "best_ckpt.pth")
    assert student.initial_weights.teacher == student.initial_weights.path == expected


def test_each_file_is_read_once_and_metadata_records_the_config(shapes, tmp_path, monkeypatch):
    read_counts, load_tensors, load_labels = Counter(), torch.load, load._inspect_path
    monkeypatch.setattr(
        torch, "load", lambda f, **kwargs: read_counts.update([f.name]) or load_tensors(f, **kwargs)
    )
    monkeypatch.setattr(
        load,
        "_inspect_path",
        lambda p, *args: read_counts.update([str(p)]) or load_labels(p, *args),
    )
    weights = save_yolox(tmp_path / "y.pth")
    run = train_small_model(shapes, tmp_path / "run", pretrained=weights, epochs=1, seed=None)
    teacher = run.folder / "teacher/best_ckpt.pth"
    assert read_counts == dict.fromkeys(map(str, [shapes, weights, teacher]), 1)
    metadata, progress = read_metadata(run.folder), load_tensors(run.latest)["resume"]["progress"]
    assert (metadata.seed, metadata.teacher, metadata.finished) == (
        progress["seed"],
        str(teacher),
        True,
    )
    moved_directory = run.folder.rename(tmp_path / "moved")
    assert read_metadata(moved_directory).teacher == str(moved_directory / "teacher/best_ckpt.pth")


@pytest.mark.parametrize(
    ("gpu_ids", "process_count", "recipe", "expected"),
    [
        ((0,), 1, "finetune", 12),
        ((0,), 1, "paper", 4),
        ((0, 1), 2, "finetune", 8),
        ((), 1, "paper", 4),
    ],
)
def test_worker_count_depends_on_the_cores_per_process(
    shapes, monkeypatch, gpu_ids, process_count, recipe, expected
):
    monkeypatch.setattr("eyolox.distributed.launch.get_cpu_count", lambda: 16)
    monkeypatch.setattr(planner, "report_devices", lambda *_: None)
    options = parse_train_options("yolox-nano", data=shapes, recipe=recipe, pretrained="none")
    launch = Launch(options, gpu_ids, process_count, process_count)
    plan, _ = planner.plan_run(options, launch, None, planner.PlanResources())
    assert plan.config.exp_settings["data_num_workers"] == expected


def test_numpy_settings_of_an_exp_override_the_recipe(shapes):
    model = EYOLOXExp("yolox-nano")
    model.degrees, model.weight_decay, model.max_epoch = np.int64(30), np.float32(0), np.int64(3)
    model.mosaic_scale, model.class_weights = np.array([0.25, 3]), np.ones(3)
    _, exp = plan_run(data=shapes, model=model, recipe="finetune")
    assert (exp.degrees, exp.weight_decay, exp.max_epoch, *exp.mosaic_scale) == (30, 0, 3, 0.25, 3)
    assert isinstance(exp.class_weights, np.ndarray)


def test_resumed_run_rejects_another_recipe(shapes, tmp_path):
    plan_command(tmp_path, data=shapes, pretrained="none")
    with pytest.raises(OptionError, match="--recipe finetune"):
        plan_command(tmp_path, recipe="paper")
    assert read_metadata(tmp_path).recipe == "finetune"


@pytest.mark.parametrize("device", [(0, 2), [0, 2], "0,2", "cuda:0,2"])
def test_device_option_accepts_sequences_and_text(device):
    assert parse_train_options(device=device).device == "0,2"


def test_failed_start_leaves_no_copy_of_the_exp_file(shapes, tmp_path):
    methods = "\n    def get_optimizer(self, batch_size):\n        raise ZeroDivisionError\n"
    with pytest.raises(ZeroDivisionError):
        train(write_exp(tmp_path, shapes, methods), epochs=1, out=tmp_path / "run")
    run = train(exp_file := write_exp(tmp_path, shapes), epochs=1, out=tmp_path / "run")
    assert run.folder.name == "run"
    assert (run.folder / "exp.py").read_bytes() == exp_file.read_bytes()


def test_exp_that_normalizes_its_input_gets_unconverted_weights(shapes, tmp_path, monkeypatch, log):
    monkeypatch.setattr("eyolox.checkpoints.checkpoint.expects_normalized_input", lambda _: True)
    exp = load_exp(None, "yolox-nano")
    torch.save({"model": deepcopy(exp).get_model().state_dict()}, path := tmp_path / "old.pth")
    for exp.normalizes_input in (True, False):
        plan_run(model=exp, data=shapes, checkpoint=path)
        assert any("is converted" in line for line in log) != exp.normalizes_input
