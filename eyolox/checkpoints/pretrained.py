"""Pretrained weights: finding the checkpoint, and loading and freezing the backbone."""

from pathlib import Path

from torch import nn
from yolox.exp import Exp

from eyolox.checkpoints.checkpoint import Checkpoint
from eyolox.checkpoints.download import get_official_checkpoint, parse_model_name
from eyolox.errors import CheckpointError
from eyolox.models.architecture import SIZES
from eyolox.models.cspsppf import CSPSPPF
from eyolox.upstream.checkpoints import CLASS_LAYER_PREFIX

OFFICIAL, NONE = "official", "none"
PRETRAINED_HINT = (
    "Pass a YOLOX checkpoint with --pretrained FILE, or train from scratch with --pretrained none."
)
BACKBONE_PREFIX = "backbone.backbone."
POOLING_PREFIX = f"{BACKBONE_PREFIX}dark5.1."  # YOLOX's SPP, or the CSPSPPF that replaces it
FREEZABLE_STAGES = (("stem", "dark2"), ("dark3",), ("dark4",))  # of the backbone, in groups
PARAMETER_GROUPS = ("backbone", "neck and head", "classes")


def find_pretrained(pretrained: str | None, exp: Exp) -> str | None:
    """Return the file that `pretrained` denotes for `exp`, downloaded if necessary."""
    if not pretrained or str(pretrained).lower() == NONE:
        return None
    if name := _get_official_name(exp) if pretrained == OFFICIAL else parse_model_name(pretrained):
        return str(get_official_checkpoint(name, PRETRAINED_HINT))
    if not Path(pretrained).is_file():
        raise CheckpointError(f"There is no checkpoint at {pretrained}. {PRETRAINED_HINT}")
    return str(pretrained)


def _get_official_name(exp: Exp) -> str:
    exp_size = exp.depth, exp.width, getattr(exp, "depthwise", exp.width == SIZES["nano"].width)
    for size, architecture in SIZES.items():
        if exp_size == (architecture.depth, architecture.width, architecture.depthwise):
            return f"yolox-{size}"
    raise CheckpointError(
        f"No official YOLOX checkpoint has depth {exp.depth} and width {exp.width}. "
        + PRETRAINED_HINT
    )


def get_parameter_group(parameter: str) -> str:
    """Return the group of `parameter`. Each group is either pretrained or newly initialized."""
    if parameter.startswith(CLASS_LAYER_PREFIX):
        return PARAMETER_GROUPS[2]
    return PARAMETER_GROUPS[0 if _is_backbone_key(parameter) else 1]


def _is_backbone_key(key: str) -> bool:
    return key.startswith(BACKBONE_PREFIX) and not key.startswith(POOLING_PREFIX)


def load_backbone(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Load the backbone, and its pooling block too if the checkpoint has the same type."""
    keys = [key for key in model.state_dict() if key.startswith(BACKBONE_PREFIX)]
    weights = {key: checkpoint.weights[key] for key in keys if key in checkpoint.weights}
    mismatched_keys = checkpoint.find_mismatched_keys(model)
    if not weights or any(key in weights or _is_backbone_key(key) for key in mismatched_keys):
        raise CheckpointError(
            f"The backbone in {checkpoint.path} is of another size than the model's. "
            + PRETRAINED_HINT
        )
    model.load_state_dict(weights, strict=False)


def freeze_backbone(model: nn.Module) -> None:
    """Freeze the backbone's weights and statistics, except CSPSPPF, which is not pretrained."""
    backbone = model.get_submodule(BACKBONE_PREFIX.rstrip("."))
    backbone.eval().requires_grad_(False)
    for module in backbone.modules():
        if isinstance(module, CSPSPPF):
            module.train().requires_grad_(True)
