"""`eyolox.predict`."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from loguru import logger

from eyolox.checkpoints.resolve import ModelFile
from eyolox.data.names import LABEL_FORMATS
from eyolox.errors import EyoloxError, OptionError
from eyolox.inference.detector import Detector
from eyolox.outputs import claim_new_path
from eyolox.prediction.label_writer import LabelWriter
from eyolox.prediction.runner import Summary, run_prediction
from eyolox.prediction.writers import AnnotatedImageWriter, JsonLinesWriter, Writer
from eyolox.sources.discovery import Sources, find_sources
from eyolox.sources.reader import DEFAULT_TIMEOUT_SECONDS

OUTPUT_FORMATS = ("pictures", "jsonl", *LABEL_FORMATS)
DEFAULT_OUTPUT_DIRECTORY = Path("YOLOX_outputs", "predict")


def predict(
    sources: Sources,
    checkpoint: ModelFile = None,
    *,
    out: str | os.PathLike[str] | None = None,
    save: str | Sequence[str] | None = None,
    json: bool = False,
    track: bool = False,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    stride: int = 1,
    select: int | None = None,
    **detector_options: Any,
) -> Summary:
    """Detect objects in files, directories, globs, cameras and URLs, and write the results.

    Args:
        out: The output directory. Default: a new one in `YOLOX_outputs`.
        save: Any of `pictures`, `jsonl`, `coco`, `voc`, `yolo` and `labelme`.
            Default: the first two, or with `select`, `labelme`.
        json: Print JSON Lines. Files are then written only with `out` or `save`.
        select: Keep only this many images or frames: those that are most worth labelling.

    The other arguments are those of `Detector` and its `stream`. An unreadable source is logged
    and counted, and the remaining sources are processed.
    """
    if select is not None and (type(select) is not int or select < 1):
        raise OptionError(f"select must be an integer of 1 or more; got {select!r}.")
    if select and track:
        raise OptionError("select keeps separate frames, which have no tracks. Omit track.")
    if save is None:
        save = () if json and not out else "labelme" if select else OUTPUT_FORMATS[:2]
    formats = dict.fromkeys(map(str.strip, save.split(",") if isinstance(save, str) else save))
    if unknown_formats := formats.keys() - OUTPUT_FORMATS:
        raise OptionError(
            f"save must be among {', '.join(OUTPUT_FORMATS)}; got {min(unknown_formats)!r}."
        )
    out = out and Path(out).expanduser()
    listing = find_sources(sources, Path(out or DEFAULT_OUTPUT_DIRECTORY.parent))
    if not listing.sources:
        raise EyoloxError("\n".join(map(str, listing.errors)) or "sources is empty.")
    if stride != 1 and all(source.type == "image" for source in listing.sources):
        logger.info("stride applies to videos and cameras, so every image is read.")
    with ExitStack() as stack:
        directory = Path(out or DEFAULT_OUTPUT_DIRECTORY)
        if formats and not out:
            directory = stack.enter_context(claim_new_path(directory))
        json_lines_path = directory / "detections.jsonl"
        if formats:  # an unwritable directory fails here, before the model is loaded
            json_lines_path = stack.enter_context(claim_new_path(json_lines_path))
        detector = Detector(checkpoint, **detector_options)
        class_ids: Any = detector.classes or range(len(detector.class_names))
        class_names = {class_id: detector.class_names[class_id] for class_id in class_ids}
        writer_by_format: dict[str, Writer] = {
            "pictures": AnnotatedImageWriter(directory, as_video=not select),
            "jsonl": JsonLinesWriter(json_lines_path),
            **{format: LabelWriter(directory, format, class_names) for format in LABEL_FORMATS},
        }
        writers = [writer_by_format[format] for format in formats] + [JsonLinesWriter()] * json
        output_directory = directory if formats else None
        return run_prediction(
            listing, detector, writers, output_directory, track, timeout, stride, select
        )
