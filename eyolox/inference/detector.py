"""`eyolox.Detector`."""

import os
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, overload

import numpy as np
from loguru import logger
from numpy.typing import NDArray
from PIL import Image

from eyolox.checkpoints.model_spec import ModelSource
from eyolox.checkpoints.resolve import ModelFile, resolve_checkpoint
from eyolox.concurrency import prefetch_map
from eyolox.errors import EyoloxError
from eyolox.imaging.images import read_image_reduced, to_bgr
from eyolox.imaging.sizes import Size
from eyolox.imaging.tiles import FULL_IMAGE_SCALE
from eyolox.inference import pipeline
from eyolox.inference.engines.factory import load_engine
from eyolox.inference.engines.protocol import Engine, Thresholds
from eyolox.inference.metadata import ModelInfo
from eyolox.inference.options import Classes, DetectionOptions, apply_options
from eyolox.inference.results import Result
from eyolox.inference.tiling import detect_at_scales
from eyolox.inference.tracking import MIN_TRACKING_CONF, Tracker
from eyolox.sources.discovery import Sources, find_sources
from eyolox.sources.reader import DEFAULT_TIMEOUT_SECONDS, FrameStream, download_image, read_sources
from eyolox.sources.urls import is_url

if TYPE_CHECKING:
    from supervision import Detections

MAX_WORKERS = 16  # each keeps an image in memory

ImageSource = str | os.PathLike[str] | bytes | bytearray | memoryview | NDArray[Any] | Image.Image


