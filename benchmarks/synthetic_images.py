"""Synthetic JPEG images with realistic decoding cost, and random labels."""

import json
from pathlib import Path

import cv2
import numpy as np


def make_photo(size_hw: tuple[int, int], seed: int = 0) -> np.ndarray:
    """Return a smooth image with noise: about 2 bits per pixel as a JPEG, like a photo."""
    rng = np.random.default_rng(seed)
    colors = cv2.resize(rng.integers(20, 220, (40, 40, 3), np.uint8), size_hw[::-1])
    return colors + rng.integers(0, 12, (*size_hw, 1), np.uint8)


def write_photo_set(
    root: Path, count: int, size_hw: tuple[int, int], boxes: int, val_count: int = 1
) -> Path:
    """Write YOLOX's COCO layout with 80 classes, and `boxes` labels on each image."""
    rng, (height, width) = np.random.default_rng(0), size_hw
    categories = [{"id": id_, "name": f"class {id_}"} for id_ in range(1, 81)]
    (root / "annotations").mkdir(parents=True)
    for split, image_count in {"train2017": count, "val2017": val_count}.items():
        (root / split).mkdir()
        records: list[dict] = []
        labels: list[dict] = []
        for id_ in range(1, image_count + 1):
            name = f"{id_}.jpg"
            cv2.imwrite(str(root / split / name), make_photo(size_hw, rng.integers(2**31).item()))
            records.append({"id": id_, "file_name": name, "height": height, "width": width})
            for box in rng.uniform(0.03, [0.7, 0.7, 0.3, 0.3], (boxes, 4)) * ([width, height] * 2):
                ids = {"id": len(labels) + 1, "image_id": id_, "category_id": len(labels) % 80 + 1}
                labels.append({**ids, "bbox": box.tolist(), "area": box[2] * box[3], "iscrowd": 0})
        coco = {"images": records, "annotations": labels, "categories": categories}
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(coco))
    return root
