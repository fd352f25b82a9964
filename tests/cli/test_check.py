import json
import os
import shutil
import subprocess
import sys

import numpy as np

from eyolox.cli.main import main
from eyolox.imaging.drawing import get_class_color
from eyolox.imaging.images import read_image
from tests.data.samples import make_annotation, make_coco, make_voc_xml, write_files


def write_two_splits(root):
    labels = {"train.json": make_coco("a.jpg", "b.jpg"), "val.json": make_coco("c.jpg")}
    write_files(root, {"a.jpg": None, "b.jpg": None, **labels})
    shutil.copy(root / "a.jpg", root / "c.jpg")
    return root


def test_report_is_printed_and_label_grid_is_saved(tmp_path, capsys):
    assert (
        main(
            [
                "check",
                str(write_two_splits(tmp_path / "set")),
                "--size",
                "32",
                "--out",
                str(tmp_path),
            ]
        )
        == 0
    )
    report = " ".join(capsys.readouterr().out.split())
    for expected in (
        "cat 2 1 dog 0 0",
        "train 4.8 4.8 4.8 100%",
        "Scale for nano and tiny: full images at 32 px",
        "in two splits",
    ):
        assert expected in report
    left_edge = read_image(tmp_path / "labels.jpg")[40:90, 4 + 24].mean(axis=0)
    assert np.argmax(left_edge) == np.argmax(get_class_color(0)) and np.ptp(left_edge) > 50


def test_json_lists_every_problem(tmp_path, capsys):
    write_files(
        write_two_splits(tmp_path), {"b.jpg": b"", "val.json": make_coco("c.jpg", "gone.jpg")}
    )
    assert main(["check", str(tmp_path), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["classes"] == ["cat", "dog"]
    assert [(s["images"], s["boxes"]) for s in report["splits"].values()] == [(1, 1), (1, 1)]
    *problems, rare_class_warning, leak_warning = report["problems"]
    assert [problem["severity"] for problem in problems] == ["error", "error", "warning"]
    assert rare_class_warning["cause"].endswith("almost no boxes to train on: dog (0)")
    assert leak_warning["cause"].endswith("c.jpg") and report["near_copies"] == {"val": 1}
    assert report["files"]["images"]["used"] == {"train": 1, "val": 1}


def test_nothing_is_written_inside_dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(write_two_splits(tmp_path))
    initial_paths = sorted(tmp_path.rglob("*"))
    assert main(["check", "."]) == 0
    assert sorted(tmp_path.rglob("*")) == initial_paths


def test_check_runs_without_torch_on_ascii_terminal(tmp_path):
    code = "import sys; from eyolox.cli.main import main; main(); assert 'torch' not in sys.modules"
    command = [
        sys.executable,
        "-c",
        code,
        "check",
        write_two_splits(tmp_path / "猫"),
        "--out",
        tmp_path,
    ]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert rb"\u732b" in output


def test_rare_classes_are_reported(tmp_path, capsys):
    frequent_objects = [("black-bishop", x, 10, x + 40, 40) for x in range(100)]
    labels = {
        "train/a.xml": make_voc_xml(objects=[*frequent_objects, ("bishop", 1, 1, 9, 9)]),
        "val/b.xml": make_voc_xml("b.jpg", frequent_objects),
    }
    write_files(tmp_path, {"train/a.jpg": None, "val/b.jpg": None, **labels})
    assert main(["check", str(tmp_path), "--json"]) == 0
    reasons = [problem["cause"] for problem in json.loads(capsys.readouterr().out)["problems"]]
    assert [reason.rpartition(": ")[2] for reason in reasons] == ["bishop (1)", "bishop"]


def test_every_box_is_used_ignored_or_dropped(tmp_path, capsys):
    labels = make_coco("a.jpg")
    labels["annotations"] += make_annotation(ignore=1), make_annotation()
    write_files(tmp_path, {"a.jpg": None, "train.json": labels})
    assert main(["check", str(tmp_path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    counts = {"boxes": 1, "ignored": 1, "dropped": 1, "per_class": {"cat": 1, "dog": 0}}
    assert report["splits"]["train"] == {"images": 1, **counts}
    reasons = {"ignored": {"marked ignore": 1}, "dropped": {"identical to another box": 1}}
    assert report["boxes"]["train"] == {"read": 3, "used": 1, "difficult": 0, **reasons}
    assert main(["check", str(tmp_path), "--out", str(tmp_path / "out")]) == 0
    expected = "3 read, 1 used, 1 ignored (1 marked ignore), 1 dropped (1 identical to another box)"
    assert expected in capsys.readouterr().out


def test_masks_exported_as_crowds_are_rejected(tmp_path, capsys):
    labels = make_coco("a.jpg") | {"annotations": [make_annotation(iscrowd=1)]}
    write_files(tmp_path, {"a.jpg": None, "train.json": labels})
    assert main(["check", str(tmp_path), "--json"]) == 1
    assert "set iscrowd to 0" in json.loads(capsys.readouterr().out)["problems"][0]["cause"]
