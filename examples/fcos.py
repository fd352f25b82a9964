"""EYOLOX's neck in torchvision's FCOS, on a pretrained timm backbone. Needs `pip install timm`."""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead

from eyolox.data.dataset import Split
from eyolox.data.hold_out import ensure_validation
from eyolox.data.load import load_dataset
from eyolox.evaluation.report import build_report
from eyolox.imaging.images import read_image
from eyolox.models import EYOLOXNeck


class Features(nn.Module):
    """Backbone and neck. FCOS shares its head between levels, so they end at one width."""

    out_channels = 64

    def __init__(self, backbone: str, pretrained: bool) -> None:
        super().__init__()
        body: Any = timm.create_model(
            backbone, pretrained, features_only=True, out_indices=(2, 3, 4)
        )
        self.neck = EYOLOXNeck(body, body.feature_info.channels())
        self.projections = nn.ModuleList(
            nn.Conv2d(channels, self.out_channels, 1) for channels in self.neck.out_channels
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return {str(i): self.projections[i](level) for i, level in enumerate(self.neck(images))}


def build_model(num_classes: int, size: int, pretrained: bool = True) -> FCOS:
    return FCOS(
        Features("resnet18.a1_in1k", pretrained),
        num_classes,
        min_size=size,
        max_size=size,
        anchor_generator=AnchorGenerator(((8,), (16,), (32,)), ((1.0,),) * 3),
        head=FCOSHead(Features.out_channels, 1, num_classes, num_convs=2),
    )


def load_sample(split: Split, index: int) -> tuple[Tensor, dict[str, Tensor]]:
    rows, image_rgb = (
        split.get_box_slice(index),
        read_image(split.images[index].path)[..., ::-1].copy(),
    )
    boxes, labels = torch.tensor(split.boxes_xyxy[rows]), torch.tensor(split.class_ids[rows])
    image = torch.from_numpy(image_rgb).permute(2, 0, 1) / 255
    return image, {"boxes": boxes.float(), "labels": labels}


def train_model(model: FCOS, split: Split, steps: int, batch_size: int = 4) -> Iterator[float]:
    """Train, and yield each step's loss."""
    optimizer = torch.optim.AdamW(model.train().parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, steps, pct_start=0.1)
    for indices in torch.randint(len(split), (steps, batch_size)).tolist():
        images, targets = zip(*(load_sample(split, index) for index in indices), strict=True)
        loss = torch.stack([*model(images, targets).values()]).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        yield loss.item()


@torch.no_grad()
def compute_ap50(model: FCOS, split: Split) -> float:
    outputs = (model.eval()([load_sample(split, index)[0]])[0] for index in range(len(split)))
    rows = [np.column_stack([f["boxes"], f["scores"], f["labels"]]) for f in outputs]
    return build_report(split, rows)["AP50"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a COCO, VOC or YOLO dataset")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--size", type=int, default=256)
    args = parser.parse_args()
    torch.manual_seed(0)
    data = ensure_validation(load_dataset(args.data))
    model = build_model(len(data.classes), args.size)
    for step, loss in enumerate(train_model(model, data.split("train"), args.steps), 1):
        if step % 20 == 0:
            print(f"step {step}: loss {loss:.3f}")
    print(f"AP50 {compute_ap50(model, data.split('val')):.3f}")


if __name__ == "__main__":
    main()
