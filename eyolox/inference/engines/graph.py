"""The computation that every engine and export runs: uint8 images in, final boxes out."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn
from torchvision.ops import nms
from yolox.models import YOLOX
from yolox.models.network_blocks import Focus

from eyolox.models.fusion import fuse

# torchvision compares every pair of boxes, where ONNX's operator stops at `max_detections`.
MAX_TORCH_CANDIDATES = 20_000


class RawGraph(nn.Module):
    """uint8 BGR (batch, height, width, 3) → YOLOX's undecoded (batch, anchors, 5 + classes)."""

    def __init__(self, network: nn.Module, *, pair_pixels: bool = True) -> None:
        """`pair_pixels` is faster on runtimes that use the channels-last layout of the images."""
        super().__init__()
        fused_network: YOLOX = fuse(deepcopy(network)).requires_grad_(False)
        fused_network.head.decode_in_inference = False
        self.network, self.strides = fused_network, tuple(fused_network.head.strides)
        for parent in list(fused_network.modules()):
            for name, child in parent.named_children():
                if type(child) is Focus and child.conv.conv.stride == (1, 1):
                    stem = _fuse_focus(child.conv.conv)
                    layers = _PixelPairConv(stem) if pair_pixels else stem, child.conv.act
                    setattr(parent, name, nn.Sequential(*layers))

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images.to(next(self.parameters()).dtype).permute(0, 3, 1, 2))


class DetectionGraph(nn.Module):
    """`RawGraph` and decoding."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.raw = RawGraph(network)

    def compute_candidates(self, images: Tensor) -> tuple[Tensor, ...]:
        """Like `decode_outputs`. The shapes are static, so a CUDA graph can capture this."""
        return decode_outputs(self.raw(images), images.shape[1], images.shape[2], self.raw.strides)


def decode_outputs(
    raw: Tensor, height: int, width: int, strides: Sequence[int]
) -> tuple[Tensor, ...]:
    """Return each anchor's clipped xyxy box, class-offset box, score and best class, in fp32."""
    fields = raw.transpose(1, 2)  # as the head computes it, so that the transposes cancel
    class_scores, class_ids = fields[:, 5:].max(1)
    regression = fields[:, :5].float()
    levels = []
    for stride in strides:
        axes = [torch.arange(size // stride, device=raw.device) for size in (height, width)]
        rows, columns = torch.meshgrid(axes, indexing="ij")
        levels.append(torch.stack([columns, rows, torch.full_like(rows, stride)]).flatten(1))
    anchors = torch.cat(levels, 1).float()  # column, row and stride
    centers = (regression[:, :2] + anchors[:2]) * anchors[2:]
    half_sizes = regression[:, 2:4].exp() * (anchors[2:] / 2)
    corners = torch.cat([centers - half_sizes, centers + half_sizes], 1).relu()
    input_size_wh = (anchors[:2, -1:] + 1) * strides[-1]
    boxes_xyxy = torch.minimum(corners, input_size_wh.repeat(2, 1)).transpose(1, 2)
    # With an offset per class, different classes never overlap, so one NMS pass covers them all.
    nms_boxes = boxes_xyxy + class_ids[..., None].float() * input_size_wh.max()
    return boxes_xyxy, nms_boxes, regression[:, 4] * class_scores.float(), class_ids


def non_max_suppression(
    boxes: Tensor, scores: Tensor, conf: Tensor, iou: Tensor, max_detections: Tensor
) -> Tensor:
    """Return rows of (image, 0, anchor) by descending score, as ONNX's operator for one class."""
    kept_indices = []
    for image_id, (image_boxes, (image_scores,)) in enumerate(zip(boxes, scores, strict=True)):
        rows = (image_scores > float(conf)).nonzero()[:, 0]
        if len(rows) > MAX_TORCH_CANDIDATES:
            rows = rows[image_scores[rows].topk(MAX_TORCH_CANDIDATES).indices]
        rows = rows[nms(image_boxes[rows], image_scores[rows], float(iou))[: int(max_detections)]]
        kept_indices.append(torch.stack([torch.full_like(rows, image_id), rows * 0, rows], 1))
    return torch.cat(kept_indices)


def select_detections(
    boxes_xyxy: Tensor, scores: Tensor, class_ids: Tensor, kept_indices: Tensor
) -> tuple[Tensor, ...]:
    """Return the fields of `Boxes` for `kept_indices`, the output of `non_max_suppression`."""
    image_ids = kept_indices[:, 0]
    rows = image_ids * scores.shape[1] + kept_indices[:, 2]
    columns = (
        tensor.flatten(0, 1).index_select(0, rows) for tensor in (boxes_xyxy, scores, class_ids)
    )
    return *columns, image_ids


def _fuse_focus(conv: nn.Conv2d) -> nn.Conv2d:
    """Merge Focus's 2×2 slicing and its k×k `conv` into one 2k×2k convolution of stride 2."""
    size = 2 * conv.kernel_size[0]
    merged_conv = nn.Conv2d(
        conv.in_channels // 4, conv.out_channels, size, 2, 2 * int(conv.padding[0])
    )
    # Focus orders its channels by column phase, then row phase, then color.
    weight = conv.weight.unflatten(1, (2, 2, -1)).permute(0, 3, 4, 2, 5, 1)
    merged_conv.weight = nn.Parameter(weight.reshape(merged_conv.weight.shape), requires_grad=False)
    merged_conv.bias = conv.bias
    return merged_conv


class _PixelPairConv(nn.Module):
    """A convolution of stride 2 that reads two adjacent pixels as one with twice the channels.

    OpenVINO then reads the image in its memory layout. With 3 channels, it transposes it twice.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        weight = conv.weight.unflatten(3, (-1, 2)).permute(0, 4, 1, 2, 3).flatten(1, 2)
        self.weight, self.bias = nn.Parameter(weight.contiguous(), requires_grad=False), conv.bias
        self.padding = int(conv.padding[0]), int(conv.padding[1]) // 2

    def forward(self, x: Tensor) -> Tensor:
        rows = x.permute(0, 2, 3, 1)
        pairs = rows.reshape(rows.shape[0], rows.shape[1], -1, self.weight.shape[1])
        return torch.conv2d(pairs.permute(0, 3, 1, 2), self.weight, self.bias, (2, 1), self.padding)
