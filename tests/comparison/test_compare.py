import csv
import re
from pathlib import Path

import pytest
from torchvision.ops import distance_box_iou_loss

import eyolox
from eyolox import EyoloxError
from eyolox.checkpoints.checkpoint import read_checkpoint
from eyolox.checkpoints.model_spec import parse_model
from eyolox.cli.main import main
from eyolox.comparison import measurement, paper
from eyolox.comparison.runner import train_entries
from eyolox.comparison.tables import escape_markdown, format_latex
from eyolox.data.fingerprints import SplitFingerprints
from eyolox.data.load import load_dataset
from eyolox.errors import OptionError
from eyolox.exp.source_digest import compute_source_digest
from eyolox.resource_limits import describe_cpu
from eyolox.training.metadata import read_metadata
from tests.data.scenes import make_scene, write_images
from tests.evaluation.support import make_split
from tests.training.support import (
    CHECKOUT,
    YOLOX_BASE,
    read_result_rows,
    save_yolox,
    train_small_model,
    write_exp,
)
from tests.training.test_runs import INTERRUPT_METHODS


def read_report(directory, name="report"):
    with (directory / f"{name}.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_comparison_resumes_where_it_stopped_and_reports(shapes, tmp_path, monkeypatch, capsys):
    out = tmp_path / "out"
    exps = [
        write_exp(tmp_path, shapes, base_class=YOLOX_BASE, name="a.py"),
        write_exp(tmp_path, shapes, INTERRUPT_METHODS),
    ]
    command = ["compare", *map(str, exps), "--data", str(shapes), "--out", str(out), "--seeds", "2"]
    command += ["-b", "6", "--cache", "max_epoch", "1"]
    monkeypatch.setenv("FAIL_AT_STEP", "1")
    assert main(command) == 130
    first_checkpoint = out / "runs/a/seed_0/latest_ckpt.pth"
    write_time = first_checkpoint.stat().st_mtime_ns
    with pytest.raises(EyoloxError, match="no finished run"):
        eyolox.compare([out / "runs/small"], out=tmp_path / "early")

    monkeypatch.delenv("FAIL_AT_STEP")
    assert main([*command[:-1], "2"]) == 1
    assert "Repeat the first command" in capsys.readouterr().err
    assert main(command) == 0
    captured_output = capsys.readouterr()
    assert "Resuming" in captured_output.err
    assert first_checkpoint.stat().st_mtime_ns == write_time
    assert captured_output.out.strip() in (out / "report.md").read_text("utf-8")
    rows = read_report(out)
    assert [(row["model"], row["seeds"], row["epochs"]) for row in rows] == [
        *(("a", "2", "1"), ("small", "2", "1"))
    ]
    assert all(float(row["fps"]) > 0 and row["AP_sd"] for row in rows)
    assert float(rows[1]["AP_delta_low"]) <= float(rows[1]["AP_delta"]) and not rows[0]["AP_delta"]
    assert {"ap_by_epoch.png", "detections.jpg", "report.tex"} < {p.name for p in out.iterdir()}
    assert [row["seed"] for row in read_report(out, "by_seed")] == [*"0101"]
    assert [*read_report(out, "by_class")[0]] == ["class", "boxes", "AP of a", "AP of small"]
    assert describe_cpu() in (out / "report.md").read_text("utf-8")
    assert "noise is unmeasured" not in captured_output.err

    eyolox.compare([out / "runs/small/seed_1"], out=tmp_path / "again")
    (row,) = read_report(tmp_path / "again")
    assert (row["params"], row["seeds"], row["AP_sd"]) == (rows[1]["params"], "1", "")
    assert not (tmp_path / "again/runs").exists()
    assert "noise is unmeasured" in (tmp_path / "again/report.md").read_text("utf-8")


def test_runs_with_different_settings_get_separate_rows(shapes, tmp_path):
    runs = [train_small_model(shapes, tmp_path / "run", epochs=1, accumulate=n) for n in (1, 2)]
    directories = [run.folder for run in runs]
    eyolox.compare(directories, out=tmp_path / "out")
    assert [row["seeds"] for row in read_report(tmp_path / "out")] == ["1", "1"]
    differences = (tmp_path / "out/report.md").read_text("utf-8").split("##")[1]
    assert re.findall(r"^\| (\S+) +\| (\d) +\| (\d)", differences, re.M) == [
        ("--accumulate", "1", "2")
    ]
    assert (
        main(["compare", str(directories[0]), "mistyped", "too", "--out", str(tmp_path / "x")]) == 1
    )


def test_models_are_evaluated_on_images_that_neither_trained_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, seeds in {"m1": range(12), "m2": range(6, 30)}.items():
        write_images(Path("all", name), map(make_scene, seeds), salt=name)
        train_small_model(f"all/{name}", name, epochs=1, batch_size=24)
    Path("m2/best_ckpt.pth").copy("copy.pth")
    eyolox.compare(["m1", "copy.pth"], data="all", out="out")
    assert [row["model"] for row in read_report(Path("out"))] == ["m1", "copy.pth"]
    trained_on = [
        read_checkpoint(f"{m}/best_ckpt.pth").fingerprints.trained_on for m in ("m1", "m2")
    ]
    images = load_dataset("all").split()
    is_trained = SplitFingerprints((), trained_on[0] + trained_on[1]).find_training_copies(
        images.paths
    )
    unseen_count = len(images) - is_trained.sum()
    assert 0 < unseen_count < 9 and f"on {unseen_count} images" in Path("out/report.md").read_text(
        "utf-8"
    )


def test_example_exp_trains_with_its_box_loss(shapes, tmp_path, monkeypatch):
    losses = []
    monkeypatch.setattr(
        "torchvision.ops.distance_box_iou_loss",
        lambda *boxes: losses.append(distance_box_iou_loss(*boxes)) or losses[-1],
    )
    run = train_small_model(
        shapes,
        tmp_path / "run",
        CHECKOUT / "examples/diou_loss.py",
        epochs=1,
        batch_size=12,
        recipe="finetune",
    )
    assert float(read_result_rows(run.folder)[0]["iou_loss"]) == pytest.approx(
        5 * losses[0].mean().item(), rel=1e-4
    )


def test_error_in_any_entry_is_raised_before_training(shapes, tmp_path, capsys):
    command = ["compare", "yolox-nano", "eyolox-q", "--data", str(shapes), "--pretrained", "none"]
    assert main([*command, "--out", str(tmp_path / "out")]) == 1
    assert "No model is called 'eyolox-q'" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("table", "rows", "best_ap"), [(1, 7, 0.414), (2, 4, 0.415), (3, 4, 0.422), (5, 2, 0.625)]
)
def test_reported_metrics_apply_only_to_the_paper_splits(table, rows, best_ap):
    images, classes = (4952, 20) if table == 5 else (5000, 80)
    paper_split, other_split = (
        make_split([[]] * n, list(map(str, range(classes)))) for n in (images, 206)
    )
    names = [paper.Path(file).stem for file in paper.list_table_files(table)]
    assert len(names) == rows
    assert max(
        paper.get_reported_metrics(name, paper_split)["AP"] for name in names
    ) == pytest.approx(best_ap)
    assert not any(paper.get_reported_metrics(name, other_split) for name in names)