class Detector:
    """Detects objects on the fastest accurate engine available. Instances are thread-safe.

    Args:
        path: A checkpoint, a file from `eyolox export`, or an official COCO model, from
            `yolox-nano` to `yolox-x`. Default: `yolox-s`.
        model: The Exp file or Exp of a checkpoint with custom layers.
        conf: The confidence threshold. An export supplies the defaults of this, `nms` and
            `max_detections`, which are otherwise 0.25, 0.45 and 300.
        nms: The IoU threshold of NMS, which is applied per class.
        classes: The names or ids of the classes to return. Default: all.
        agnostic_nms: Apply NMS across classes.
        size: The input size, an int or (height, width), rounded up to 32. Default: the model's.
        max_detections: The maximum number of boxes per image or, with `tile`, per tile.
        device: `cpu`, `cuda` or `cuda:N`. Default: a GPU if there is one; exports use the CPU.
        precision: `fp32` for full precision. Default: fp16 on a GPU, bf16 on a CPU that has it.
        tile: Split large images into tiles of the input size. Default: as the model was trained.
        names: The class names in class-id order, for a checkpoint that records none.
    """

    def __init__(
        self,
        path: ModelFile = None,
        model: ModelSource = None,
        *,
        conf: float | None = None,
        nms: float | None = None,
        classes: Classes = None,
        agnostic_nms: bool = False,
        size: Size | None = None,
        max_detections: int | None = None,
        device: str | None = None,
        precision: str | None = None,
        tile: bool | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        options: dict[str, Any] = {"conf": conf, "nms": nms, "max_detections": max_detections}
        options = {name: value for name, value in options.items() if value is not None}
        Thresholds(**options)  # validates them before the model is loaded
        file, model = resolve_checkpoint(path, model)
        self._engine_arguments = model, size, device, precision
        self._path, self._names, self._tile = file.absolute(), names, tile
        self._engine_and_info = self._load_model(file)
        defaults = Thresholds(self.info.conf, self.info.nms, self.info.max_detections)
        self._thresholds = replace(defaults, agnostic_nms=agnostic_nms, **options)
        self.classes = classes
        self._should_report_limit = True

    def __getstate__(self) -> dict[str, Any]:
        """A copy loads the model at first use, since an error in unpickling would hang a pool."""
        return {name: value for name, value in vars(self).items() if name != "_engine_and_info"}

    @cached_property
    def _engine_and_info(self) -> tuple[Engine, ModelInfo]:
        return self._load_model(self._path)

    def _load_model(self, path: Path) -> tuple[Engine, ModelInfo]:
        engine, info = load_engine(path, *self._engine_arguments)
        return engine, info.with_class_names(self._names)

    @property
    def conf(self) -> float:
        return self._thresholds.conf

    @conf.setter
    def conf(self, value: float) -> None:
        self._thresholds = apply_options(self._thresholds, self.class_names, conf=value)

    @property
    def nms(self) -> float:
        return self._thresholds.nms

    @nms.setter
    def nms(self, value: float) -> None:
        self._thresholds = apply_options(self._thresholds, self.class_names, nms=value)

    @property
    def max_detections(self) -> int:
        return self._thresholds.max_detections

    @max_detections.setter
    def max_detections(self, value: int) -> None:
        self._thresholds = apply_options(self._thresholds, self.class_names, max_detections=value)

    @property
    def classes(self) -> Classes:
        return self._thresholds.classes

    @classes.setter
    def classes(self, value: Classes) -> None:
        self._thresholds = apply_options(self._thresholds, self.class_names, classes=value)

    @property
    def agnostic_nms(self) -> bool:
        return self._thresholds.agnostic_nms

    @agnostic_nms.setter
    def agnostic_nms(self, value: bool) -> None:
        self._thresholds = apply_options(self._thresholds, self.class_names, agnostic_nms=value)

    @property
    def engine(self) -> Engine:
        return self._engine_and_info[0]

    @property
    def info(self) -> ModelInfo:
        return self._engine_and_info[1]

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.info.class_names

    @property
    def input_size(self) -> tuple[int, int]:
        """(height, width)."""
        return self.info.input_size

    @cached_property
    def tile_scales(self) -> tuple[float, ...]:
        default_scales = (1.0, FULL_IMAGE_SCALE) if self._tile else ()
        return () if self._tile is False else self.info.tile_scales or default_scales

    @cached_property
    def _class_name_array(self) -> NDArray[np.str_]:
        return np.array(self.class_names)

    @property
    def worker_count(self) -> int:
        """Two threads per concurrent engine call. An image's tiles have a separate thread pool."""
        return 2 if self.tile_scales else min(2 * self.engine.concurrency, MAX_WORKERS)

    @overload
    def __call__(self, image: ImageSource, **options: Unpack[DetectionOptions]) -> Detections: ...

    @overload
    def __call__(
        self, image: list[Any] | tuple[ImageSource, ...], **options: Unpack[DetectionOptions]
    ) -> list[Detections]: ...

    def __call__(self, image: Any, **options: Unpack[DetectionOptions]) -> Any:
        """Return the detections by descending score, in EXIF-transposed pixel coordinates.

        `image` is a path, a URL, a file's bytes, a BGR array or a PIL image. A list returns a list.
        """
        detect = partial(
            self._detect_image, apply_options(self._thresholds, self.class_names, **options)
        )
        if isinstance(image, list | tuple):
            return list(prefetch_map(detect, image, self.worker_count))
        return detect(image)

    def stream(
        self,
        source: Sources,
        track: bool = False,
        *,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        stride: int = 1,
        on_error: pipeline.ErrorHandler = pipeline.raise_error,
        **options: Unpack[DetectionOptions],
    ) -> Generator[Result]:
        """Yield a result for each image or frame, in order and in constant memory.

        Args:
            source: A file, directory, glob, camera index or URL, or a list of them.
            track: Assign each object a `tracker_id`, which is -1 in its first frame.
            timeout: The seconds to wait for a frame from a camera or URL, while reconnecting.
            stride: Read every `stride`th frame of a video or camera. Still images are all read.
            on_error: Receives the error of each unreadable source, which is then skipped.
        """
        listing = find_sources(source)
        results = self.detect_frames(
            read_sources(listing.sources, timeout, stride), track, **options
        )
        for error in listing.errors:
            on_error(error)
        listing.log_skipped_files()
        return pipeline.handle_errors(results, on_error)

    def detect_frames(
        self, frames: FrameStream, track: bool, **options: Unpack[DetectionOptions]
    ) -> pipeline.ResultStream:
        """Map the output of `read_sources` to results. Errors keep their position in the stream."""
        thresholds, tracker = apply_options(self._thresholds, self.class_names, **options), None
        if track:
            tracker = Tracker(thresholds.conf)
            thresholds = replace(thresholds, conf=min(thresholds.conf, MIN_TRACKING_CONF))
        detect = partial(self._detect_image, thresholds)
        return pipeline.iter_results(frames, detect, self.worker_count, tracker)

    def _report_limit(self, count: int, min_score: float) -> None:
        """Warn once if the default limit has removed boxes that `conf` would keep."""
        if (
            self._should_report_limit
            and count == self.info.max_detections
            and min_score > self.conf
        ):
            self._should_report_limit = False
            logger.warning(
                f"{'A tile' if self.tile_scales else 'An image'} has reached the limit of "
                f"{count:,} detections, so objects may be missing. Raise --max-detections."
            )

    def _detect_image(self, thresholds: Thresholds, image: object) -> Detections:
        if isinstance(image, str) and is_url(image):
            image = download_image(image)
        if isinstance(image, bytearray | memoryview):
            image = bytes(image)
        if isinstance(image, str | os.PathLike | bytes):
            target_hw = None if self.tile_scales else self.input_size
            pixels, full_hw = read_image_reduced(image, target_hw)
        elif isinstance(image, np.ndarray | Image.Image):
            pixels, full_hw = to_bgr(image), None
        else:
            raise EyoloxError(
                "Expected image to be a path, a URL, a file's bytes, a BGR array or a PIL image; "
                f"got {type(image).__name__}."
            )
        rows = detect_at_scales(
            self.engine,
            thresholds,
            self.input_size,
            self.tile_scales,
            pixels,
            full_hw,
            self._report_limit,
        )

        from supervision import Detections

        class_ids = rows[:, 5].astype(np.int64)
        data: Any = {"class_name": self._class_name_array[class_ids]}
        return Detections(rows[:, :4].copy(), None, rows[:, 4].copy(), class_ids, data=data)
