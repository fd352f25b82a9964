import math
import shutil
import sys
from dataclasses import replace

import pytest

import eyolox
from eyolox import Detector, EyoloxError
from eyolox.checkpoints.checkpoint import make_checkpoint_metadata
from eyolox.cli.main import main
from eyolox.data.fingerprints import SplitFingerprints
from eyolox.data.load import load_dataset
from eyolox.errors import ExportError, OptionError
from eyolox.exporters import api, int8, sensitivity
from eyolox.exporters.int8_data import split_calibration_data
from eyolox.imaging.images import write_image
from eyolox.inference.engines import detector_export
from eyolox.inference.metadata import ModelInfo
from eyolox.upstream.checkpoints import write_checkpoint
from tests.exporters import sensitive_model
from tests.inference.support import (
    RANDOM_MODEL_CLASSES,
    RANDOM_MODEL_SIZE,
    make_blob_image,
    make_scene,
)


def write_split(root, name, samples, classes):
    """Write `samples`, each an image and its rows of class and xyxy, in YOLO format."""
    (root / name / "labels").mkdir(parents=True)
    (root / "classes.txt").write_text("\n".join(classes), "utf-8")
    for index, (image, rows) in enumerate(samples):
        write_image(root / name / "images" / f"{index}.png", image)
        height, width = image.shape[:2]
        lines = [
            f"{label} {(x1 + x2) / 2 / width} {(y1 + y2) / 2 / height} "
            f"{(x2 - x1) / width} {(y2 - y1) / height}\n"
            for label, x1, y1, x2, y2 in rows
        ]
        (root / name / "labels" / f"{index}.txt").write_text("".join(lines))