def test_names_are_escaped_in_markdown():
    assert escape_markdown("my_exp | <b>_x_</b>") == r"my_exp \| \<b\>\_x\_\</b\>"


def test_names_are_escaped_in_latex():
    text = format_latex([{"Model": r"[a]_b & \input 5%", "ΔAP": "0.1 ± 0.2"}])
    assert r"{[}a]\_b \& \textbackslash{}input 5\%" in text and text.isascii()


def run_comparison(shapes, tmp_path, *entries, **options):
    tiny_options = {"size": 64, "epochs": 1, "batch_size": 12, "overrides": {"width": 0.125}}
    pretrained_path = save_yolox(tmp_path / "y.pth")
    eyolox.compare(
        entries,
        data=shapes,
        out=tmp_path / "out",
        pretrained=pretrained_path,
        **tiny_options,
        **options,
    )
    return [(row["start"], row["teacher_epochs"]) for row in read_report(tmp_path / "out")]


def test_entries_get_the_same_type_of_initial_weights(shapes, tmp_path):
    custom_exp_file = write_exp(
        tmp_path, shapes, "    def get_model(self): return super().get_model()"
    )
    assert (
        run_comparison(shapes, tmp_path, "eyolox-s", custom_exp_file)
        == [("backbone of y.pth", "0")] * 2
    )


