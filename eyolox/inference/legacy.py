"""The input of `--legacy`, which reproduces YOLOX 0.1.0 exactly."""

import torch
from torch import Tensor, nn
from yolox.exp import Exp

from eyolox.checkpoints.legacy_weights import MEAN_RGB, STD_RGB
from eyolox.errors import OptionError


def apply_legacy_preprocessing(exp: Exp | None) -> Exp:
    """Modify `exp` so that its model converts the current input format, BGR from 0 to 255."""
    if exp is None:
        raise OptionError("--legacy requires the model of the old YOLOX weights. Add -n or -f.")
    build_model = exp.get_model

    def get_model() -> nn.Module:
        network = build_model()
        network.backbone.register_forward_pre_hook(_normalize_input)
        return network

    exp.get_model, exp.normalizes_input = get_model, True
    return exp


def _normalize_input(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    planes_rgb = [inputs[0][:, channel] / 255 for channel in (2, 1, 0)]
    planes = zip(planes_rgb, MEAN_RGB, STD_RGB, strict=True)
    return torch.stack([(plane - mean) / std for plane, mean, std in planes], 1)
