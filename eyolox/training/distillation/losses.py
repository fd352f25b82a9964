"""Distillation of a frozen teacher's features and, for shared classes, its predictions."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from yolox.models import YOLOX, YOLOXHead

from eyolox.checkpoints.model_loader import LoadedModel
from eyolox.data import names
from eyolox.models.fusion import fuse
from eyolox.training.fast.loss import compute_head_outputs, flatten_levels

FEATURE_WEIGHT = 10.0


class DistillationModel(nn.Module):
    """Adds the distillation loss to `student`, which is `network` or a `FastModel` of it."""

    def __init__(
        self, student: nn.Module, network: YOLOX, teacher: LoadedModel, dtype: torch.dtype
    ) -> None:
        super().__init__()
        device = next(network.parameters()).device
        frozen_model: YOLOX = fuse(teacher.network).requires_grad_(False)
        frozen_model.to(device, dtype, memory_format=torch.channels_last)
        self.models = network, frozen_model  # in a tuple, so that they do not become submodules
        self.student, self.dtype = student, dtype
        self.teacher_classes = teacher.class_names
        self.class_columns: Tensor | None = (
            None  # of the student's classes in the teacher's outputs
        )
        self.adapters = nn.ModuleList(
            nn.Identity() if source == target else nn.Conv2d(source, target, 1)
            for source, target in zip(
                _get_channel_counts(network), _get_channel_counts(frozen_model), strict=True
            )
        ).to(device)

    @property
    def teacher(self) -> YOLOX:
        return self.models[1]

    @property
    def head(self) -> YOLOXHead:
        return self.models[0].head

    def match_classes(self, classes: Sequence[str] | None) -> bool:
        """Distill the predictions too if the teacher has all `classes`, and return whether so."""
        matches = names.match_classes(classes or (), self.teacher_classes)
        if matches and None not in matches:
            self.class_columns = torch.tensor(matches, device=next(self.parameters()).device) + 5
        return self.class_columns is not None

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Any:
        if labels is None:
            return self.student(images)
        (network, teacher), head = self.models, self.head
        levels = [*zip(head.reg_preds, head.obj_preds, head.cls_preds, strict=True)]
        with _record_outputs(network.backbone, *chain(*levels)) as outputs:
            losses = self.student(images, labels)

        features = teacher.backbone(images.to(self.dtype, memory_format=torch.channels_last))
        level_features = zip(self.adapters, outputs[network.backbone], features, strict=True)
        loss = sum(
            FEATURE_WEIGHT * _compute_feature_loss(adapter(x.float()), y)
            for adapter, x, y in level_features
        )
        if self.class_columns is not None:
            predictions = flatten_levels([[outputs[layer] for layer in level] for level in levels])
            targets = compute_head_outputs(teacher.head, features)
            loss = loss + _compute_prediction_loss(
                predictions.float(), targets.float(), self.class_columns
            )
        return {**losses, "teacher_loss": loss, "total_loss": losses["total_loss"] + loss}


@contextmanager
def _record_outputs(*modules: nn.Module) -> Iterator[dict[nn.Module, Any]]:
    outputs: dict[nn.Module, Any] = {}
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(
                module.register_forward_hook(lambda m, _, y: outputs.update({m: y}))
            )
        yield outputs


def _compute_feature_loss(predictions: Tensor, targets: Tensor) -> Tensor:
    """One minus the mean correlation of matching channels: independent of each channel's scale."""
    predictions, targets = (
        F.batch_norm(x.float(), None, None, training=True) for x in (predictions, targets)
    )
    return F.mse_loss(predictions, targets) / 2


def _compute_prediction_loss(predictions: Tensor, targets: Tensor, columns: Tensor) -> Tensor:
    """YOLOX's loss with the teacher's outputs as targets, and its objectness as the weight."""
    weight = targets[..., 4].sigmoid()
    objectness = F.binary_cross_entropy_with_logits(predictions[..., 4], weight, reduction="none")
    classes = F.binary_cross_entropy_with_logits(
        predictions[..., 5:], targets[..., columns].sigmoid(), reduction="none"
    )
    boxes = (predictions[..., :4] - targets[..., :4]).abs()
    return (objectness + weight * (classes.sum(2) + boxes.sum(2))).sum() / weight.sum().clamp(min=1)


def _get_channel_counts(network: YOLOX) -> list[int]:
    """Return the channels of the neck's outputs, which the head's first convolutions take."""
    head = network.head
    return [
        next(m for m in nn.Sequential(*level).modules() if isinstance(m, nn.Conv2d)).in_channels
        for level in zip(head.stems, head.reg_convs, strict=True)
    ]