def test_no_entry_freezes_stages_unless_all_can(shapes, tmp_path):
    rows = run_comparison(
        shapes, tmp_path, "eyolox-s", "yolox-s", backbone_only=False, teacher="none"
    )
    assert [start for start, _ in rows] == ["backbone of y.pth", "all of y.pth"]
    run_directories = (tmp_path / "out/runs").glob("*/seed_0")
    assert [read_metadata(d).exp_settings["freeze_fractions"] for d in run_directories] == [[]] * 2


def test_identical_teacher_is_trained_once(shapes, tmp_path, log):
    source = (CHECKOUT / "exps/eyolox_s.py").read_text() + "        self.cspd = False\n"
    (tmp_path / "no_cspd.py").write_text(source)
    rows = run_comparison(shapes, tmp_path, "eyolox-s", tmp_path / "no_cspd.py")
    assert rows == [("taught by fine-tuned y.pth", "1")] * 2
    assert sum("fine-tuning YOLOX as the teacher" in line for line in log) == 1


CUSTOM_LOSS_METHODS = """
    def get_model(self):
        import torch
        from comparison_helper import LOSS_TYPE
        class Activation(torch.nn.SiLU): ...
        model = super().get_model()
        model.head.iou_loss.loss_type = LOSS_TYPE
        model.backbone.backbone.stem.conv.act = Activation()
        return model
"""


def test_rows_share_trainer_and_padding_and_an_edited_exp_is_rejected(
    shapes, tmp_path, monkeypatch
):
    (helper_path := tmp_path / "comparison_helper.py").write_text("LOSS_TYPE = 'giou'")
    exps = [
        write_exp(tmp_path, shapes, name="standard.py"),
        write_exp(tmp_path, shapes, CUSTOM_LOSS_METHODS),
    ]
    options = {"data": shapes, "recipe": "finetune", "epochs": 1, "batch_size": 12, "size": 96}
    padding_modes, evaluate_split = [], measurement.evaluate_split

    def record_padding(detector, *args):
        padding_modes.append(detector.engine.supports_dynamic_shapes)
        return evaluate_split(detector, *args)

    monkeypatch.setattr(measurement, "evaluate_split", record_padding)
    eyolox.compare(exps, out=tmp_path / "out", **options)
    directories = sorted(tmp_path.glob("out/runs/*/seed_0"))
    assert [read_metadata(directory).fast for directory in directories] == [False, False]
    assert padding_modes == [False, False]
    assert [row["size"] for row in read_report(tmp_path / "out")] == ["96", "96"]  # the Exps' is 64

    digest = compute_source_digest(exps[1])
    helper_path.write_text("LOSS_TYPE = 'giou'  # a comment")
    assert compute_source_digest(exps[1]) == digest
    helper_path.write_text("LOSS_TYPE = 'iou'")
    for entries, flags in ((exps, options), (directories[:1], {})):
        with pytest.raises(OptionError, match="has changed since"):
            eyolox.compare(entries, out=tmp_path / "out", **flags)


@pytest.mark.parametrize(
    ("directory", "module"), [(".local/lib/site-packages", "library"), ("linked/lib", "turtle")]
)
def test_source_digest_ignores_installed_modules(tmp_path, monkeypatch, directory, module):
    (site_directory := tmp_path / directory).mkdir(parents=True)
    (exp_file := tmp_path / "exp.py").write_text(f"import {module}")
    monkeypatch.syspath_prepend(site_directory)
    digest = compute_source_digest(exp_file)
    (site_directory / f"{module}.py").write_text("version = 2")
    assert compute_source_digest(exp_file) == digest


@pytest.mark.parametrize(("recipe", "warning_count"), [("finetune", 1), ("paper", 0)])
def test_entries_with_equal_settings_are_reported(shapes, tmp_path, log, recipe, warning_count):
    models = [parse_model(path) for path in paper.list_table_files(3) if "table3_a" in path]
    train_entries(models, 0, tmp_path, {"data": shapes, "recipe": recipe, "pretrained": "none"})
    assert sum("have equal settings" in line for line in log) == warning_count
