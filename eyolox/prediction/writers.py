"""Writers for annotated images and videos, a window and JSON Lines. None replaces a file."""

import json
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from io import FileIO
from pathlib import Path
from typing import Any

import cv2
from loguru import logger

from eyolox.errors import EyoloxError
from eyolox.imaging.images import WRITABLE_SUFFIXES, ImageBGR, write_image
from eyolox.inference.results import Result
from eyolox.outputs import claim_new_path
from eyolox.sources.frame import Source

_VIDEO_BUFFER_BYTES, _INDEX_BYTES_PER_FRAME = 1 << 19, 32
_QUIT_KEYS = (27, ord("q"), ord("Q"))


class Writer:
    needs_annotated_image = False
    closing_bytes = 0  # an upper bound on the disk space that `close` needs

    def write(self, result: Result, annotated_image: Any) -> None:
        """`annotated_image` is `result.plot()`, or None if no writer needs it."""
        raise NotImplementedError

    def close(self) -> None:
        """Flush and close any open file."""


class AnnotatedImageWriter(Writer):
    """Writes an image for each still image, and with `as_video` a video for each other source."""

    needs_annotated_image = True

    def __init__(self, directory: Path, as_video: bool = True) -> None:
        self._directory, self._as_video, self._video_context = directory, as_video, ExitStack()
        self._source: Source | None = None
        self._write_frame: Callable[[ImageBGR, float], None]

    def write(self, result: Result, annotated_image: Any) -> None:
        frame = result.origin
        path = self._directory / frame.source.output_name
        is_new_source, self._source = frame.source != self._source, frame.source
        if is_new_source:
            self.close()
        if frame.index is not None and not self._as_video:
            path = path.with_name(f"{path.stem}{frame.name_suffix}.jpg")
        if frame.index is None or not self._as_video:
            suffix = "" if path.suffix.lower() in WRITABLE_SUFFIXES else ".jpg"
            with claim_new_path(path.with_name(path.name + suffix)) as path:
                write_image(path, annotated_image)
            return
        if is_new_source:
            from eyolox.prediction.video_writer import open_video_writer

            path = self._video_context.enter_context(claim_new_path(path.with_suffix(".mp4")))
            self._write_frame = self._video_context.enter_context(open_video_writer(path, frame))
        self._write_frame(annotated_image, frame.time_seconds)
        self.closing_bytes = _VIDEO_BUFFER_BYTES + _INDEX_BYTES_PER_FRAME * frame.index

    def close(self) -> None:
        self._video_context.close()


class WindowWriter(Writer):
    """Shows each frame, if OpenCV has a GUI. Esc or Q stops the run."""

    needs_annotated_image = True

    def write(self, result: Result, annotated_image: Any) -> None:
        if not self.needs_annotated_image:
            return
        try:
            cv2.imshow("EYOLOX", annotated_image)
        except cv2.error:
            logger.warning("This OpenCV build has no GUI. Add --save_result to get a video.")
            self.needs_annotated_image = False
            return
        if cv2.waitKey(1) in _QUIT_KEYS:
            raise KeyboardInterrupt


class JsonLinesWriter(Writer):
    """Writes a line for each image or frame, to a claimed `path` or else to stdout."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._file: FileIO | None = None

    def write(self, result: Result, annotated_image: Any) -> None:
        frame = result.origin
        entry: dict[str, Any] = {"source": frame.source.location}
        if frame.index is not None:
            entry |= {"frame": frame.index, "time": round(frame.time_seconds, 3)}
        entry["detections"] = [record._asdict() for record in result.iter_records()]
        if result.detections.tracker_id is None:
            for record in entry["detections"]:
                del record["track_id"]
        if self._path is None:
            print(json.dumps(entry), flush=True)
            return
        self._file = self._file or FileIO(self._path, "x")
        line, start_offset = f"{json.dumps(entry)}\n".encode(), self._file.tell()
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            self._file.truncate(start_offset)
            raise EyoloxError(f"Cannot write {self._file.name}: {error.strerror}.") from error

    def close(self) -> None:
        if self._file:
            self._file.close()


class CountWriter(Writer):
    """Logs the number of detections per class in each still image."""

    def write(self, result: Result, annotated_image: Any) -> None:
        if result.frame is None:
            counts = Counter(record.class_name for record in result.iter_records()).most_common()
            description = ", ".join(f"{count} {name}" for name, count in counts)
            logger.info(f"{result.source}: {description or 'no detections'}")
