"""Detections as a dataset for `eyolox train`: the images, and labels in any format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
from loguru import logger

from eyolox.data.writers import WRITERS, Box, DatasetWriter
from eyolox.filesystem import write_atomically
from eyolox.imaging.images import IMAGE_SUFFIXES
from eyolox.inference.results import Result
from eyolox.outputs import claim_new_path
from eyolox.prediction.writers import Writer


class LabelWriter(Writer):
    """Writes a new directory that is named after `format`, with a copy of each image or frame."""

    def __init__(self, parent: Path, format: str, class_names: Mapping[int, str]) -> None:
        """`class_names` has the model's classes that may be detected, by id."""
        self._parent, self._format, self._class_names = parent, format, class_names
        self._class_indices = {class_id: index for index, class_id in enumerate(class_names)}
        self._writer: DatasetWriter | None = None

    def write(self, result: Result, annotated_image: Any) -> None:
        if self._writer is None:
            with claim_new_path(self._parent / self._format) as directory:
                classes = list(self._class_names.values())
                self._writer = WRITERS[self._format](directory, classes, _write_file)
                self._writer.mark_model_labelled()
            if directory.name != self._format:
                logger.warning(
                    f"{self._parent / self._format} exists: the labels go to {directory}."
                )
        frame, name = result.origin, result.origin.source.output_name
        stem = "_".join(name.with_suffix("").parts) + frame.name_suffix
        if frame.pixels is None and name.suffix.lower() in IMAGE_SUFFIXES:
            suffix, content = (
                name.suffix,
                frame.downloaded_bytes or Path(result.source).read_bytes(),
            )
        else:
            suffix, content = ".jpg", cv2.imencode(".jpg", result.image)[1].tobytes()
        boxes = [
            Box(record.xyxy, self._class_indices[record.class_id], score=record.score)
            for record in result.iter_records()
        ]
        self._writer.add_image("train", Path(stem + suffix), content, frame.read_size_hw(), boxes)
        self.closing_bytes = self._writer.closing_bytes

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def _write_file(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
