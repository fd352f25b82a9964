"""The patches of YOLOX 0.3.0: its augmentation, head, trainer and settings."""

import ast
import random
import re
import sys

import numpy as np
import pytest
import torch
from yolox.data import TrainTransform
from yolox.data.data_augment import get_affine_matrix
from yolox.exp import get_exp
from yolox.utils import occupy_mem, setup_logger

from eyolox import EyoloxError, upstream
from eyolox.cli.main import main
from eyolox.distributed.workers import configure_forkserver
from eyolox.exp.loader import load_exp
from eyolox.models import Architecture
from eyolox.upstream.exp_file import load_exp_file
from tests.training.support import YOLOX_BASE, plan_run, write_exp


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("ema", "False", False),
        ("enable_mixup", "false", False),
        ("save_history_ckpt", "0", False),
        ("input_size", "(160,160)", (160, 160)),
        ("test_size", "[320, 640]", (320, 640)),
        ("random_size", "3,5", (3, 5)),
        ("degrees", "0", 0.0),
        ("degrees", "(-5,5)", (-5.0, 5.0)),
        ("warmup_lr", "1e-4", 1e-4),
        ("seed", "7", 7),
        ("data_dir", "2024", "2024"),
        ("train_ann", "1.json", "1.json"),
    ],
)
def test_overrides_are_typed(key, text, value):
    exp = get_exp(exp_name="yolox-s")
    exp.merge([key, text])
    assert getattr(exp, key) == value
    assert type(getattr(exp, key)) is type(value)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (["max_epochs", "3"], "Did you mean 'max_epoch'"),
        (["get_model", "3"], "no setting"),
        (["ema", "maybe"], "True or False"),
        (["max_epoch", "2.5"], "an integer"),
        (["input_size", "416"], "a pair"),
        (["mosaic_prob", "50"], "from 0 to 1"),
        (["max_epoch"], "pairs"),
        (["random_size", "(5,3)"], "min, max"),
    ],
)
def test_invalid_overrides_are_rejected(shapes, tokens, message):
    with pytest.raises(EyoloxError, match=message):
        plan_run(model="eyolox-s", overrides=["data_dir", str(shapes), *tokens])


def test_random_sizes_respect_overrides_and_the_minimum_size(shapes):
    def sample_input_sizes(*overrides):
        _, exp = plan_run(model="eyolox-s", overrides=["data_dir", str(shapes), *overrides])
        random.seed(0)
        return {exp.random_resize(None, 0, 0, False) for _ in range(300)}

    assert sample_input_sizes() == {(size, size) for size in range(448, 833, 32)}
    assert sample_input_sizes("multiscale_range", "0") == {(640, 640)}
    assert max(sample_input_sizes("input_size", "(160,160)")) == (192, 192)
    assert min(sample_input_sizes("input_size", "(64,64)", "multiscale_range", "5")) == (64, 64)
    assert (
        min(map(min, sample_input_sizes("input_size", "(160,64)", "multiscale_range", "5"))) == 32
    )
    assert load_exp(None, "yolox-s", ["test_size", "(500,300)"]).test_size == (512, 320)


@pytest.mark.parametrize(
    ("overrides", "phases"),
    [
        ({"max_epoch": 300}, (5, 15)),
        ({"max_epoch": 16}, (1.6, 1)),
        ({"max_epoch": 3}, (0.3, 0)),
        ({"max_epoch": 15, "no_aug_epochs": 15}, (1.5, 15)),
    ],
)
def test_phases_are_shortened_only_when_they_exceed_max_epoch(shapes, overrides, phases):
    _, exp = plan_run(model="eyolox-s", overrides={"data_dir": shapes, **overrides})
    assert (exp.warmup_epochs, exp.no_aug_epochs) == phases


@pytest.mark.parametrize("size", [(704, 960), (352, 480), (960, 704), (736, 416), (640, 640)])
def test_random_resize_keeps_a_fixed_input_size(size):
    exp = get_exp(exp_name="yolox-s")
    exp.input_size, exp.multiscale_range = size, 0
    assert exp.random_resize(None, 0, 0, False) == size


@pytest.mark.parametrize(("free_mib", "expected_mib"), [(800, 700), (50, 0)])
def test_occupy_mem_accepts_gpu_uuids(free_mib, expected_mib, monkeypatch):
    allocations = []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-8932f937,GPU-51c0a7de")
    monkeypatch.setattr(torch.cuda, "mem_get_info", {1: (free_mib << 20, 1000 << 20)}.get)
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr(
        torch, "empty", lambda shape, dtype, device: allocations.append((shape, dtype, device))
    )
    occupy_mem(1)
    assert allocations == [((256, 1024, expected_mib), torch.float32, "cuda:1")]


