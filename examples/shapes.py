"""A small generated dataset, in YOLOX's COCO layout: discs, squares and triangles on noise."""

import json
from pathlib import Path

import cv2
import numpy as np

CLASSES = ("disc", "square", "triangle")


def draw_image(rng: np.random.Generator, size_px: int) -> tuple[np.ndarray, list[tuple]]:
    """Return an image and its shapes as class, x, y, width. Colour is independent of class."""
    background = rng.integers(0, 90, (4, 4, 3), np.uint8)
    image = cv2.resize(background, (size_px, size_px)) + rng.integers(
        0, 20, (size_px, size_px, 3), np.uint8
    )
    shapes = []
    half_size = size_px // 2
    for quadrant in rng.permutation(4)[: rng.integers(1, 5)].tolist():
        class_id, width = (
            int(rng.integers(3)),
            2 * int(rng.integers(half_size // 5, half_size // 2)),
        )
        x, y = (
            half_size * cell + int(rng.integers(half_size - width)) for cell in divmod(quadrant, 2)
        )
        color, radius = rng.integers(130, 256, 3).tolist(), width // 2
        if CLASSES[class_id] == "disc":
            cv2.circle(image, (x + radius, y + radius), radius, color, -1, cv2.LINE_AA)
        elif CLASSES[class_id] == "square":
            cv2.rectangle(image, (x, y), (x + width - 1, y + width - 1), color, -1)
        else:
            corners = np.array([(x + radius, y), (x, y + width), (x + width, y + width)])
            cv2.fillConvexPoly(image, corners, color, cv2.LINE_AA)
        shapes.append((class_id, x, y, width))
    return image, shapes


def write_shapes(root: Path, counts: dict[str, int], size_px: int = 128, seed: int = 0) -> Path:
    """Write `counts[split]` images for each split, and return `root`."""
    rng = np.random.default_rng(seed)
    (root / "annotations").mkdir(parents=True, exist_ok=True)
    for split, count in counts.items():
        directory = root / f"{split}2017"
        directory.mkdir(exist_ok=True)
        images: list[dict] = []
        labels: list[dict] = []
        for image_id in range(1, count + 1):
            image, shapes = draw_image(rng, size_px)
            name = f"{split}_{image_id:04}.jpg"
            cv2.imwrite(str(directory / name), image)
            images.append({"id": image_id, "file_name": name, "width": size_px, "height": size_px})
            for class_id, x, y, width in shapes:
                box = {"bbox": [x, y, width, width], "area": width**2, "iscrowd": 0}
                ids = {"id": len(labels) + 1, "image_id": image_id, "category_id": class_id + 1}
                labels.append(ids | box)
        categories = [{"id": index + 1, "name": name} for index, name in enumerate(CLASSES)]
        coco = {"images": images, "annotations": labels, "categories": categories}
        (root / "annotations" / f"instances_{directory.name}.json").write_text(json.dumps(coco))
    return root
