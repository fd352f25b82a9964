"""Builders of small datasets. The default is a 200×100 image with a cat at `BOX`."""

import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from eyolox.data.load import load_dataset
from eyolox.errors import EyoloxError

BOX = (10, 10, 50, 40)
CAT = [("cat", *BOX)]
OTHER_CAT = [("cat", 60, 10, 100, 40)]
YOLO_CAT = "0 0.15 0.25 0.2 0.3\n"


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = json.dumps(content, ensure_ascii=False) if isinstance(content, dict) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_noise_image(path, size=(200, 100), orientation=None):
    """Write a noise image, seeded by the last components of `path` so that images differ."""
    rng = np.random.default_rng(zlib.crc32(os.fsencode("/".join(path.parts[-3:]))))
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = Image.fromarray(rng.integers(256, size=(*size[::-1], 3), dtype=np.uint8))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **({"exif": exif} if orientation else {}))
    return path


def make_coco(*file_names):
    return {
        "images": [
            {"id": id_, "file_name": name, "width": 200, "height": 100}
            for id_, name in enumerate(file_names, 1)
        ],
        "annotations": [make_annotation(id_) for id_ in range(1, len(file_names) + 1)],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
    }


def make_annotation(image_id=1, **overrides):
    defaults = {"category_id": 1, "bbox": [10, 10, 40, 30], "area": 1200, "iscrowd": 0}
    return {"id": 1, "image_id": image_id, **defaults, **overrides}


def make_voc_xml(filename="a.jpg", objects=CAT, extra_xml=""):
    tags = ("xmin", "ymin", "xmax", "ymax")
    body = "".join(
        f"<object><name>{name}</name>{extra_xml}<bndbox>"
        + "".join(f"<{tag}>{value + 1}</{tag}>" for tag, value in zip(tags, box, strict=True))
        + "</bndbox></object>\n"
        for name, *box in objects
    )
    size = "<size><width>200</width><height>100</height></size>"
    return f"<annotation>\n<filename>{filename}</filename>{size}\n{body}</annotation>\n"


def write_files(root, files):
    """Write a tree from {path: content}. Content None writes a noise image."""
    for name, content in files.items():
        write_noise_image(root / name) if content is None else write_file(root / name, content)
    return root


def list_boxes(split):
    """Return [(class name, x1, y1, x2, y2), …]."""
    corners = split.boxes_xyxy.round(6).tolist()
    return [(split.classes[i], *box) for i, box in zip(split.class_ids, corners, strict=True)]


def list_split_paths(dataset, root):
    return {
        name: [Path(image.path).relative_to(root).as_posix() for image in split.images]
        for name, split in dataset.splits.items()
    }


def get_load_error(path, **options):
    with pytest.raises(EyoloxError) as exc_info:
        load_dataset(path, **options)
    return str(exc_info.value)
