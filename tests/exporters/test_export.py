import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import eyolox
from eyolox import Detector
from eyolox.cli.main import main
from eyolox.data.fingerprints import SplitFingerprints, hash_legacy_key
from eyolox.errors import CheckpointError, ExportError, OptionError
from eyolox.exporters.output_path import SUFFIXES, claim_output_path
from eyolox.imaging.images import write_image
from eyolox.inference.engines import onnx_export
from eyolox.inference.engines.onnx_operators import QUERIES_PER_BLOCK
from eyolox.inference.engines.telemetry import import_without_telemetry
from eyolox.models.attention import FocusAttention
from eyolox.upstream.exp_file import load_exp_file
from tests.exporters.support import ROOT, find_documented_examples, get_max_rank, run_onnxruntime
from tests.inference import color_detector
from tests.inference.fixtures import FINGERPRINTS
from tests.inference.support import (
    COLOR_CLASSES,
    RANDOM_MODEL_CLASSES,
    RANDOM_MODEL_SIZE,
    TEST_ARCHITECTURES,
    assert_same_rows,
    build_random_network,
    detect_with_upstream,
    make_blob_image,
    make_scene,
    save_random_checkpoint,
    to_rows,
)


@pytest.fixture(scope="module")
def export_directory(random_checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    for name in ("model.onnx", "model.xml"):
        flags = ["--out", str(directory / name), "--conf", "0.2", "--nms", "0.3"]
        assert main(["export", "-c", str(random_checkpoint), *flags]) == 0
    assert {path.name for path in directory.iterdir()} == {"model.bin", "model.onnx", "model.xml"}
    return directory


def test_onnx_has_standard_operators_and_one_input(export_directory):
    model, image = onnx.load(export_directory / "model.onnx"), make_blob_image(RANDOM_MODEL_SIZE)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    (images,) = model.graph.input
    input_shape = [axis.dim_value for axis in images.type.tensor_type.shape.dim]
    assert input_shape == [1, *RANDOM_MODEL_SIZE, 3]
    outputs = run_onnxruntime(export_directory / "model.onnx", {"images": image[None]})
    assert_same_rows(
        np.column_stack(outputs[:3]), detect_with_upstream(build_random_network(), image, 0.2, 0.3)
    )


@pytest.mark.parametrize("name", ["model.onnx", "model.xml"])
def test_export_matches_checkpoint_at_other_thresholds(export_directory, random_checkpoint, name):
    options = {
        "conf": 0.01,
        "nms": 0.65,
        "max_detections": 40,
        "precision": "fp32",
        "device": "cpu",
    }
    exported_detector = Detector(export_directory / name, **options)
    original_detector = Detector(random_checkpoint, **options)
    assert exported_detector.info == replace(original_detector.info, conf=0.2, nms=0.3)
    held_out = tuple(map(hash_legacy_key, FINGERPRINTS.held_out))
    assert original_detector.info.fingerprints == SplitFingerprints(
        held_out, FINGERPRINTS.trained_on
    )
    assert exported_detector.info.fingerprints == SplitFingerprints(held_out)
    for image in (make_blob_image((200, 300)), make_blob_image((300, 100))):
        assert_same_rows(to_rows(exported_detector(image)), to_rows(original_detector(image)))
    assert get_max_rank(export_directory / name) == 4
    assert len(exported_detector(make_blob_image(RANDOM_MODEL_SIZE))) == 40


def test_commands_run_an_export_without_torch(export_directory, tmp_path):
    write_image(tmp_path / "a.png", make_blob_image(RANDOM_MODEL_SIZE))
    script = (
        "import sys; from eyolox.cli.main import main\n"
        "assert main(['info', '-c', sys.argv[1], '--json']) == 0\n"
        "assert main(['predict', '-c', sys.argv[1], 'a.png', '--tile', '--track']) == 0\n"
        "assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", script, export_directory / "model.onnx"]
    info = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert info["params"] == sum(
        parameter.numel() for parameter in build_random_network().parameters()
    )
    assert info["class_names"] == list(RANDOM_MODEL_CLASSES)


def test_documented_onnxruntime_example_runs(color_export, tmp_path, monkeypatch, capsys):
    first_example, second_example = find_documented_examples("onnxruntime")
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(color_export.read_bytes())
    write_image("photo.jpg", make_scene((200, 256), red=(32, 48, 128, 160)))
    import_without_telemetry("onnxruntime")
    exec(first_example, namespace := {})
    assert capsys.readouterr().out.startswith("red 0.90")
    assert namespace["box"] / namespace["scale"] == pytest.approx([32, 48, 128, 160], abs=2)
    exec(second_example.replace("0.05", "0.95"), namespace)
    assert len(namespace["session"].run(None, {"images": namespace["batch"]})[0]) == 0


def test_dynamic_export_accepts_batches_and_other_sizes(random_checkpoint, tmp_path):
    path = eyolox.export(random_checkpoint, tmp_path / "any.onnx", size=64, dynamic=True, conf=0.01)
    assert get_max_rank(path) == 4
    images = np.stack([make_blob_image(RANDOM_MODEL_SIZE, seed) for seed in range(3)])
    *columns, image_ids = run_onnxruntime(path, {"images": images})
    detector = Detector(path, size=RANDOM_MODEL_SIZE, conf=0.01, precision="fp32")
    for index, image in enumerate(images):
        expected = detect_with_upstream(build_random_network(), image, 0.01, 0.45)
        assert_same_rows(np.column_stack(columns)[image_ids == index], expected)
        assert_same_rows(to_rows(detector(image)), expected)


def test_raw_export_returns_grids_and_is_rejected_by_detector(random_checkpoint, tmp_path):
    path = eyolox.export(random_checkpoint, tmp_path / "raw.onnx", raw=True)
    assert not {"NonMaxSuppression", "Shape"} & {n.op_type for n in onnx.load(path).graph.node}
    (grids,) = run_onnxruntime(path, {"images": make_blob_image(RANDOM_MODEL_SIZE)[None]})
    assert grids.shape == (1, 252, 8)
    with pytest.raises(CheckpointError, match="without --raw"):
        Detector(path)


def test_special_characters_in_class_names_round_trip_through_xml(color_checkpoint, tmp_path):
    path = eyolox.export(color_checkpoint, tmp_path / "größe 1.xml", model=color_detector.Exp())
    assert Detector(path).class_names == COLOR_CLASSES


def list_layer_types(architecture):
    with torch.device("meta"):
        return {type(layer) for layer in architecture.build(1).modules()}


def test_exported_architectures_cover_the_layers_of_every_exp():
    files = [path for path in ROOT.glob("exps/**/*.py") if path.parent.name != "example"]
    architectures = {
        replace(load_exp_file(path).get_architecture(), depth=0.33, width=0.125) for path in files
    }
    assert len(architectures) > len(TEST_ARCHITECTURES)
    covered_types = set().union(*map(list_layer_types, TEST_ARCHITECTURES.values()))
    for architecture in architectures:
        assert list_layer_types(architecture) <= covered_types, architecture


@pytest.mark.parametrize("name", TEST_ARCHITECTURES)
def test_exported_architecture_matches_upstream(name, tmp_path):
    architecture = TEST_ARCHITECTURES[name]
    path = eyolox.export(save_random_checkpoint(tmp_path / "model.pth", architecture))
    assert get_max_rank(path) == 4  # the limit of ncnn and of many edge runtimes
    image = make_blob_image(RANDOM_MODEL_SIZE)
    expected = detect_with_upstream(build_random_network(architecture), image, 0.01, 1)
    assert_same_rows(to_rows(Detector(path, conf=0.01, nms=1, precision="fp32")(image)), expected)


@pytest.mark.parametrize("is_size_unbounded", [False, True])
def test_attention_is_exported_in_blocks_of_queries(is_size_unbounded, tmp_path):
    torch.manual_seed(0)
    layer, features = FocusAttention(8), torch.randn(1, 8, 130, 130)  # 4,225 queries per quarter
    layer.value.reset_parameters()
    expected = layer(features).detach().numpy()
    example = features[..., :4, :4].clone() if is_size_unbounded else features
    axes = {name: {2: "height", 3: "width"} for name in "xy" if is_size_unbounded}
    model = onnx_export.export_template(
        layer, {"x": example}, ["y"], axes, is_size_unbounded=is_size_unbounded
    )
    onnx_export.bind_constants(model, onnx_export.get_weights(layer))
    runtime = import_without_telemetry("onnxruntime")
    options = runtime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = runtime.InferenceSession(model.SerializeToString(), options)
    assert np.allclose(session.run(None, {"x": features.numpy()})[0], expected, atol=1e-4)
    events = [event["args"] for event in json.loads(Path(session.end_profiling()).read_text())]
    max_output_bytes = max(int(event.get("output_size", 0)) for event in events)
    assert 0 < max_output_bytes <= 4 * QUERIES_PER_BLOCK * 4225 * 4  # four quarters of float32


class ExportDependentModel(color_detector.ColorDetector):
    def compute_masks(self, images):
        return super().compute_masks(images * 0 if torch.compiler.is_exporting() else images)


class BranchingModel(color_detector.ColorDetector):
    def compute_masks(self, images):
        return super().compute_masks(images if images.max() > 0 else images * 0)


class FixedWidthModel(color_detector.ColorDetector):
    def compute_masks(self, images):
        return super().compute_masks(images) + torch.zeros(int(images.shape[3]))


@pytest.mark.parametrize(
    ("name", "model_type", "options", "message"),
    [
        ("model.onnx", ExportDependentModel, {}, "differ"),
        ("model.xml", ExportDependentModel, {}, "differ"),
        ("model.onnx", ExportDependentModel, {"raw": True}, "differ"),
        ("model.onnx", BranchingModel, {}, "branches on the value of a tensor"),
        ("model.onnx", FixedWidthModel, {"dynamic": True}, "it fails"),
    ],
)
def test_failed_export_preserves_the_existing_file(
    color_checkpoint, tmp_path, name, model_type, options, message
):
    (tmp_path / name).write_bytes(earlier_export := b'<?xml version="1.0"?>\n<net name="earlier">')
    with pytest.raises(ExportError, match=message):
        eyolox.export(
            color_checkpoint, tmp_path / name, model=color_detector.Exp(model_type), **options
        )
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [earlier_export]


def test_default_output_path_does_not_overwrite(color_checkpoint, color_export):
    assert color_export == color_checkpoint.with_suffix(".onnx")
    assert (
        eyolox.export(color_checkpoint, model=color_detector.Exp()).name == "color_detector_2.onnx"
    )


@pytest.mark.parametrize(
    ("source", "out", "format", "message"),
    [
        ("a.pth", "a.pth", None, r"\.onnx or \.xml"),
        ("a.pth", "a.onnx", "openvino", r"end in \.xml"),
        ("a.pth", None, "tflite", "onnx, openvino, yolox-onnx, ncnn"),
        ("a.pth", "a.onnx", "ncnn", r"end in \.param"),
        ("a.bin", "a.xml", None, "would replace a.bin"),
        ("a.bin", "a.param", None, "would replace a.bin"),
    ],
)
def test_invalid_output_path_or_format_is_rejected(
    source, out, format, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path(source).touch()
    with pytest.raises(OptionError, match=message):
        eyolox.export(source, out, format=format)


@pytest.mark.parametrize("names", [["m.bin"], ["m.bin", "m.xml"], ["m.xml"], ["m.param.json"]])
def test_unrelated_companion_file_is_not_replaced(tmp_path, names):
    for name in names:
        (tmp_path / name).write_text("the user's")
    with pytest.raises(OptionError, match=f"would replace .*{names[0]}"):
        eyolox.export("a.pth", tmp_path / ("m.param" if "m.param.json" in names else "m.xml"))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["the user's"] * len(names)


@pytest.mark.parametrize("name", ["model.onnx", "model.xml"])
def test_export_contains_no_image_name_or_local_path(export_directory, name):
    contents = (export_directory / name).read_bytes()
    for text in ("a.jpg", "random.pth", str(export_directory.parent), "site-packages", ".py"):
        assert not re.search(rb"[ -~]{6}" + re.escape(text.encode()), contents)


def test_export_is_rejected_as_a_checkpoint():
    with pytest.raises(CheckpointError, match="is an export"):
        eyolox.export("a.onnx", "b.xml")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--format ncnn --conf 0.25", "Omit --conf,"),
        ("--out a.param --dynamic", "Omit --dynamic"),
        ("--format ncnn --raw", "Omit --raw"),
        ("--format ncnn --int8 --data .", "--format openvino"),
        ("--format yolox-onnx --nms 0 --max-detections 9", "Omit --nms and --max-detections"),
        ("--format yolox-onnx --raw", "Omit --raw"),
        ("--format yolox-onnx --int8 --data .", "--format openvino"),
        ("--raw --conf 0.5", "With --raw, the file has no decoding or NMS"),
    ],
)
def test_flags_unsupported_by_the_format_are_rejected(flags, message, capsys):
    assert main(["export", "-c", "a.pth", *flags.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("existing_suffix", "format"), [(".xml", "ncnn"), (".param", "openvino")])
def test_ncnn_and_openvino_never_share_a_weights_file(tmp_path, existing_suffix, format):
    checkpoint, suffix = tmp_path / "a.pth", SUFFIXES[format]
    for file in (existing_suffix, ".bin"):
        checkpoint.with_suffix(file).touch()
    with claim_output_path(checkpoint, None, format) as result:
        assert result == (format, tmp_path / f"a_2{suffix}")
    with pytest.raises(OptionError, match=r"would replace .*a\.bin"):
        eyolox.export(checkpoint, checkpoint.with_suffix(suffix))


def test_invalid_export_error_names_the_file_and_reason(export_directory, tmp_path):
    model = onnx.load(export_directory / "model.onnx")
    for name, metadata in {
        "no_metadata": {},
        "newer": {"eyolox": '{"version": 99}'},
        "damaged": {"eyolox": '{"version": 1}'},
    }.items():
        onnx.helper.set_model_props(model, metadata)
        onnx.save(model, tmp_path / f"{name}.onnx")
    for suffix in (".onnx", ".bin"):
        contents = (export_directory / f"model{suffix}").read_bytes()
        (tmp_path / f"truncated{suffix}").write_bytes(contents[:9999])
    for name in ("truncated.xml", "no_weights.xml"):
        (tmp_path / name).write_bytes((export_directory / "model.xml").read_bytes())
    (tmp_path / "empty.onnx").touch()
    for name, message in {
        "no_metadata.onnx": "not written by `eyolox export`",
        "newer.onnx": "Upgrade",
        "damaged.onnx": "damaged metadata",
        "truncated.onnx": "truncated",
        "truncated.xml": "truncated",
        "empty.onnx": "truncated",
        "no_weights.xml": "needs its weights",
        "missing.onnx": "no model",
    }.items():
        with pytest.raises(CheckpointError, match=message) as error_info:
            Detector(tmp_path / name)
        assert name in str(error_info.value)
    with pytest.raises(OptionError, match="--size or, except for ncnn, --dynamic"):
        Detector(export_directory / "model.onnx", size=256)
    with pytest.raises(OptionError, match="runs on the CPU"):
        Detector(export_directory / "model.onnx", device="cuda")