def write_cells(root, shift=0, **counts):
    """Write images with one red cell each, whose labels are offset by `shift` pixels."""
    for row, (name, count) in enumerate(counts.items()):
        boxes = [[16 * (i % 6), 32 * row + 16 * (i // 6)] * 2 for i in range(count)]
        boxes = [[x, y, x + 16, y + 16] for x, y, *_ in boxes]
        samples = [(make_scene((128, 128), box), [[0, *(v + shift for v in box)]]) for box in boxes]
        write_split(root, name, samples, ["red"])
    return root


@pytest.fixture(scope="module")
def cached_exporter():
    """Return `export_detector`, but run only once, since all tests export the same model."""
    graphs = []

    def export_detector(*args):
        graphs[:] = graphs or [detector_export.export_detector(*args)]
        return graphs[0]

    return export_detector


@pytest.fixture
def export_and_evaluate(tmp_path, cached_exporter, monkeypatch):
    """Return a function that exports to `out/model.xml`, and returns that file's AP."""
    monkeypatch.setattr(api, "export_detector", cached_exporter)
    metadata = make_checkpoint_metadata(None, ["red"], sensitive_model.Exp.test_size)
    checkpoint, data = tmp_path / "fragile.pth", write_cells(tmp_path / "data", train=3, val=3)
    write_checkpoint(
        {"model": sensitive_model.QuantizationSensitiveModel().state_dict(), "eyolox": metadata},
        [checkpoint],
    )

    def run_export(out="model.xml", **options):
        options = {"model": sensitive_model.Exp(), "int8": True, "data": data} | options
        output_path = eyolox.export(checkpoint, tmp_path / "out" / out, **options)
        return eyolox.evaluate(output_path, data).as_dict()["AP"]

    return run_export


def mock_speedup(monkeypatch, speedup):
    monkeypatch.setattr(int8, "_measure_speedup", lambda *_: (speedup, "fp32"))


def count_int8_tensors(path):
    return path.read_text("utf-8").count('element_type="i8"')


def test_sensitive_layer_stays_in_floating_point(export_and_evaluate, tmp_path, monkeypatch):
    mock_speedup(monkeypatch, 1.1)
    assert export_and_evaluate() == pytest.approx(1)
    assert count_int8_tensors(tmp_path / "out/model.xml") == 1


def test_ap_drop_above_max_drop_is_rejected(export_and_evaluate, tmp_path, monkeypatch):
    monkeypatch.setattr(sensitivity, "ERROR_BUDGETS", (math.inf,))
    (tmp_path / "out").mkdir()
    (existing_file := tmp_path / "out/model.xml").write_bytes(
        earlier_export := b'<?xml version="1.0"?>\n<net name="a">'
    )
    for options in ({}, {"max_drop": 0.5}):
        with pytest.raises(ExportError, match=r"model.xml was not written: INT8 loses 1.0000 AP"):
            export_and_evaluate(**options)
    assert list(existing_file.parent.iterdir()) == [existing_file]
    assert existing_file.read_bytes() == earlier_export
    assert export_and_evaluate(max_drop=1) == 0


def test_retry_keeps_more_layers_in_floating_point(export_and_evaluate, monkeypatch, log):
    monkeypatch.setattr(sensitivity, "ERROR_BUDGETS", (math.inf, 0.01))
    assert export_and_evaluate(max_drop=0.01) == pytest.approx(1)
    assert [line[:9] for line in log if "in INT8" in line] == ["AP 0.0000", "AP 1.0000"]


def test_slower_model_is_rejected_without_max_drop(export_and_evaluate, tmp_path, monkeypatch):
    mock_speedup(monkeypatch, 0.9)
    with pytest.raises(ExportError, match=r"0.90× the speed of fp32.*--max-drop"):
        export_and_evaluate()
    assert not (tmp_path / "out").exists()
    assert export_and_evaluate(max_drop=0.01) == pytest.approx(1)


def test_dataset_with_zero_float_ap_is_rejected(export_and_evaluate, tmp_path):
    with pytest.raises(ExportError, match="too low"):
        export_and_evaluate(data=write_cells(tmp_path / "wrong", shift=16, train=2, val=2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "model.onnx"}, "--format openvino"),
        ({"raw": True}, "Omit --raw"),
        ({"data": None}, "Add --data"),
        ({"int8": False}, "Add --int8"),
        ({"max_drop": math.nan}, "from 0 to 1"),
    ],
)
def test_invalid_options_are_rejected(export_and_evaluate, options, message):
    with pytest.raises(OptionError, match=message):
        export_and_evaluate(**options)


def test_missing_nncf_error_names_the_extra(export_and_evaluate, monkeypatch):
    monkeypatch.setitem(sys.modules, "nncf", None)
    with pytest.raises(EyoloxError, match=r"\[int8\]"):
        export_and_evaluate()


@pytest.mark.parametrize(
    ("counts", "held_out", "expected"),
    [
        ({"train": 4, "val": 3, "test": 2}, 0, (4, 3)),
        ({"val": 10}, 0, (3, 7)),  # two groups, one of which is a pair of shifted copies
        ({"train": 10}, 3, (7, 3)),
        ({"train": 5, "test": 4}, 2, (3, 2)),
    ],
)
def test_calibration_and_evaluation_images_are_disjoint(tmp_path, counts, held_out, expected):
    data = load_dataset(write_cells(tmp_path, **counts))
    split = replace(data.splits[next(iter(counts))], is_held_out=True)
    entries = SplitFingerprints().with_images(split, split).held_out[:held_out]
    info = ModelInfo(("red",), (128, 128), 0, 0, entries)
    calibration, evaluation = split_calibration_data(data, info)
    assert (len(calibration), len(evaluation)) == expected
    assert set(calibration).isdisjoint(evaluation.images)


def test_dataset_of_duplicates_is_rejected(tmp_path):
    data = write_cells(tmp_path / "one", train=1)
    for file in ("images/0.png", "labels/0.txt"):
        shutil.copy(data / "train" / file, data / "train" / file.replace("0", "1"))
    with pytest.raises(EyoloxError, match="too few images"):
        split_calibration_data(load_dataset(data), ModelInfo(("red",), (128, 128), 0, 0))


def test_command_quantizes_eyolox_and_logs_the_same_ap_as_eval(
    random_checkpoint, tmp_path, capsys, log
):
    checkpoint, data = shutil.copy(random_checkpoint, tmp_path), tmp_path / "data"
    detector = Detector(checkpoint, device="cpu", max_detections=5)
    for name, seeds in {"train": range(3), "val": range(3, 6)}.items():
        images = [make_blob_image(RANDOM_MODEL_SIZE, seed) for seed in seeds]
        labels = [[[row[3], *row[0].tolist()] for row in detector(image)] for image in images]
        write_split(data, name, zip(images, labels, strict=True), RANDOM_MODEL_CLASSES)
    flags = ["--int8", "--data", str(data), "--max-drop", "1", "--dynamic"]
    assert main(["export", "-c", checkpoint, *flags]) == 0
    output_path = tmp_path / "random.xml"
    assert capsys.readouterr().out == f"Wrote {output_path}.\n"
    float_ap, int8_ap = (float(line.split()[1]) for line in log if line.startswith("AP "))
    for model, reported_ap in ((checkpoint, float_ap), (output_path, int8_ap)):
        actual = eyolox.evaluate(model, data, device="cpu").as_dict()["AP"]
        assert actual == pytest.approx(reported_ap, abs=1e-4)
    assert int8_ap > float_ap / 2 and count_int8_tensors(output_path) > 50
    assert Detector(output_path).class_names == RANDOM_MODEL_CLASSES
