"""`eyolox eval` and `eyolox.evaluate`."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest
from pycocotools.coco import COCO

import eyolox
from examples.shapes import write_shapes
from eyolox import EyoloxError
from eyolox.checkpoints.checkpoint import make_checkpoint_metadata
from eyolox.cli.main import main
from eyolox.data.splits import reorder_classes
from eyolox.errors import CheckpointError, OptionError
from eyolox.evaluation.checkpoint_selection import select_checkpoint
from eyolox.upstream.checkpoints import write_checkpoint
from tests.evaluation.support import make_split
from tests.inference import color_detector
from tests.inference.support import SMALL_ARCHITECTURE, build_random_network
from tests.training.support import train_small_model, write_exp

SHAPE_NAMES = ("disc", "square", "triangle")
CUSTOM_EVALUATOR = """
    def get_evaluator(self, *args):
        from types import SimpleNamespace
        dataloader = super().get_evaluator(*args).dataloader
        return SimpleNamespace(dataloader=dataloader, evaluate=lambda *_: (0.25, 0.5, "custom"))
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def official_checkpoint(tmp_path, monkeypatch):
    """An empty file as the cached yolox-nano. The error of loading it names its path."""
    monkeypatch.setenv("EYOLOX_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "cache/weights/yolox_nano.pth"
    path.parent.mkdir(parents=True)
    path.touch()
    return path


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Random weights for the model of `write_exp`, with the classes of `shapes`."""
    path = tmp_path_factory.mktemp("weights") / "small.pth"
    metadata = make_checkpoint_metadata(SMALL_ARCHITECTURE, SHAPE_NAMES, (64, 64))
    write_checkpoint({"model": build_random_network().state_dict(), "eyolox": metadata}, [path])
    return path


def run_eval(capsys, *arguments):
    """Return the metrics and the log."""
    status = main(["eval", "--json", *map(str, arguments)])
    stdout, stderr = capsys.readouterr()
    assert status == 0, stderr
    return json.loads(stdout), stderr


def write_run(directory, checkpoint, name):
    directory.mkdir(parents=True)
    (directory / "settings.json").write_text(json.dumps({"name": name}))
    return Path(shutil.copy(checkpoint, directory / "best_ckpt.pth"))


def test_yolox_nano_has_its_known_ap_on_both_evaluators(shared_directory, capsys):
    model = ["-n", "yolox-nano", "-c", shared_directory / "data/weights/yolox_nano.pth"]
    data = shared_directory / "data/coco206"
    metrics, _ = run_eval(capsys, *model, "--fuse", "data_dir", data)
    assert (metrics["AP"], metrics["AP50"]) == pytest.approx((0.284, 0.446), abs=0.001)
    assert run_eval(capsys, *model, "--data", data)[0]["AP"] == pytest.approx(0.284, abs=0.003)


def test_eval_uses_the_held_out_images_and_writes_its_report(shapes, tmp_path, capsys):
    data = shutil.copytree(shapes, tmp_path / "data", ignore=shutil.ignore_patterns("*val*"))
    label_file = data / "annotations/instances_train2017.json"
    text = label_file.read_text()
    for old_name, new_name in zip(SHAPE_NAMES, ("=1+1", "$\\\\frac$", "三角"), strict=True):
        text = text.replace(old_name, new_name)
    label_file.write_text(text, "utf-8")
    original_files = sorted(data.rglob("*"))
    run = train_small_model(data, tmp_path / "run", epochs=1)
    held_out = (run.folder / "validation_images.txt").read_text().split()
    assert 0 < len(held_out) < 6

    flags = ["-c", run.best, "--data", data, "--conf", "0.00001", "--out", "report"]
    metrics, _ = run_eval(capsys, *flags, "--save-json", "results.json")
    assert metrics["images"] == len(held_out)
    assert {"AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100"} < metrics.keys()
    assert run_eval(capsys, *flags, "--split", "train")[0]["images"] == 12 - len(held_out)
    assert metrics["AP_interval"][0] <= metrics["AP"] <= metrics["AP_interval"][1]
    assert eyolox.evaluate(run.best, data, conf=0.00001).as_dict() == metrics
    other_data = write_shapes(
        tmp_path / "other", {"train": 12}, size_px=96, seed=1
    )  # same file names
    other_labels = other_data / "annotations" / label_file.name
    other_labels.write_text(other_labels.read_text().replace("disc", "=1+1"))
    assert eyolox.evaluate(run.best, other_data)["images"] == 12
    results = COCO(label_file).loadRes("results.json").anns.values()
    assert {result["image_id"] for result in results} == {int(name[-8:-4]) for name in held_out}
    assert sorted(data.rglob("*")) == original_files

    for directory in ("report", "report_2"):
        file_names = {path.name for path in (tmp_path / directory).iterdir()}
        assert file_names > {
            "precision_recall.png",
            "confusion_matrix.png",
            "worst_images.jpg",
            "thresholds.png",
        }
    with open("report/confusion_matrix.csv", encoding="utf-8-sig") as file:
        assert next(csv.reader(file))[1:] == ["'=1+1", "$\\frac$", "三角", "background"]


def test_weights_precedence_is_checkpoint_then_newest_run_then_official(checkpoint, log):
    run_directory = Path("YOLOX_outputs/yolox_nano")
    assert select_checkpoint(None, run_directory, "YOLOX_nano") == "yolox-nano"
    assert "yolox-nano" in log[-1]
    for model_name in ("eyolox-nano", None):
        with pytest.raises(CheckpointError, match=r"best_ckpt\.pth"):
            select_checkpoint(None, run_directory, model_name)
    write_run(run_directory, checkpoint, "yolox_nano")
    newest_run = write_run(Path("YOLOX_outputs/yolox_nano_2"), checkpoint, "yolox_nano")
    assert select_checkpoint(None, run_directory, "yolox-nano") == str(newest_run)
    assert str(newest_run) in log[-1]
    assert select_checkpoint("a.pth", run_directory, "yolox-nano") == "a.pth" and "a.pth" in log[-1]


@pytest.mark.parametrize("flags", [[], ["nmsthre", "0.5"], ["-d", "2"]], ids=str)
def test_both_evaluators_select_the_same_weights(
    shapes, official_checkpoint, flags, capsys, monkeypatch
):
    # test_processes.py covers evaluation in subprocesses.
    monkeypatch.setattr("eyolox.evaluation.exp_evaluation.run_in_processes", lambda job, _: job())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # restored after `--device cpu` has set it
    command = ["eval", "-n", "yolox-nano", "--data", str(shapes), "--device", "cpu", *flags]

    def get_error(*extra_flags):
        assert main([*command, *extra_flags]) == 1
        return capsys.readouterr().err.splitlines()[-1]

    assert str(official_checkpoint) in get_error()
    for name, extra_flags in (
        ("yolox_nano", []),
        (f"yolox_nano_{shapes.name}", []),  # as `train -n yolox-nano --data` names it
        ("custom", ["-expn", "custom"]),
    ):
        best_path = write_run(Path("YOLOX_outputs", name), official_checkpoint, name)
        assert str(best_path) in get_error(*extra_flags)


def test_model_argument_supplies_only_layers(shapes, official_checkpoint):
    write_run(Path("YOLOX_outputs/yolox_nano"), official_checkpoint, "yolox_nano")
    with pytest.raises(EyoloxError, match=re.escape(str(official_checkpoint))):
        eyolox.evaluate(None, shapes, model="yolox-nano")


def test_tiled_evaluation_finds_the_run_of_an_exp_file(shapes, tmp_path):
    Path("empty").touch()
    best_path = write_run(tmp_path / "small", "empty", "small")
    with pytest.raises(EyoloxError, match=re.escape(str(best_path))):
        eyolox.evaluate(data=shapes, exp_file=write_exp(tmp_path, shapes), tile=True)


@pytest.mark.parametrize("flags", [[], ["nmsthre", "0.5"]], ids=str)
def test_both_evaluators_accept_a_gpu_index(shapes, checkpoint, flags, capsys):
    command = ["eval", "-n", "eyolox-s", "-c", str(checkpoint), "--data", str(shapes), *flags]
    assert main([*command, "--device", "99"]) == 1
    assert "cuda:99" in capsys.readouterr().err


def test_python_and_command_agree_on_the_exp_evaluator(shapes, checkpoint, tmp_path, capsys):
    exp_file = write_exp(tmp_path, shapes)
    options = {"overrides": {"nmsthre": 0.1}, "batch_size": 2, "device": "cpu"}
    result = eyolox.evaluate(checkpoint, exp_file=exp_file, save_json="python.json", **options)
    flags = ["-c", checkpoint, "-f", exp_file, "-b", 2, "--save-json", "command.json"]
    assert result.as_dict() == run_eval(capsys, *flags, "nmsthre", 0.1)[0]
    assert Path("python.json").read_text() == Path("command.json").read_text()
    default_result = eyolox.evaluate(checkpoint, exp_file=exp_file, device="cpu")
    assert 0 < sum(map(len, result.predictions)) < sum(map(len, default_result.predictions))

    # Upstream times every batch but the last, and the default batch holds all 5 images.
    assert float(re.search(r"forward time: (\S+) ms", str(result))[1]) > 0
    assert str(default_result).startswith(default_result.coco.format_summary(per_class=False))


def test_custom_evaluator_result_has_the_same_interface(shapes, checkpoint, tmp_path):
    exp_file = write_exp(tmp_path, shapes, CUSTOM_EVALUATOR)
    result = eyolox.evaluate(checkpoint, exp_file=exp_file, out="report")
    assert (result["AP"], str(result)) == (0.25, "custom")
    assert json.loads(Path("report/metrics.json").read_text()) == {"AP": 0.25, "AP50": 0.5}
    with pytest.raises(OptionError):
        result.save_results("results.json")


def test_only_the_command_is_a_job_under_a_launcher(shapes, color_export, monkeypatch, capsys):
    command = ["eval", "-c", str(color_export), "--data", str(shapes), "--names", "disc,square"]
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    assert main(command) == 1 and "SLURM_STEP_NUM_TASKS" in capsys.readouterr().err
    for name, value in {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    assert main(command) == 1
    eyolox.evaluate(color_export, shapes, names=["disc", "square"], out="report")
    assert json.loads(Path("report/metrics.json").read_text())["images"] == 5


def test_fuse_is_accepted_and_logged_on_detector(shapes, color_export, log):
    report = eyolox.evaluate(color_export, shapes, names=["disc", "square"], fuse=True, devices=1)
    assert report["images"] == 5 and sum("--fuse" in message for message in log) == 1


@pytest.mark.parametrize(
    ("path", "options", "option_name"),
    [
        ("a.pth", {"batch_size": 4}, "-b"),
        ("a.pth", {"seed": 0}, "--seed"),
        ("a.pth", {"overrides": {"nmsthre": 0.5}, "model": color_detector.__file__}, "exp_file="),
        ("a.pth", {"device": [0, 1]}, "model_name="),
        ("a.pth", {"exp_file": "exp.py", "precision": "fp32"}, "precision="),
        ("a.pth", {"model_name": "yolox-s", "tile": True, "legacy": True}, "--legacy"),
        ("a.onnx", {"model_name": "yolox-s", "devices": 2}, "export"),
    ],
)
def test_unsupported_options_are_rejected(shapes, path, options, option_name):
    with pytest.raises(OptionError, match=option_name):
        eyolox.evaluate(path, shapes, **options)


def test_classes_are_matched_by_name(log):
    split = make_split([[[0, 0, 9, 9, 0], [0, 0, 9, 9, 1]]])
    assert reorder_classes(split, ("fox", "Dog", "cat")).class_ids.tolist() == [2, 1]
    assert reorder_classes(split, ("0", "1")).classes == ("cat", "dog")
    assert reorder_classes(split, ("dog",)).classes == ("dog", "cat")
    assert "score 0: cat" in log[-1].replace("'", "")
    with pytest.raises(EyoloxError, match="none of the classes"):
        reorder_classes(split, ("fox", "owl"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-n", "yolox-nano", "--speed"], "datasets/COCO/annotations/instances_val2017.json"),
        (["-n", "eyolox-nano"], "no checkpoint at YOLOX_outputs/eyolox_nano/best_ckpt.pth"),
        (["-n", "yolox-nano", "--trt"], "trtexec"),
        (["-c", "a.pth"], "--data DIR"),
        (["--data", "."], "-c, -n or -f"),
    ],
)
def test_invalid_commands_exit_with_an_error_message(capsys, arguments, message):
    assert main(["eval", *arguments]) == 1
    assert message in capsys.readouterr().err
