import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from yolox.data.data_augment import ValTransform

from eyolox.cli.main import run_command
from eyolox.exp.loader import load_exp
from eyolox.imaging.images import write_image
from eyolox.inference.engines.graph import RawGraph
from eyolox.inference.legacy import apply_legacy_preprocessing
from tests.inference.support import make_blob_image, make_scene
from tests.prediction.test_predict import RED_BOX, decode_video, make_moving_scene, write_video

EXP_SOURCE = """
from yolox.exp import Exp as Base
from tests.inference.color_detector import ColorDetector

class Exp(Base):
    def __init__(self):
        super().__init__()
        self.exp_name, self.test_size = "spot", (128, 128)

    def get_model(self):
        return ColorDetector()
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("spot_exp.py").write_text(EXP_SOURCE)


def test_images_are_saved_in_upstreams_output_directory(color_checkpoint, capsys):
    Path("YOLOX_outputs/spot").mkdir(parents=True)
    Path("YOLOX_outputs/spot/best_ckpt.pth").write_bytes(color_checkpoint.read_bytes())
    write_image("in/a.JPG", make_scene((96, 128), RED_BOX, (70, 10, 100, 40)))
    flags = "image -f spot_exp.py --path in --conf 0.7 --nms 0.45 --tsize 160 --save_result --fuse"
    assert run_command("upstream_tools.demo", [*flags.split(), "--device", "gpu", "--fp16"]) == 0
    assert "in/a.JPG: 1 red\n" in capsys.readouterr().err
    assert len(list(Path("YOLOX_outputs/spot/vis_res").glob("*/a.JPG"))) == 1


def test_video_runs_without_a_gui_or_an_exp(color_export, monkeypatch):
    def raise_gui_error(*_):
        raise cv2.error("built without a GUI")

    monkeypatch.setattr(cv2, "imshow", raise_gui_error)
    write_video("cars.avi", [make_moving_scene(index) for index in range(4)])
    flags = ["video", "-c", str(color_export), "--path", "cars.avi", "-expn", "mine"]
    assert run_command("upstream_tools.demo", flags) == 0 and not Path("YOLOX_outputs").exists()
    assert run_command("upstream_tools.demo", [*flags, "--save_result"]) == 0
    (output_path,) = Path("YOLOX_outputs/mine/vis_res").glob("*/cars.mp4")
    assert len(decode_video(output_path)) == 4


def test_legacy_input_equals_upstream():
    image, exp = make_blob_image((64, 64)), load_exp(None, "yolox-s", ["width", "0.125"])
    backbone_inputs = []
    with torch.no_grad():
        expected = ValTransform(legacy=True)(image, None, (64, 64))[0]
        graph = RawGraph(apply_legacy_preprocessing(exp).get_model())
        graph.network.backbone.backbone.register_forward_pre_hook(
            lambda _, x: backbone_inputs.extend(x)
        )
        graph(torch.from_numpy(image)[None])
    assert np.allclose(backbone_inputs[0][0], expected, atol=1e-5)


def test_trt_flag_prints_tensorrt_instructions():
    script = Path(__file__).parents[2] / "tools" / "demo.py"
    process = subprocess.run(
        [sys.executable, script, "image", "--trt"], capture_output=True, text=True
    )
    assert process.returncode == 1 and "trtexec --onnx" in process.stderr
