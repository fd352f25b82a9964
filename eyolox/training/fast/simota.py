"""YOLOX 0.3.0's SimOTA for a whole batch at once, without device synchronization."""

from typing import NamedTuple

import torch
from torch import Tensor

CENTER_RADIUS = 2.5  # in strides
MAX_ANCHORS_PER_BOX = 10
OUTSIDE_COST = 100_000.0
MAX_PAIRS_PER_CHUNK = 2**25  # of boxes and anchors; bounds the memory


class Anchors(NamedTuple):
    cells: Tensor  # (A, 2): column and row in the level's grid
    strides: Tensor  # (A, 1)


class Assignment(NamedTuple):
    """Each is (B, A). `box_index` and `iou` are valid only where `is_positive`."""

    is_positive: Tensor
    box_index: Tensor
    iou: Tensor


@torch.no_grad()
def assign_anchors(boxes: Tensor, logits: Tensor, labels: Tensor, anchors: Anchors) -> Assignment:
    """Assign anchors to ground-truth boxes.

    `boxes` is (B, A, 4) as cx, cy, w, h; `logits` is (B, A, 1 + classes), objectness first;
    `labels` is (B, G, 5) as class, cx, cy, w, h, padded with zeros.
    """
    chunk_size = max(MAX_PAIRS_PER_CHUNK // (labels.shape[1] * boxes.shape[1]), 1)
    splits = boxes.split(chunk_size), logits.split(chunk_size), labels.split(chunk_size)
    assignments = [_assign_chunk(*chunk, anchors) for chunk in zip(*splits, strict=True)]
    return Assignment(*(torch.cat(field) for field in zip(*assignments, strict=True)))


def _assign_chunk(boxes: Tensor, logits: Tensor, labels: Tensor, anchors: Anchors) -> Assignment:
    # From here on, pairs are laid out as (B, G, A).
    x, y = ((anchors.cells + 0.5) * anchors.strides).T.contiguous()
    radius = CENTER_RADIUS * anchors.strides[:, 0]
    cx, cy, width, height = labels[..., 1:, None].unbind(2)
    margin_px = 2 * anchors.strides.max()
    extent = ((anchors.cells + 1) * anchors.strides).amax(0)
    centers = labels[..., 1:3]
    in_range = ((centers > -margin_px) & (centers < extent + margin_px)).all(2)
    is_valid = ((labels.sum(2) > 0) & in_range)[..., None]

    dx, dy = (x - cx).abs_(), (y - cy).abs_()
    in_box = (dx < width / 2) & (dy < height / 2)
    in_center = torch.maximum(dx, dy) < radius
    is_candidate = ((in_box | in_center) & is_valid).any(1, keepdim=True) & is_valid

    iou = _compute_pairwise_iou(labels[..., 1:], boxes).nan_to_num_().mul_(is_candidate)
    cost = _compute_class_cost(logits, labels[..., 0].long()).sub_((iou + 1e-8).log_(), alpha=3)
    cost.add_(~(in_box & in_center), alpha=OUTSIDE_COST).masked_fill_(~is_candidate, torch.inf)

    max_k = min(MAX_ANCHORS_PER_BOX, boxes.shape[1])
    iou_sum = iou.topk(max_k, sorted=False).values.sum(2, keepdim=True)
    dynamic_k = iou_sum.int().clamp(min=1) * is_valid
    top_anchors = cost.topk(max_k, largest=False).indices.flatten(1)
    top_k_mask = (torch.arange(max_k, device=cost.device) < dynamic_k).long()

    # An anchor that several boxes selected goes to the box of lowest cost, among all boxes.
    box_indices = torch.arange(labels.shape[1], device=cost.device)[:, None] * top_k_mask
    zeros = top_k_mask.new_zeros(boxes.shape[:2])
    match_count = zeros.scatter_add(1, top_anchors, top_k_mask.flatten(1))
    matched_box = zeros.scatter_add(1, top_anchors, box_indices.flatten(1))
    box_index = torch.where(match_count > 1, cost.min(1).indices, matched_box)
    return Assignment(match_count > 0, box_index, iou.gather(1, box_index[:, None])[:, 0])


def _compute_pairwise_iou(labels: Tensor, boxes: Tensor) -> Tensor:
    a, b = labels[..., None].unbind(2), boxes.transpose(1, 2).contiguous()[:, None].unbind(2)
    overlap_x, overlap_y = (
        torch.minimum(a[axis] + a[axis + 2] / 2, b[axis] + b[axis + 2] / 2)
        .sub_(torch.maximum(a[axis] - a[axis + 2] / 2, b[axis] - b[axis + 2] / 2))
        .clamp_(min=0)
        for axis in (0, 1)
    )
    overlap = overlap_x.mul_(overlap_y)
    return overlap / (a[2] * a[3] + b[2] * b[3]).sub_(overlap)


def _compute_class_cost(logits: Tensor, class_ids: Tensor) -> Tensor:
    """Cross-entropy against each box's one-hot class: a sum per anchor, plus a correction."""
    scores = logits.sigmoid()
    scores = (scores[..., 1:] * scores[..., :1]).sqrt_()
    log_negative = (1 - scores).log_().clamp_(min=-100)
    correction = (log_negative - scores.log_().clamp_(min=-100)).transpose(1, 2)
    image_index = torch.arange(len(class_ids), device=class_ids.device)[:, None]
    return correction[image_index, class_ids].sub_(log_negative.sum(2)[:, None])
