"""Custom layers whose operators are newer than the opset, or differ in it."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from yolox.models.network_blocks import BaseConv

from eyolox.errors import ExportError, OptionError
from eyolox.inference.engines.onnx_export import bind_constants, export_template, get_weights
from eyolox.inference.engines.telemetry import import_without_telemetry
from eyolox.models.fusion import fuse

INPUTS = {"x": torch.linspace(-4, 4, 2 * 3 * 6 * 6).reshape(2, 3, 6, 6)}


@pytest.mark.parametrize("opset", [11, 17])
def test_newer_operators_are_converted(opset):
    convolution = BaseConv(3, 4, 3, 1)
    convolution.conv = nn.Conv2d(3, 4, 3, padding="same", bias=False)
    layers = nn.Mish(), nn.Hardswish(), nn.LayerNorm(6), nn.GELU(), nn.Softmax(1), nn.BatchNorm2d(4)
    module = fuse(nn.Sequential(convolution, *layers))
    expected = module(INPUTS["x"]).detach().numpy()
    model = export_template(module, INPUTS, ["y"], {}, opset=opset)
    bind_constants(model, get_weights(module))
    onnx.checker.check_model(model, full_check=True)
    session = import_without_telemetry("onnxruntime").InferenceSession(model.SerializeToString())
    assert model.opset_import[0].version == opset
    assert np.allclose(session.run(None, {"x": INPUTS["x"].numpy()})[0], expected, atol=1e-5)


class LowerTriangle(nn.Module):
    def forward(self, x):
        return x.tril()


def test_missing_operator_and_invalid_opset_are_rejected():
    with pytest.raises(ExportError, match="Trilu"):
        export_template(LowerTriangle(), INPUTS, ["y"], {}, opset=11)
    with pytest.raises(OptionError):
        export_template(LowerTriangle(), INPUTS, ["y"], {}, opset=99)
