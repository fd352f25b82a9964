"""Recipes: the paper's is each Exp's own; `finetune` is for a few hundred or thousand images."""

import math
from collections.abc import Mapping
from typing import Any

PAPER_BATCH_SIZE = 64
UPSTREAM_PHASES = {"warmup_epochs": 5, "no_aug_epochs": 15}
FINETUNE_STEP_COUNT = 3000
# A whole trained detector converges sooner where its early stages are frozen.
FROZEN_STEP_COUNT, FREEZE_FRACTIONS = 2250, (0.0, 0.5, 0.7)
# With fewer, AdamW drives a new head's box sizes to where the IoU loss has no gradient.
MIN_WARMUP_STEPS, MAX_WARMUP_FRACTION = 32, 1 / 3


def select_finetune_batch_size(sample_count: int) -> int:
    """Return a batch size that favors more steps per epoch when `sample_count` is small."""
    return 8 if sample_count < 2000 else 16 if sample_count < 8000 else 32


def select_finetune_epoch_count(steps_per_epoch: int, freezes_stages: bool) -> int:
    step_count = FROZEN_STEP_COUNT if freezes_stages else FINETUNE_STEP_COUNT
    return min(max(round(step_count / steps_per_epoch), 30), 300)


def compute_min_warmup_epochs(epoch_count: int, steps_per_epoch: float) -> float:
    return min(MIN_WARMUP_STEPS / steps_per_epoch, MAX_WARMUP_FRACTION * epoch_count)


def select_finetune_learning_rate(batch_size: int, width: float, is_pretrained: bool) -> float:
    """From random weights, sizes tiny and s learn best at a quarter of nano's rate."""
    return (6e-3 if is_pretrained or width <= 0.25 else 1.5e-3) * math.sqrt(batch_size / 8)


def get_finetune_settings(
    epoch_count: int, steps_per_epoch: int, learning_rate_per_image: float
) -> dict[str, Any]:
    warmup_epochs = max(0.05 * epoch_count, compute_min_warmup_epochs(epoch_count, steps_per_epoch))
    return {
        "as_deployed": True,
        "optimizer_name": "adamw",
        "basic_lr_per_img": learning_rate_per_image,
        "pretrained_lr_scale": 1 / 6,
        "weight_decay": 0.05,
        "warmup_epochs": min(warmup_epochs, UPSTREAM_PHASES["warmup_epochs"]),
        "no_aug_epochs": min(int(0.15 * epoch_count), UPSTREAM_PHASES["no_aug_epochs"]),
        "eval_interval": math.ceil(epoch_count / 20),
        "mosaic_prob": 1.0,
        "centred_mosaic": True,
        "mosaic_scale": (0.5, 1.5),
        "enable_mixup": False,
        "degrees": 0.0,
        "shear": 0.0,
        "multiscale_range": 0,
        "save_history_ckpt": False,
    }


def shorten_phases(settings: Mapping[str, Any]) -> dict[str, float]:
    """Return shorter warm-up and no-augmentation phases, if upstream's would fill the run."""
    epoch_count = settings["max_epoch"]
    if settings["warmup_epochs"] + settings["no_aug_epochs"] + 1 < epoch_count:
        return {}
    phases = {"warmup_epochs": epoch_count / 10, "no_aug_epochs": epoch_count // 10}
    return {name: phases[name] for name in phases if settings[name] == UPSTREAM_PHASES[name]}
