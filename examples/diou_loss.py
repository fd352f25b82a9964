"""An Exp that replaces YOLOX's box loss with Distance-IoU (Zheng et al., AAAI 2020)."""

from torch import Tensor, nn
from torchvision.ops import box_convert, distance_box_iou_loss

from eyolox.training.exp import EYOLOXExp


class DistanceIoULoss(nn.Module):
    def forward(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """Take (positive anchors, 4) as center and size in pixels, and return a loss for each."""
        boxes = (box_convert(x.float(), "cxcywh", "xyxy") for x in (predictions, targets))
        return distance_box_iou_loss(*boxes)


class Exp(EYOLOXExp):
    def __init__(self) -> None:
        super().__init__("yolox-nano")
        self.pretrained = "official"

    def get_model(self) -> nn.Module:
        model = super().get_model()
        model.get_submodule("head").iou_loss = DistanceIoULoss()
        return model
