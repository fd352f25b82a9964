"""Training on tiles, from the choice to the deployed model."""

import json

import cv2
import numpy as np
import pytest
import torch

import eyolox
from eyolox import EyoloxError
from eyolox.checkpoints.checkpoint import read_checkpoint
from eyolox.cli.main import main
from tests.distributed.support import run_in_subprocess
from tests.training.support import (
    YOLOX_BASE,
    assert_same_weights,
    plan_run,
    train,
    write_exp,
)
from tests.training.test_runs import INTERRUPT_METHODS


@pytest.fixture(scope="module")
def small_objects(tmp_path_factory):
    """Images five tiles wide, whose objects would shrink to 3 px."""
    root, rng = tmp_path_factory.mktemp("small_objects"), np.random.default_rng(0)
    for split, number in [*(("train", n) for n in range(6)), ("val", 0), ("val", 1)]:
        image, lines = rng.integers(0, 60, (128, 320, 3), np.uint8), []
        for cell in rng.permutation(16)[:10]:
            x, y = 40 * (cell % 8) + rng.integers(22), 64 * (cell // 8) + rng.integers(46)
            image[y : y + 14, x : x + 14] = rng.integers(150, 256, 3)
            lines.append(f"0 {(x + 7) / 320} {(y + 7) / 128} {14 / 320} {14 / 128}\n")
        (root / split).mkdir(exist_ok=True)
        cv2.imwrite(str(root / split / f"{number}.png"), image)
        (root / split / f"{number}.txt").write_text("".join(lines))
    return root


def make_options(data):
    return {
        "data": data,
        "recipe": "finetune",
        "batch_size": 6,
        "overrides": {"eval_interval": 20, "warmup_epochs": 3, "no_aug_epochs": 0},
    }


def test_tiling_is_selected_saved_and_applied_at_inference(
    small_objects, tmp_path, monkeypatch, capsys, log
):
    monkeypatch.chdir(tmp_path)
    exp, initial_paths = write_exp(tmp_path, "nowhere"), sorted(small_objects.rglob("*"))
    run = train(exp, epochs=20, **make_options(small_objects))
    assert sum(line.startswith("Scale: tiles of 64 px at 100%") for line in log) == 1
    assert sorted(small_objects.rglob("*")) == initial_paths
    assert torch.load(run.best)["eyolox"]["version"] == 3
    assert run.best_ap > 0.3
    for model in (run.best, eyolox.export(run.best)):
        assert eyolox.evaluate(model, small_objects)["AP"] == pytest.approx(run.best_ap, abs=0.003)
    assert eyolox.evaluate(run.best, small_objects, tile=False)["AP"] < 0.05

    def evaluate_ap(*flags):
        assert main(["eval", "-c", str(run.best), "--json", *map(str, flags)]) == 0
        return json.loads(capsys.readouterr().out)["AP"]

    assert evaluate_ap("-f", exp, "--data", small_objects) == pytest.approx(run.best_ap, abs=0.003)
    assert evaluate_ap("-f", exp, "--data", small_objects, "--no-tile") < 0.05
    command = ["eyolox", "eval", "-f", exp, "-c", run.best, "--data", small_objects, "-d", "2"]
    stdout = run_in_subprocess(tmp_path, [*command, "--json"]).stdout
    assert json.loads(stdout)["AP"] == pytest.approx(run.best_ap, abs=0.003)
    assert main(["predict", "-c", str(run.best), str(small_objects / "val/0.png"), "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["detections"]) >= 8


def test_tiled_run_resumes_exactly(small_objects, tmp_path, monkeypatch):
    exp = write_exp(tmp_path, "nowhere", INTERRUPT_METHODS)
    expected_run = train(exp, epochs=2, **make_options(small_objects))
    monkeypatch.setenv("FAIL_AT_STEP", "5")
    with pytest.raises(KeyboardInterrupt):
        train(exp, epochs=2, **make_options(small_objects))
    monkeypatch.delenv("FAIL_AT_STEP")
    assert_same_weights(
        eyolox.train(out=tmp_path / "small_2", resume=True).latest, expected_run.latest
    )


def test_resumed_run_keeps_its_scale_unless_tile_is_specified(small_objects, tmp_path):
    run = train(write_exp(tmp_path, "nowhere"), epochs=1, tile=False, **make_options(small_objects))
    entries = json.loads((run.folder / "settings.json").read_bytes())
    entries["settings"]["tile"] = None  # as if the dataset had not required tiles at first
    (run.folder / "settings.json").write_text(json.dumps(entries))
    for epochs, tile, expected in [(2, None, ()), (3, True, (1.0, 0.25))]:
        latest_checkpoint = read_checkpoint(
            eyolox.train(out=run.folder, resume=True, epochs=epochs, tile=tile).latest
        )
        assert (latest_checkpoint.input_size, latest_checkpoint.tile_scales) == ((64, 64), expected)


def test_paper_recipe_uses_tiles_only_on_request(small_objects, shapes, tmp_path):
    exp = write_exp(tmp_path, shapes)
    assert plan_run(data=small_objects, model=exp)[1].tile_scales == ()
    assert plan_run(data=small_objects, model=exp, tile=True)[1].tile_scales[0] == 1
    with pytest.raises(EyoloxError, match="--tile"):
        plan_run(model=write_exp(tmp_path, shapes, base_class=YOLOX_BASE), tile=True)


@pytest.mark.parametrize(
    ("width", "size", "is_tiled"), [(416, 416, False), (560, 576, False), (2000, 416, True)]
)
def test_check_reports_the_scale_that_train_selects(tmp_path, capsys, log, width, size, is_tiled):
    for number in range(3):
        cv2.imwrite(str(tmp_path / f"{number}.png"), np.full((100, width, 3), number, np.uint8))
        (tmp_path / f"{number}.txt").write_text(f"0 0.5 0.5 {16 / width} 0.2")
    assert main(["check", str(tmp_path), "--json"]) == 0
    reported_scale = json.loads(capsys.readouterr().out)["scale"]["nano and tiny"]
    _, exp = plan_run(data=tmp_path, model="yolox-nano")
    assert f"Scale: {reported_scale['reason']}" in log
    assert (exp.input_size, exp.test_size, bool(exp.tile_scales)) == (
        (size, size),
        (size, size),
        is_tiled,
    )
    assert (reported_scale["size_hw"], reported_scale["tile_scales"]) == (
        [size, size],
        list(exp.tile_scales),
    )


def test_test_size_defaults_to_the_specified_input_size(shapes):
    assert plan_run(data=shapes, overrides={"input_size": (96, 128)})[1].test_size == (96, 128)
