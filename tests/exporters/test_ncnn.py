import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from yolox.data.data_augment import preproc

import eyolox
from eyolox import EyoloxError
from eyolox.errors import ExportError
from eyolox.imaging.images import read_image, write_image
from eyolox.inference.engines import onnx_operators
from eyolox.models import ARCHITECTURES
from tests.exporters import sensitive_model
from tests.exporters.support import find_documented_examples
from tests.inference.support import (
    RANDOM_MODEL_CLASSES,
    RANDOM_MODEL_SIZE,
    build_random_network,
    make_blob_image,
    save_random_checkpoint,
)

OUTPUT_FILES = ["yolox.bin", "yolox.param", "yolox.param.json"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Redirect temporary files here too, so that leftover ones are detected."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def list_files():
    return sorted(path.name for path in Path().iterdir())


def run_documented_example():
    (code,) = find_documented_examples("ncnn")
    exec(code, namespace := {})
    return SimpleNamespace(**namespace)


@pytest.mark.parametrize(
    ("name", "exchange"),
    [("yolox-s", "cheap"), ("eyolox-s", "cheap"), ("eyolox-nano", "expensive")],
)
def test_documented_ncnn_example_matches_the_network(
    name, exchange, tmp_path_factory, monkeypatch, capsys
):
    monkeypatch.setattr(onnx_operators, "QUERIES_PER_BLOCK", 20)  # split attention into blocks
    architecture = replace(ARCHITECTURES[name], width=0.125, exchange=exchange)
    checkpoint = save_random_checkpoint(
        tmp_path_factory.mktemp("model") / "model.pth", architecture
    )
    eyolox.export(checkpoint, "yolox.param")
    assert list_files() == OUTPUT_FILES
    write_image("photo.jpg", make_blob_image((150, 256)))
    example = run_documented_example()

    pixels, scale = preproc(read_image("photo.jpg"), RANDOM_MODEL_SIZE)
    rows = build_random_network(architecture)(torch.from_numpy(pixels)[None])[0].detach().numpy()
    boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]]) / scale
    scores = rows[:, 4:5] * rows[:, 5:]
    assert np.allclose(example.boxes, boxes, atol=0.05)
    assert np.allclose(example.scores, scores.max(1), atol=1e-3)
    expected_output = f"{RANDOM_MODEL_CLASSES[scores.max(0).argmax()]} {scores.max():.2f}"
    assert capsys.readouterr().out.startswith(expected_output)

    image = make_blob_image(RANDOM_MODEL_SIZE)  # so that both engines pad alike
    detectors = [eyolox.Detector(path, precision="fp32") for path in ("yolox.param", checkpoint)]
    for options in ({}, {"agnostic_nms": True, "max_detections": 3}, {"classes": 1}, {"conf": 1}):
        result, expected = (detect(image, **{"conf": 0.05} | options) for detect in detectors)
        assert len(expected) or options
        assert result.class_id.tolist() == expected.class_id.tolist()
        assert np.allclose(result.xyxy, expected.xyxy, atol=0.05)
        assert np.allclose(result.confidence, expected.confidence, atol=1e-3)
    Path("yolox.bin").write_bytes(Path("yolox.bin").read_bytes()[:1000])
    with pytest.raises(EyoloxError, match="is damaged"):
        eyolox.Detector("yolox.param")
    Path("yolox.param.json").unlink()
    with pytest.raises(EyoloxError, match=r"no yolox\.param\.json"):
        eyolox.Detector("yolox.param")


class FunctionLayer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + torch.compiler.is_exporting(), "differ"),
        (lambda x: x.cumprod(1) if x.max() > 0 else x, "cannot be exported"),
        (lambda x: x.isnan().float(), "ncnn cannot load"),
    ],
)
def test_failed_export_preserves_existing_files(tmp_path_factory, function, message):
    exp, checkpoint = sensitive_model.Exp(), tmp_path_factory.mktemp("model") / "model.pth"
    exp.model.sensitive_conv = nn.Sequential(exp.model.sensitive_conv, FunctionLayer(function))
    torch.save({"model": exp.model.state_dict()}, checkpoint)
    for name in OUTPUT_FILES:
        Path(name).write_text("7767517 earlier")
    with pytest.raises(ExportError, match=message):
        eyolox.export(checkpoint, "yolox.param", model=exp)
    assert [Path(name).read_text() for name in list_files()] == ["7767517 earlier"] * 3


def test_missing_pnnx_error_names_the_extra(random_checkpoint, monkeypatch):
    monkeypatch.setitem(sys.modules, "pnnx", None)
    with pytest.raises(EyoloxError, match=r"\.\[ncnn\]"):
        eyolox.export(random_checkpoint, "yolox.param")
    assert list_files() == []
