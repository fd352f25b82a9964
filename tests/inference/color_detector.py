"""An Exp with known outputs: one box around the red pixels (class 0), one around the green."""

import torch
from torch import nn

STRIDES = (8, 16, 32)
SCORES = (0.9, 0.6)
PIXEL_COUNT_THRESHOLD = 29


class ColorDetector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Identity(), nn.Module()
        self.head.strides, self.head.decode_in_inference = STRIDES, True
        self.scores = nn.Parameter(torch.tensor(SCORES))

    def forward(self, images):
        masks = self.compute_masks(self.backbone(images).float())
        (x1, x2), (y1, y2) = compute_extent(masks.amax(2)), compute_extent(masks.amax(3))
        sizes = torch.stack([x2 - x1, y2 - y1], 2).clamp(min=1)
        centers = torch.stack([x1 + x2, y1 + y2], 2) / 2
        if not self.head.decode_in_inference:  # relative to the first two anchors
            columns = torch.arange(2, device=images.device).float()
            centers, sizes = centers / 8 - torch.stack([columns, columns * 0], 1), (sizes / 8).log()
        scores = (masks.sum((2, 3)) > PIXEL_COUNT_THRESHOLD).float() * self.scores.float()
        classes = torch.eye(2, device=images.device) + 0 * centers
        predictions = torch.cat([centers, sizes, scores[..., None], classes], 2)
        anchor_count = sum((images.shape[2] // s) * (images.shape[3] // s) for s in STRIDES)
        return nn.functional.pad(predictions, (0, 0, 0, anchor_count - 2))

    def compute_masks(self, images):
        blue, green, red = images[:, 0], images[:, 1], images[:, 2]
        return torch.stack([red - blue > 127, green - blue > 127], 1).float()


def compute_extent(mask):
    positions = torch.arange(mask.shape[2], device=mask.device).float()
    return (positions + (1 - mask) * 1e4).amin(2), ((positions + 1) * mask).amax(2)


class Exp:
    num_classes, test_size = 2, (128, 128)

    def __init__(self, model_type=ColorDetector):
        self.model = model_type()

    def get_model(self):
        return self.model
