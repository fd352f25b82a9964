"""Selecting the reader for each type of source."""

from collections.abc import Generator, Iterable
from contextlib import closing
from functools import partial

from eyolox.errors import EyoloxError, OptionError
from eyolox.sources.background_reader import read_in_background
from eyolox.sources.discovery import make_url_source
from eyolox.sources.frame import Frame, Source

DEFAULT_TIMEOUT_SECONDS = 30.0  # without a frame from a camera or a URL
MAX_CONNECTION_TIMEOUT_SECONDS = 60.0

type FrameStream = Generator[Frame | EyoloxError]


def read_sources(sources: Iterable[Source], timeout: float, stride: int = 1) -> FrameStream:
    """Return every `stride`th frame of each source, in order. A failure ends with its error."""
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise OptionError(f"timeout must be a number of seconds above 0; got {timeout!r}.")
    if not isinstance(stride, int) or stride < 1:
        raise OptionError(f"stride must be a whole number of 1 or more; got {stride!r}.")
    return (
        item
        for source in sources
        for index, item in enumerate(_read_source(source, timeout))
        if index % stride == 0 or isinstance(item, EyoloxError)
    )


def download_image(url: str) -> bytes:
    with closing(_read_source(make_url_source(url), DEFAULT_TIMEOUT_SECONDS)) as frames:
        frame = next(frames)
    if isinstance(frame, EyoloxError):
        raise frame
    if frame.downloaded_bytes is None:
        raise EyoloxError(f"{frame.source.location} is a video. Read it with detector.stream().")
    return frame.downloaded_bytes


def _read_source(source: Source, timeout: float) -> FrameStream:
    if source.type == "image":
        yield Frame(source)
        return
    from eyolox.sources import network, video  # PyAV is slow to import

    try:
        if source.type == "video":
            yield from video.read_video(source)
        elif source.type == "camera":
            yield from read_in_background(source, partial(network.read_camera, source), timeout)
        else:  # a stalled connection times out early enough to reconnect within `timeout`
            connection_timeout = min(timeout / 3, MAX_CONNECTION_TIMEOUT_SECONDS)
            connect = partial(network.read_url, source, connection_timeout, {})
            yield from read_in_background(source, connect, timeout)
    except EyoloxError as error:
        yield error
