"""Weights from before YOLOX 0.1.1 take RGB, normalized by ImageNet's statistics."""

import torch
from torch import Tensor

MEAN_RGB, STD_RGB = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_STEM_KEYS = tuple(
    f"backbone.backbone.stem.conv.{name}"
    for name in ("conv.weight", "bn.running_mean", "bn.running_var")
)
_BATCH_NORM_EPS = 1e-3  # as every Exp sets it
_MAX_NORMALIZED_POWER = 50  # it is about 1 for normalized input, and thousands for 0 to 255
_MAX_NORMALIZED_VALUE = 2.7  # that of a white pixel
_MIN_VARIANCE_SPREAD = 10


def expects_normalized_input(weights: dict[str, Tensor]) -> bool:
    """Estimate the mean square of the training input from the stem's BatchNorm statistics."""
    if not weights.keys() >= set(_STEM_KEYS) or weights[_STEM_KEYS[0]].shape[1] != 12:
        return False
    weight, mean, variance = (weights[key].float() for key in _STEM_KEYS)
    squared_norm = weight.flatten(1).square().sum(1)
    gains = (variance / squared_norm)[squared_norm > 0]
    # Images excite low-pass filters far more than high-pass ones. Initial statistics do not.
    is_trained = len(gains) and mean.any() and gains.max() > _MIN_VARIANCE_SPREAD * gains.min()
    power = ((variance + mean.square()) / squared_norm).nanmedian()
    filter_sums = weight.flatten(1).sum(1)
    input_mean = filter_sums @ mean / filter_sums.square().sum()  # dark images have low power too
    return bool(is_trained and power < _MAX_NORMALIZED_POWER and input_mean < _MAX_NORMALIZED_VALUE)


def fold_normalization(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return weights for BGR from 0 to 255. They are equivalent, except in the zero padding.

    The scale goes into BatchNorm: smaller weights would raise the stem's effective learning rate.
    """
    weight, mean, variance = (weights[key].float() for key in _STEM_KEYS)
    mean_rgb, std_rgb = (torch.tensor(values)[:, None, None] for values in (MEAN_RGB, STD_RGB))
    weight_rgb = weight.unflatten(1, (4, 3)) / std_rgb  # output, Focus slice, RGB, height, width
    scale = 255 * std_rgb.mean()
    tensors = (
        (weight_rgb * scale / 255).flip(2).flatten(1, 2),
        (mean + (weight_rgb * mean_rgb).flatten(1).sum(1)) * scale,
        (variance + _BATCH_NORM_EPS) * scale**2 - _BATCH_NORM_EPS,
    )
    return weights | dict(zip(_STEM_KEYS, tensors, strict=True))
