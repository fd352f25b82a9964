"""Folding BatchNorm into convolutions, for inference."""

from torch import nn
from torch.nn.utils import fuse_conv_bn_eval
from yolox.models.network_blocks import BaseConv


def fuse(model: nn.Module) -> nn.Module:
    """Fuse every `BaseConv` in place, with the dilated ones that YOLOX's `fuse_model` skips."""
    for module in model.eval().modules():
        if isinstance(module, BaseConv) and isinstance(getattr(module, "bn", None), nn.BatchNorm2d):
            module.conv = fuse_conv_bn_eval(module.conv, module.bn)
            module.bn = nn.Identity()
    return model
