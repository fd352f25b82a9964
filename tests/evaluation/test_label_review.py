import csv
import json
from pathlib import Path

import numpy as np
import pytest

import eyolox
from eyolox.cli.main import main
from eyolox.data.load import load_dataset
from eyolox.data.metrics.label_errors import find_suspects
from eyolox.imaging.images import read_image, write_image
from tests.data.samples import write_file
from tests.inference.support import COLOR_CLASSES, make_scene

RED_BOX, GREEN_BOX = (16, 32, 56, 72), (80, 8, 120, 48)
RED, GREEN = COLOR_CLASSES
LABELS_BY_NAME = {
    "correct": [(RED, RED_BOX), (GREEN, GREEN_BOX)],
    "wrong_class": [(GREEN, RED_BOX), (GREEN, GREEN_BOX)],
    "missing_box": [(GREEN, GREEN_BOX)],
    "misplaced_box": [(RED, (30, 44, 70, 84)), (GREEN, GREEN_BOX)],
    "box_on_nothing": [(RED, RED_BOX), (GREEN, GREEN_BOX), (RED, (80, 64, 110, 90))],
    "other_class": [(RED, RED_BOX), (GREEN, GREEN_BOX), ("=unknown", (80, 64, 110, 90))],
}


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, labels in LABELS_BY_NAME.items():
        write_scene(Path(f"set/{name}.png"), labels)
    return "set"


def test_each_kind_of_error_is_found_once_with_its_fix(data, color_export):
    rows = eyolox.find_label_errors(data, color_export)
    assert [row["kind"] for row in rows] == [Path(row["image"]).stem for row in rows]
    rows_by_kind = {row["kind"]: row for row in rows}
    assert len(rows_by_kind) == len(rows) == 4
    assert [row["score"] for row in rows] == sorted((row["score"] for row in rows), reverse=True)
    spurious_row = rows_by_kind.pop("box_on_nothing")
    assert (spurious_row["x1"], spurious_row["suggested_x1"]) == (80, None)
    for row in rows_by_kind.values():
        corners = [row[f"suggested_{name}"] for name in ("x1", "y1", "x2", "y2")]
        assert row["suggested_class"] == RED and corners == pytest.approx(RED_BOX, abs=2)
    assert not Path("YOLOX_outputs").exists()


def test_command_writes_the_table_and_the_crops(data, color_export, capsys):
    assert main(["check", data, "-c", "absent.onnx", "--json", "--out", "out"]) == 1
    assert main(["check", data, "--names", "a,b"]) == 1 and not Path("out").exists()
    assert main(["check", data, "-c", str(color_export), "--json", "--out", "out"]) == 0
    suspects = json.loads(capsys.readouterr().out)["suspects"]
    with open("out/suspects.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [*rows[0]][:3] == ["image", "kind", "score"] and len(rows) == 4
    assert [row["fix"] for row in rows] == [suspect["fix"] for suspect in suspects]
    assert min(read_image("out/suspects.jpg").shape[:2]) > 500


def test_rotated_view_exposes_memorized_errors_unless_it_fails_on_the_class(shapes):
    split = load_dataset(shapes).split("train")
    memorized = [np.insert(split.get_label_rows(i), 4, 0.8, 1) for i in range(len(split))]
    assert find_suspects(split, memorized, memorized) == []
    rotated = [rows.copy() for rows in memorized]
    rotated[2][0, 5] = class_id = (memorized[2][0, 5] + 1) % len(split.classes)
    rotated[5] = rotated[5][1:]
    suspects = {suspect.kind: suspect for suspect in find_suspects(split, memorized, rotated)}
    assert {kind: suspect.image_index for kind, suspect in suspects.items()} == {
        "wrong_class": 2,
        "box_on_nothing": 5,
    }
    assert suspects["wrong_class"].detection[5] == class_id
    for rows in (rotated := [rows.copy() for rows in memorized]):  # as with the digits 6 and 9
        rows[:, 5] = (rows[:, 5] + 1) % len(split.classes)
    assert find_suspects(split, memorized, rotated) == []


def write_scene(path, labels):
    write_image(path, make_scene((96, 128), RED_BOX, GREEN_BOX))
    shapes = [{"label": label, "points": [box[:2], box[2:]]} for label, box in labels]
    write_file(path.with_suffix(".json"), {"shapes": shapes, "imagePath": path.name})


@pytest.mark.parametrize(
    ("labels", "expected_rows"),
    [
        ([(GREEN, RED_BOX), (GREEN, GREEN_BOX)], [("wrong_class", RED)]),
        ([(GREEN, GREEN_BOX)], []),
        ([(GREEN, GREEN_BOX), ("ruby", RED_BOX)], []),
    ],
)
def test_class_that_only_the_model_has_is_suggested_but_never_missing(
    labels, expected_rows, color_export, tmp_path, log
):
    write_scene(tmp_path / "a.png", labels)
    rows = eyolox.find_label_errors(tmp_path, color_export)
    assert [(row["kind"], row["suggested_class"]) for row in rows] == expected_rows
    assert any(line.endswith(f"the data lacks: {RED}") for line in log)


def test_unknown_classes_hide_no_missing_box_and_stop_no_other_split(color_export, tmp_path, log):
    write_scene(tmp_path / "train/a.png", [(RED, RED_BOX), (GREEN, GREEN_BOX)])
    write_scene(tmp_path / "train/b.png", [("tank", (0, 0, 128, 96))])
    write_scene(tmp_path / "val/c.png", [("tank", RED_BOX)])
    rows = eyolox.find_label_errors(tmp_path, color_export)
    assert [row["kind"] for row in rows] == ["missing_box"] * 2
    assert rows[1]["score"] > 0.5  # the first suspect of an image does not discount the second
    assert any("val split is skipped" in line for line in log)
