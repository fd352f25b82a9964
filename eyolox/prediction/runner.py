"""The prediction loop: sources → `Detector` → writers."""

import math
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loguru import logger
from tqdm import tqdm

from eyolox.concurrency import prefetch_map
from eyolox.distributed.signals import defer_stop_signal, interrupt_on_sigterm
from eyolox.errors import EyoloxError
from eyolox.inference.detector import Detector
from eyolox.inference.pipeline import ResultStream, requires_flush
from eyolox.inference.results import Result
from eyolox.prediction.selection import MIN_UNCERTAIN_CONF, select_results
from eyolox.prediction.writers import Writer
from eyolox.sources.discovery import SourceListing
from eyolox.sources.frame import Frame
from eyolox.sources.reader import DEFAULT_TIMEOUT_SECONDS, read_sources

INITIAL_SAMPLE_SIZE = 8  # frames kept to find the highest score; later, only powers of two


@dataclass
class Summary:
    folder: Path | None  # the output directory
    frames: int = 0  # including still images
    detections: int = 0
    unreadable: int = 0  # sources


def run_prediction(
    listing: SourceListing,
    detector: Detector,
    writers: Sequence[Writer],
    output_directory: Path | None,
    track: bool = False,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    stride: int = 1,
    select_count: int | None = None,
) -> Summary:
    """Log and count unreadable sources. After Ctrl-C, the outputs are complete up to that frame."""
    conf = min(detector.conf, MIN_UNCERTAIN_CONF) if select_count else detector.conf
    frames = read_sources(listing.sources, timeout, stride)
    results = detector.detect_frames(frames, track, conf=conf)
    results = _show_progress(results, len(listing.sources), stride)
    if select_count:
        results = select_results(results, select_count, detector.conf, detector.info)
    if any(writer.needs_annotated_image for writer in writers):
        worker_count = 1 if select_count else detector.worker_count  # Ctrl-C must drop no result
        annotated_results = prefetch_map(_annotate_result, results, worker_count, requires_flush)
    else:
        annotated_results = ((result, None) for result in results)
    summary, sampled_frames = (
        Summary(output_directory, unreadable=len(listing.errors)),
        list[Frame](),
    )
    for error in listing.errors:
        logger.error(str(error))
    with interrupt_on_sigterm(), ExitStack() as stack:
        stack.callback(_log_summary, summary, listing)
        stack.callback(_close_writers, writers)
        stack.enter_context(closing(results))
        for result, annotated_image in stack.enter_context(closing(annotated_results)):
            if isinstance(result, EyoloxError):
                logger.error(str(result))
                summary.unreadable += 1
                continue
            with defer_stop_signal():
                for writer in writers:
                    writer.write(result, annotated_image)
                summary.frames += 1
                summary.detections += len(result.detections)
                if output_directory:
                    _require_disk_space(output_directory, writers, result.origin)
            is_sampled = summary.frames <= INITIAL_SAMPLE_SIZE or summary.frames.bit_count() == 1
            if is_sampled and not summary.detections:
                sampled_frames.append(result.origin)
    if sampled_frames and not summary.detections:
        _log_highest_score(detector, sampled_frames, summary.frames)
    return summary


def _show_progress(results: ResultStream, total: int, stride: int) -> ResultStream:
    """`total` starts as the number of sources. 0 means unknown."""
    progress_bar = tqdm(total=total, unit="frame", mininterval=0.5, leave=False, disable=None)
    with closing(results), progress_bar:
        for result in results:
            if isinstance(result, Result) and (result.frame == 0 or result.origin.is_live):
                frame_count = math.ceil(result.origin.video_frame_count / stride)
                total = total + frame_count - 1 if total and frame_count else 0
                progress_bar.total = total or None
            progress_bar.update()
            yield result


def _close_writers(writers: Sequence[Writer]) -> None:
    with defer_stop_signal(), ExitStack() as stack:
        for writer in writers:
            stack.callback(writer.close)


def _require_disk_space(directory: Path, writers: Sequence[Writer], frame: Frame) -> None:
    """Stop while there is space for the ends of the files, without which they are unusable."""
    if closing_bytes := sum(writer.closing_bytes for writer in writers):
        free_bytes = shutil.disk_usage(directory).free
        if free_bytes < closing_bytes + math.prod(frame.read_size_hw()) * len(writers):
            raise EyoloxError(
                f"The disk of {directory} is nearly full, with {free_bytes / 1e6:.1f} MB free. "
                "The outputs are complete up to this frame."
            )


def _annotate_result(result: Result | EyoloxError) -> tuple[Result | EyoloxError, Any]:
    return result, result.plot() if isinstance(result, Result) else None


def _log_summary(summary: Summary, listing: SourceListing) -> None:
    location = f" Results are in {summary.folder}." if summary.folder and summary.frames else ""
    objects = "1 object" if summary.detections == 1 else f"{summary.detections:,} objects"
    frames = "1 image" if summary.frames == 1 else f"{summary.frames:,} images or frames"
    logger.info(f"Found {objects} in {frames}.{location}")
    listing.log_skipped_files()
    if summary.unreadable:
        logger.error(f"{summary.unreadable} of the sources could not be read in full: see above.")


def _log_highest_score(detector: Detector, sampled_frames: list[Frame], frame_count: int) -> None:
    results: Any = detector([frame.content for frame in sampled_frames], conf=0)
    max_score = max(detections.confidence.max(initial=0) for detections in results)
    scope_text = f" in {len(sampled_frames)} of them" if len(sampled_frames) < frame_count else ""
    if max_score == 0 and detector.classes is not None:
        logger.info(
            f"No box{scope_text} matches --classes, at any score. Omit it to see other classes."
        )
    else:
        logger.info(
            f"The highest score{scope_text} is {max_score:.3g}, and --conf is {detector.conf:g}. "
            "Lower --conf to get boxes with lower scores."
        )
