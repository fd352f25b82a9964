import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from yolox.data.data_augment import preproc
from yolox.utils import demo_postprocess

from eyolox.cli.main import main, run_command
from eyolox.errors import ExportError
from eyolox.exporters.yolox_onnx import export_yolox_onnx
from tests.exporters.support import get_max_rank, run_onnxruntime
from tests.inference import color_detector
from tests.inference.support import build_random_network, make_blob_image, make_scene

SIZE_HW = (64, 64)
SMALL_MODEL_ARGUMENTS = ["-n", "eyolox-s", "width", "0.125", "test_size", "(64,64)"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_batch_and_expected(batch_size):
    images = np.stack(
        [preproc(make_blob_image((100, 80), seed), SIZE_HW)[0] for seed in range(batch_size)]
    )
    return images, build_random_network()(torch.from_numpy(images)).detach().numpy()


def test_upstream_demo_decodes_the_export_of_the_newest_run(random_checkpoint):
    Path("YOLOX_outputs/eyolox_s").mkdir(parents=True)
    Path("YOLOX_outputs/eyolox_s/best_ckpt.pth").write_bytes(random_checkpoint.read_bytes())
    flags = ["-o", "10", "--batch-size", "3", "--no-onnxsim"]
    assert run_command("upstream_tools.export_onnx", [*SMALL_MODEL_ARGUMENTS, *flags]) == 0
    model = onnx.load("yolox.onnx")
    assert (model.opset_import[0].version, model.graph.output[0].name) == (10, "output")
    assert get_max_rank("yolox.onnx") == 4
    images, expected = make_batch_and_expected(3)
    (grids,) = run_onnxruntime("yolox.onnx", {"images": images})
    assert np.allclose(demo_postprocess(grids, SIZE_HW), expected, atol=1e-2)


def test_export_command_writes_opset_11_with_class_names(color_checkpoint):
    flags = ["--format", "yolox-onnx", "--out", "m.onnx", "--size", "64", "--dynamic"]
    model_flags = ["-c", str(color_checkpoint), "-f", color_detector.__file__, "--names", "a,b"]
    assert main(["export", *model_flags, *flags]) == 0
    model = onnx.load("m.onnx")
    assert (model.opset_import[0].version, model.graph.output[0].name) == (11, "output")
    metadata = json.loads(model.metadata_props[0].value)
    assert (metadata["class_names"], metadata["input_size"]) == (["a", "b"], [64, 64])
    images = np.stack(
        [preproc(make_scene(SIZE_HW, red=(x, 8, 40, 24)), SIZE_HW)[0] for x in (0, 8, 16)]
    )
    (grids,) = run_onnxruntime("m.onnx", {"images": images})
    expected = np.array([[20, 16, 40, 16], [24, 16, 32, 16], [28, 16, 24, 16]])
    assert demo_postprocess(grids, SIZE_HW)[:, 0, :4] == pytest.approx(expected, abs=1e-2)


def test_dynamic_batch_with_decoding_and_custom_tensor_names(random_checkpoint):
    flags = "--dynamic --decode_in_inference --input x --output y --output-name out/m.onnx"
    arguments = ["-c", str(random_checkpoint), *flags.split(), *SMALL_MODEL_ARGUMENTS]
    assert run_command("upstream_tools.export_onnx", arguments) == 0
    images, expected = make_batch_and_expected(3)
    assert np.allclose(run_onnxruntime("out/m.onnx", {"x": images})[0], expected, atol=1e-2)


class Opset12Model(color_detector.ColorDetector):
    def compute_masks(self, images):
        return torch.einsum("nchw,nchw->nchw", *[super().compute_masks(images)] * 2)


def test_unsupported_opset_leaves_no_file(color_checkpoint):
    with pytest.raises(ExportError, match=r"this ONNX opset, where Einsum"):
        export_yolox_onnx(color_checkpoint, color_detector.Exp(Opset12Model), Path("m.onnx"))
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--batch-size 0", "1 or more"), ("--output-name m.pth", "replace")],
)
def test_invalid_flags_leave_no_file(random_checkpoint, capsys, flags, message):
    Path("m.pth").write_bytes(random_checkpoint.read_bytes())
    assert run_command("upstream_tools.export_onnx", ["-c", "m.pth", *flags.split()]) == 1
    assert message in capsys.readouterr().err and list(Path().iterdir()) == [Path("m.pth")]


def test_default_file_is_not_replaced(random_checkpoint, capsys):
    Path("yolox.onnx").write_text("the user's")
    assert run_command("upstream_tools.export_onnx", ["-c", str(random_checkpoint)]) == 1
    assert "--output-name" in capsys.readouterr().err
    assert Path("yolox.onnx").read_text() == "the user's"
