"""One writer for each label format. Each writes a dataset image by image."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import yaml
from lxml import etree
from lxml.builder import E

from eyolox.data.coco_export import make_coco_document, to_coco_box
from eyolox.data.dataset import ImageRecord
from eyolox.data.file_index import MODEL_LABELLED
from eyolox.errors import EyoloxError
from eyolox.filesystem import iter_numbered_paths

# Label readers take a backslash for a separator, strip spaces, and skip hidden files.
_UNPORTABLE_CHARACTERS = re.compile(r"[\\\x00-\x1f\ufffd]|^[\s.]")
_MAX_STEM_BYTES, _MAX_COCO_RECORD_BYTES = 200, 256
_MARKER_TEXT = """These labels are a model's detections. While this file exists, commands say so,
and a dataset that contains this directory skips it. Delete it once you have checked them.
"""


class Box(NamedTuple):
    xyxy: Sequence[float]
    class_id: int
    area: float | None = None  # of its mask
    crowd: bool = False
    difficult: bool = False
    score: float | None = None


class DatasetWriter:
    image_directory: ClassVar = "{split}"  # with the labels, as LabelImg and LabelMe expect
    stored_flags: ClassVar[tuple[str, ...]] = ("difficult",)  # fields of `Box`
    closing_bytes = 0  # an upper bound on the disk space that `close` needs

    def __init__(
        self, directory: Path, classes: Sequence[str], write_file: Callable[[Path, bytes], object]
    ) -> None:
        self.directory, self.classes, self._write_file = directory, list(classes), write_file
        self._stems: set[str] = set()

    def mark_model_labelled(self) -> None:
        self._write_text(MODEL_LABELLED, _MARKER_TEXT)

    def add_image(
        self, split: str, name: Path, content: bytes, size_hw: Sequence[int], boxes: Sequence[Box]
    ) -> Path:
        """Write the image under `name` or a variant of it, and return its path."""
        # Labels are matched to images by stem, and some file systems ignore case.
        stem = os.fsencode(name.stem)[-_MAX_STEM_BYTES:].decode(errors="replace")
        stems = iter_numbered_paths(Path(_UNPORTABLE_CHARACTERS.sub("_", stem)))
        stem = next(path.name for path in stems if path.name.lower() not in self._stems)
        self._stems.add(stem.lower())
        path = self.directory / self.image_directory.format(split=split) / f"{stem}{name.suffix}"
        self._write_file(path, content)
        height, width = size_hw
        self._add_labels(split, ImageRecord(str(path), height, width, len(self._stems)), boxes)
        return path

    def close(self) -> None:
        """Write the labels that are still in memory."""

    def _add_labels(self, split: str, image: ImageRecord, boxes: Sequence[Box]) -> None:
        raise NotImplementedError

    def _write_text(self, path: str | Path, text: str) -> None:
        self._write_file(self.directory / path, text.encode())


class CocoWriter(DatasetWriter):
    image_directory, stored_flags = "images/{split}", ("crowd",)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._images: dict[str, list[ImageRecord]] = defaultdict(list)
        self._boxes: dict[str, list[dict[str, Any]]] = defaultdict(list)

    def _add_labels(self, split: str, image: ImageRecord, boxes: Sequence[Box]) -> None:
        self._images[split].append(image)
        for box in boxes:
            x1, y1, x2, y2 = box.xyxy
            xywh = _round_pixels([x1, y1, x2 - x1, y2 - y1])
            area = round(xywh[2] * xywh[3] if box.area is None else box.area, 2)
            fields = {"iscrowd": int(box.crowd)} | ({"score": box.score} if box.score else {})
            self._boxes[split].append(to_coco_box(image.id, box.class_id + 1, xywh, area, **fields))
        self.closing_bytes += _MAX_COCO_RECORD_BYTES * (1 + len(boxes))

    def close(self) -> None:
        for split, images in self._images.items():
            categories = enumerate(self.classes, 1)
            document = make_coco_document(split, images, self._boxes[split], categories)
            self._write_text(f"annotations/instances_{split}.json", json.dumps(document))


class YoloWriter(DatasetWriter):
    image_directory, stored_flags = "images/{split}", ()

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._split_directories: dict[str, str] = {}

    def _add_labels(self, split: str, image: ImageRecord, boxes: Sequence[Box]) -> None:
        if split not in self._split_directories:
            self._split_directories[split] = self.image_directory.format(split=split)
            config = {**self._split_directories, "names": self.classes}
            self._write_text(
                "data.yaml", yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
            )
        lines = []
        for (x1, y1, x2, y2), class_id, *_ in boxes:
            center = f"{(x1 + x2) / 2 / image.width:.8f} {(y1 + y2) / 2 / image.height:.8f}"
            size = f"{(x2 - x1) / image.width:.8f} {(y2 - y1) / image.height:.8f}"
            lines.append(f"{class_id} {center} {size}\n")
        self._write_text(f"labels/{split}/{Path(image.path).stem}.txt", "".join(lines))


class VocWriter(DatasetWriter):
    def _add_labels(self, split: str, image: ImageRecord, boxes: Sequence[Box]) -> None:
        size = E.size(E.width(str(image.width)), E.height(str(image.height)), E.depth("3"))
        root = E.annotation(E.folder(split), E.filename(Path(image.path).name), size)
        for box in boxes:
            corners = _round_pixels([value + 1 for value in box.xyxy])  # VOC counts from 1
            elements = map(E, ("xmin", "ymin", "xmax", "ymax"), map(str, corners), strict=True)
            try:
                name = E.name(self.classes[box.class_id])
            except ValueError:
                reason = f"XML cannot hold the class name {self.classes[box.class_id]!r}"
                raise EyoloxError(f"{reason}. Rename the class.") from None
            root.append(E.object(name, E.difficult(str(int(box.difficult))), E.bndbox(*elements)))
        text = etree.tostring(root, encoding="unicode", pretty_print=True)
        self._write_file(Path(image.path).with_suffix(".xml"), text.encode())


class LabelMeWriter(DatasetWriter):
    def _add_labels(self, split: str, image: ImageRecord, boxes: Sequence[Box]) -> None:
        shapes: list[dict[str, Any]] = [
            {
                "label": self.classes[box.class_id],
                "points": [_round_pixels(box.xyxy[:2]), _round_pixels(box.xyxy[2:])],
                "group_id": None,
                "shape_type": "rectangle",
                "flags": {},
                "difficult": box.difficult,  # these two are X-AnyLabeling's
                "score": box.score,
            }
            for box in boxes
        ]
        document: dict[str, Any] = {
            "version": "5.0.0",
            "flags": {},
            "shapes": shapes,
            "imagePath": Path(image.path).name,
            "imageData": None,
            "imageHeight": image.height,
            "imageWidth": image.width,
        }
        text = json.dumps(document, indent=2)
        self._write_file(Path(image.path).with_suffix(".json"), text.encode())


def _round_pixels(values: Sequence[float]) -> list[float]:
    """Whole numbers become integers, which are all that some VOC readers accept."""
    return [int(x) if x.is_integer() else x for x in (round(value, 3) for value in values)]


WRITERS = {"coco": CocoWriter, "voc": VocWriter, "yolo": YoloWriter, "labelme": LabelMeWriter}
