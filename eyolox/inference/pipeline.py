"""From frames to results, in order, with reading and inference overlapped."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from eyolox.concurrency import prefetch_map
from eyolox.errors import EyoloxError
from eyolox.imaging.header import ImageError
from eyolox.inference.results import Result
from eyolox.inference.tracking import Tracker
from eyolox.sources.frame import Frame
from eyolox.sources.reader import FrameStream

if TYPE_CHECKING:
    from supervision import Detections

type ResultStream = Generator[Result | EyoloxError]
type ErrorHandler = Callable[[EyoloxError], object]


def iter_results(
    frames: FrameStream,
    detect: Callable[[object], Detections],
    worker_count: int,
    tracker: Tracker | None,
) -> ResultStream:
    def process_frame(frame: Frame | EyoloxError) -> Result | EyoloxError:
        try:
            return Result(frame, detect(frame.content)) if isinstance(frame, Frame) else frame
        except ImageError as error:  # any other error is the model's, and ends the stream
            return error

    results = prefetch_map(process_frame, frames, worker_count, requires_flush)
    with closing(frames), closing(results):
        for result in results:
            if tracker and isinstance(result, Result):
                result = replace(result, detections=tracker(result.origin, result.detections))
            yield result


def requires_flush(item: Frame | Result | EyoloxError) -> bool:
    """Return whether prefetching must deliver `item` before it waits for the next one."""
    frame = item.origin if isinstance(item, Result) else item
    return isinstance(frame, EyoloxError) or frame.is_live


def handle_errors(results: ResultStream, on_error: ErrorHandler) -> Generator[Result]:
    with closing(results):
        for result in results:
            if isinstance(result, EyoloxError):
                on_error(result)
            else:
                yield result


def raise_error(error: EyoloxError) -> None:
    raise error
