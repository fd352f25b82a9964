"""YOLOX's losses on tensors of fixed shape, in fp32 whatever the network computes in."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from yolox.models import YOLOXHead

from eyolox.training.fast.simota import MAX_ANCHORS_PER_BOX, Anchors, assign_anchors

BOX_WEIGHT = 5.0
MAX_LOG_SIZE = 30  # as in the patched head: an overflow would make every gradient NaN


def compute_head_outputs(head: YOLOXHead, features: Sequence[Tensor]) -> Tensor:
    """Return (B, anchors, 5 + classes): box offsets, then objectness and class logits."""
    levels = []
    for level, x in enumerate(features):
        x = head.stems[level](x)
        boxes, classes = head.reg_convs[level](x), head.cls_convs[level](x)
        maps = head.reg_preds[level](boxes), head.obj_preds[level](boxes)
        levels.append((*maps, head.cls_preds[level](classes)))
    return flatten_levels(levels)


def flatten_levels(levels: Sequence[Sequence[Tensor]]) -> Tensor:
    """Concatenate each level's (B, C, H, W) maps into one (B, anchors, ΣC) tensor."""
    rows = [torch.cat([m.permute(0, 2, 3, 1) for m in maps], 3).flatten(1, 2) for maps in levels]
    return torch.cat(rows, 1)


@lru_cache(maxsize=64)
def get_anchors(
    shapes: tuple[tuple[int, ...], ...], strides: tuple[int, ...], device: torch.device
) -> Anchors:
    cells = [torch.cartesian_prod(*map(torch.arange, shape)).flip(1) for shape in shapes]
    columns = [torch.full((len(c), 1), stride) for c, stride in zip(cells, strides, strict=True)]
    return Anchors(*(torch.cat(levels).to(device, torch.float32) for levels in (cells, columns)))


def compute_losses(
    head: YOLOXHead, outputs: Tensor, labels: Tensor, anchors: Anchors
) -> dict[str, Tensor]:
    """Return the dictionary that `YOLOX.forward` returns in training."""
    detached_outputs = outputs.detach().float()
    boxes = _decode_boxes(detached_outputs[..., :4], anchors)
    is_positive, box_index, iou = assign_anchors(boxes, detached_outputs[..., 4:], labels, anchors)
    num_fg = is_positive.sum().clamp(min=1)
    conf_loss = head.bcewithlog_loss(outputs[..., 4].float(), is_positive.float()).sum() / num_fg

    # The positives fit into a fixed number of slots; unused slots have weight 0.
    slot_count = min(MAX_ANCHORS_PER_BOX * labels.shape[1], outputs.shape[1])
    weight, index = is_positive.float().topk(slot_count, sorted=False)
    image_index = torch.arange(len(index), device=index.device)[:, None]
    positive_outputs = (outputs[image_index, index].float() * weight[..., None]).flatten(0, 1)
    target = labels[image_index, box_index[image_index, index]].flatten(0, 1)
    slot_anchors = Anchors(anchors.cells[index.flatten()], anchors.strides[index.flatten()])
    weight = weight.flatten() / num_fg

    target_iou = iou[image_index, index].reshape(-1, 1)
    class_target = torch.zeros_like(positive_outputs[:, 5:]).scatter_(
        1, target[:, :1].long(), target_iou
    )
    class_loss = head.bcewithlog_loss(positive_outputs[:, 5:], class_target).sum(1) @ weight
    predicted_iou = _compute_iou(
        _decode_boxes(positive_outputs[:, :4], slot_anchors), target[:, 1:]
    )
    iou_loss = BOX_WEIGHT * (1 - predicted_iou**2) @ weight
    l1_loss = torch.zeros_like(iou_loss)
    if head.use_l1:
        target_boxes, (cells, strides) = target[:, 1:], slot_anchors
        offsets = torch.empty_like(target_boxes)
        offsets = head.get_l1_target(offsets, target_boxes, strides[:, 0], *cells.T)
        l1_loss = head.l1_loss(positive_outputs[:, :4], offsets).sum(1) @ weight
    return {
        "total_loss": iou_loss + conf_loss + class_loss + l1_loss,
        "iou_loss": iou_loss,
        "l1_loss": l1_loss,
        "conf_loss": conf_loss,
        "cls_loss": class_loss,
        "num_fg": num_fg / (labels.sum(2) > 0).sum().clamp(min=1),
    }


def _decode_boxes(offsets: Tensor, anchors: Anchors) -> Tensor:
    centers = offsets[..., :2] + anchors.cells
    sizes = offsets[..., 2:].clamp(max=MAX_LOG_SIZE).exp()
    return torch.cat([centers, sizes], -1) * anchors.strides


def _compute_iou(a: Tensor, b: Tensor) -> Tensor:
    # Upstream's IOUloss calls torch.prod, whose backward pass synchronizes with the device.
    top_left = torch.maximum(a[:, :2] - a[:, 2:] / 2, b[:, :2] - b[:, 2:] / 2)
    bottom_right = torch.minimum(a[:, :2] + a[:, 2:] / 2, b[:, :2] + b[:, 2:] / 2)
    width, height = (bottom_right - top_left).clamp(min=0).T
    intersection = width * height
    return intersection / (a[:, 2] * a[:, 3] + b[:, 2] * b[:, 3] - intersection + 1e-16)
