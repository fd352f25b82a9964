"""An Exp that detects each red cell, with one layer that fails under INT8 quantization."""

import torch
from torch import nn

from tests.inference import color_detector

CELL_SIZE = 16


class QuantizationSensitiveModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Conv2d(3, 2, CELL_SIZE, CELL_SIZE), nn.Module()
        self.head.strides, self.head.decode_in_inference = (CELL_SIZE,), True
        self.sensitive_conv = nn.Conv2d(2, 2, 1)
        self.head.obj_preds = nn.ModuleList([nn.Conv2d(2, 6, 1)])
        self.requires_grad_(False)
        for parameter in self.parameters():
            parameter.zero_()
        self.backbone.weight[0, 2] = 1 / (255 * CELL_SIZE**2)  # red intensity, from 0 to 1
        self.backbone.bias[1] = 1e4  # unused, but it widens the range of the next layer's input
        self.sensitive_conv.weight[0, 0] = 1
        self.head.obj_preds[0].weight[4, 0] = 9
        self.head.obj_preds[0].bias[:] = torch.tensor([0.5, 0.5, 0, 0, -7, 5])

    def forward(self, images):
        grid = self.head.obj_preds[0](self.sensitive_conv(self.backbone(images).relu()).relu())
        centers, sizes, scores = grid[:, :2], grid[:, 2:4], grid[:, 4:].sigmoid()
        if self.head.decode_in_inference:
            cells = torch.meshgrid([torch.arange(grid.shape[2])] * 2, indexing="xy")
            centers, sizes = (centers + torch.stack(cells)) * CELL_SIZE, sizes.exp() * CELL_SIZE
        return torch.cat([centers, sizes, scores], 1).flatten(2).transpose(1, 2)


class Exp(color_detector.Exp):
    num_classes = 1

    def __init__(self):
        super().__init__(QuantizationSensitiveModel)
