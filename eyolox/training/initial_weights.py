"""The weights that a run starts from, and its teacher."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from yolox.exp import Exp
from yolox.models import YOLOX, CSPDarknet, YOLOXHead

from eyolox.checkpoints.checkpoint import CheckpointCache
from eyolox.checkpoints.pretrained import BACKBONE_PREFIX, find_pretrained, load_backbone
from eyolox.checkpoints.teacher import find_teacher
from eyolox.errors import OptionError
from eyolox.exp.adapter import get_weight_settings
from eyolox.training.metadata import RunMetadata
from eyolox.training.options import TrainOptions


@dataclass(frozen=True)
class InitialWeights:
    description: str = "random weights"
    path: str | None = None
    load_full_model: bool = False  # otherwise only the backbone
    resume: bool = False  # `path` holds the training state too
    start_epoch: int | None = None  # of a resumed run, where it is not the saved one
    teacher: str | None = None
    is_complete: bool = False  # `path` starts a new run with every layer of a CSPDarknet model

    @property
    def group_count(self) -> int:
        """The number of `PARAMETER_GROUPS` that start trained."""
        return 1 + self.load_full_model if self.path else 0


def find_initial_weights(
    options: TrainOptions,
    exp: Exp,
    saved_metadata: RunMetadata | None,
    checkpoints: CheckpointCache,
) -> InitialWeights:
    pretrained, exp_teacher = get_weight_settings(exp)
    teacher = options.teacher or exp_teacher
    path = options.checkpoint or find_pretrained(pretrained, exp)
    if path is None and options.freeze_backbone:
        raise OptionError("--freeze-backbone needs trained weights: give --pretrained or -c.")
    state_dict = checkpoints[path].weights if path else {}  # a bad file fails before the run starts
    if options.resume:
        description = saved_metadata.initialization if saved_metadata else "a resumed checkpoint"
        teacher = find_teacher(
            teacher or (saved_metadata.teacher if saved_metadata else None), checkpoints
        )
        return InitialWeights(description, path, True, True, options.start_epoch, teacher)

    has_same_layers = False
    if path and options.is_finetuning and (options.checkpoint or not options.backbone_only):
        has_same_layers = exp.get_model().state_dict().keys() == state_dict.keys()
    load_full_model = bool(options.checkpoint) or has_same_layers
    is_complete = has_same_layers and isinstance(_find_backbone(exp), CSPDarknet)
    description = InitialWeights.description
    if path:
        description = f"{'all' if load_full_model else 'backbone'} of {Path(path).name}"
    if teacher := find_teacher(teacher, checkpoints):
        description += f", taught by {Path(teacher).name}"
    return InitialWeights(
        description, path, load_full_model, teacher=teacher, is_complete=is_complete
    )


def _find_backbone(exp: Exp) -> object:
    return dict(exp.get_model().named_modules()).get(BACKBONE_PREFIX.rstrip("."))


def load_initial_weights(
    network: YOLOX,
    weights: InitialWeights,
    recipe: str,
    checkpoints: CheckpointCache,
    class_names: tuple[str, ...] | None = None,
) -> None:
    if recipe == "finetune" and _has_standard_outputs(network):
        _initialize_head(network.head)
    if weights.path and weights.load_full_model:
        checkpoints[weights.path].load_for_finetuning(network, class_names)
    elif weights.path:
        load_backbone(network, checkpoints[weights.path])


def _has_standard_outputs(network: YOLOX) -> bool:
    """Return whether the head has upstream's output format, with any losses and assigner."""
    head_type = type(getattr(network, "head", None))
    names = "forward", "get_output_and_grid"
    return all(getattr(head_type, name, None) is getattr(YOLOXHead, name) for name in names)


@torch.no_grad()
def _initialize_head(head: YOLOXHead) -> None:
    """Initialize the head's bias priors, which a short run cannot learn.

    By default each anchor's box is one stride wide. It overlaps objects so little that SimOTA
    gives each object one anchor, where it later gives several.
    """
    for box_layer, class_layer in zip(head.reg_preds, head.cls_preds, strict=True):
        box_layer.weight *= 0.1
        box_layer.bias.copy_(torch.tensor([0.5, 0.5, math.log(4), math.log(4)]))
        # Only positives train the class scores, towards their IoU of about a half.
        class_layer.bias.fill_(torch.tensor(0.5 / len(class_layer.bias)).logit())