def test_alias_of_an_exp_file_is_written_once(tmp_path, monkeypatch):
    monkeypatch.setenv("EYOLOX_CACHE", str(tmp_path))
    exp_file = write_exp(tmp_path, "unused", base_class=YOLOX_BASE, name="my-exp.py")
    alias = tmp_path / f"exps/{type(load_exp_file(exp_file)).__module__}.py"
    inode = alias.stat().st_ino
    assert type(load_exp_file(exp_file)).__module__ == alias.stem
    assert alias.stat().st_ino == inode


def test_affine_matrix_accepts_integer_angles():
    matrix, _ = get_affine_matrix((64, 64), degrees=0, translate=0, scales=(1, 1), shear=0)
    np.testing.assert_allclose(matrix, np.eye(2, 3))


def test_out_of_view_boxes_are_dropped():
    image, out_of_view_box = np.zeros((64, 64, 3), np.uint8), [64.0, 10, 64, 30, 1]
    assert not TrainTransform()(image, np.array([out_of_view_box]), (64, 64))[1].any()
    labels = TrainTransform()(image, np.array([out_of_view_box, [5, 5, 6, 25, 2]]), (64, 64))[1]
    assert labels[labels.any(1)].tolist() == [[2, 5.5, 15, 1, 20]]


@pytest.mark.parametrize("name", ["yolox-nano", "yolox-tiny"])
def test_second_get_model_keeps_trained_biases(name):
    exp = get_exp(exp_name=name)
    bias = exp.get_model().head.obj_preds[0].bias
    assert bias.item() == pytest.approx(-4.595, abs=1e-3)
    torch.nn.init.ones_(bias)
    assert exp.get_model().head.obj_preds[0].bias is bias
    assert bias.item() == 1


def test_box_outside_the_anchor_range_is_ignored():
    model, images = Architecture(width=0.125).build(2), torch.rand(2, 3, 64, 64)
    in_range_box, out_of_range_box, padding = (
        [1.0, 30, 30, 20, 20],
        [0.0, 900, 900, 10, 10],
        [0.0] * 5,
    )

    def compute_loss(*boxes):
        return model(images, torch.tensor([boxes, boxes]))["total_loss"]

    assert compute_loss(out_of_range_box, in_range_box) == compute_loss(in_range_box, padding)
    assert compute_loss(out_of_range_box, padding) == compute_loss(padding, padding)


def test_setup_logger_does_not_replace_stdout(tmp_path):
    from loguru import logger

    streams = sys.stdout, sys.stderr
    logger.remove(setup_logger(str(tmp_path)))
    assert (sys.stdout, sys.stderr) == streams


def test_upstream_trainer_logs_no_completion_after_a_crash(shapes, tmp_path):
    crashing_methods = """
    def preprocess(self, *args):
        raise OSError("injected failure")
    def get_trainer(self, args):
        return super().get_trainer(args)
"""
    assert (
        main(
            [
                "train",
                "-f",
                str(write_exp(tmp_path, shapes, crashing_methods, YOLOX_BASE)),
                "-b",
                "3",
            ]
        )
        == 1
    )
    log_text = (tmp_path / "theirs/train_log.txt").read_text("utf-8")
    assert "start train epoch1" in log_text
    assert "is done" not in log_text


def test_upstream_loader_workers_are_seeded(shapes, tmp_path):
    def load_first_batch(seed):
        exp = load_exp(
            write_exp(tmp_path, shapes, base_class=YOLOX_BASE), None, ["data_num_workers", "1"]
        )
        torch.manual_seed(seed)
        return next(iter(exp.get_data_loader(3, False)))[0]

    configure_forkserver()
    first_batch, repeated_batch, other_batch = map(load_first_batch, (0, 0, 1))
    assert torch.equal(first_batch, repeated_batch) and not torch.equal(first_batch, other_batch)


def test_patched_yolox_imports_only_the_lowest_layers():
    imported_modules = set()
    for file in upstream.ROOT.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported_modules |= {
                    f"{getattr(node, 'module', '')}.{a.name}".strip(".") for a in node.names
                }
    packages = {name.split(".")[1] for name in imported_modules if re.match(r"eyolox\b", name)}
    assert packages == {"data", "imaging", "upstream"}
