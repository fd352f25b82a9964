"""The examples that replace a block and that draw what the blocks do."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import eyolox
from examples import block_maps
from eyolox.errors import EyoloxError
from eyolox.exp.loader import load_exp
from eyolox.imaging.images import read_image, write_image
from eyolox.models import ARCHITECTURES, CSPD
from tests.training.support import CHECKOUT, read_state_dict, train_small_model

EXP = CHECKOUT / "exps/example/replace_a_block.py"
IMAGE = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    return train_small_model(shapes, tmp_path_factory.mktemp("run"), EXP, epochs=1)


def test_replaced_block_trains_and_loads_with_its_exp(run):
    model = eyolox.load_model(run.latest, load_exp(EXP, None, ["width", "0.125"]))
    assert not any(isinstance(block, CSPD) for block in model.modules())
    name = "backbone.enhance.2.1.branch.1.bias"  # a BatchNorm's, which starts at zero
    assert read_state_dict(run.latest)[name].any()
    assert torch.equal(model.get_parameter(name), read_state_dict(run.latest)[name])
    with pytest.raises(EyoloxError, match="-f"):
        eyolox.load_model(run.latest)


@pytest.fixture(scope="module")
def model():
    """Random, but with features that vary over the image, and with attention that adds to them."""
    torch.manual_seed(0)
    model = replace(ARCHITECTURES["eyolox-s"], width=0.125).build(3)
    for level in model.backbone.enhance[:2]:
        level.main.attention.value.reset_parameters()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    model.backbone(torch.from_numpy(IMAGE).permute(2, 0, 1)[None].float())
    return model.eval().requires_grad_(False)


def capture_maps_and_call(model, block, pixel_xy=(0, 0)):
    """Return the example's maps, and the input and output of `block`."""
    calls = []
    with block.register_forward_hook(lambda _, inputs, output: calls.append((*inputs, output))):
        return block_maps.compute_block_maps(model, IMAGE, pixel_xy), *calls[0]


@pytest.mark.parametrize("level, stride", [(0, 8), (1, 16)])
@pytest.mark.parametrize("x, y", [(0, 0), (75, 20), (20, 43), (95, 63)])
def test_attention_map_reproduces_output_pixel(model, level, stride, x, y):
    block = model.backbone.enhance[level].main.attention
    maps, inputs, output = capture_maps_and_call(model, block, (x, y))
    weights, row, column = maps[f"Focus attention, stride {stride}"], y // stride, x // stride
    values = block.value(inputs)[0, :, row % 2 :: 2, column % 2 :: 2]
    torch.testing.assert_close((weights * values).sum((1, 2)), (output - inputs)[0, :, row, column])
    assert weights.max() > 1.05 * weights.min()


@pytest.mark.parametrize(
    "level, alpha, beta", [(0, "16 into 8", "32 into 8"), (1, "8 into 16", "32 into 16")]
)
def test_alpha_and_beta_reproduce_the_fusion(model, level, alpha, beta):
    block = model.backbone.asff[level]
    maps, levels, output = capture_maps_and_call(model, block)
    a = maps[f"SimASFF α, stride {alpha}"] * block.resample[0](levels[1 - level])
    b = maps[f"SimASFF β, stride {beta}"] * block.resample[1](levels[2])
    torch.testing.assert_close(block.refine(levels[level] + a + b), output)


def test_gate_maps_reproduce_cbam(model):
    maps, inputs, output = capture_maps_and_call(model, model.backbone.enhance[2].side)
    gates = maps["CBAM channel gate"][:, None, None] * maps["CBAM pixel gate"]
    torch.testing.assert_close(inputs * gates, output)


def test_script_marks_pixel_in_resized_image(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(model, "input_size", (96, 96), raising=False)
    monkeypatch.setattr(eyolox, "load_model", lambda *_: model)
    write_image(tmp_path / "photo.png", IMAGE.repeat(2, 0).repeat(2, 1))
    arguments, draw_maps = [], block_maps.draw_maps
    monkeypatch.setattr(
        block_maps, "draw_maps", lambda *args: (arguments.extend(args), draw_maps(*args))
    )
    block_maps.main(["model.pth", "photo.png", "--pixel", "150", "40"])
    torch.testing.assert_close(arguments[0], block_maps.compute_block_maps(model, IMAGE, (75, 20)))
    assert arguments[2] == (75, 20) and read_image("block_maps.png").std() > 0
    with pytest.raises(SystemExit):
        block_maps.main(["model.pth", "photo.png", "--pixel", "192", "0"])
    assert "outside the photo, which is 192×128" in capsys.readouterr().err
