"""Reading the frames of one connection to a camera or a URL."""

import errno
import ssl
import time
import warnings
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import av
import cv2
from loguru import logger

from eyolox.errors import EyoloxError
from eyolox.imaging.header import MAX_IMAGE_BYTES
from eyolox.imaging.images import IMAGE_SUFFIXES, to_bgr
from eyolox.sources.discovery import detect_media_type
from eyolox.sources.frame import DownloadProgress, Frame, Source
from eyolox.sources.video import decode_frames, is_image_format, read_video

MAX_SEEN_FRAMES = 4096  # a live playlist lists only the last few seconds
_MIN_SEGMENT_SECONDS = 0.9
_MAX_EMBEDDED_IMAGES = 3  # a phone's photo may embed a depth or gain map
_FFMPEG_OPTIONS = {
    "protocol_whitelist": "http,https,httpproxy,tcp,tls,rtp,crypto",  # a playlist may name files
    "rtsp_transport": "tcp",  # UDP loses packets, and seldom passes a firewall or a container
    "allowed_media_types": "video",
    "analyzeduration": "1000000",  # microseconds; the analysis delays the first frames
    "tls_verify": "1",
}

type SeenFrames = dict[tuple[int | None, int], None]  # an ordered set of (timestamp, checksum)
type UrlFrames = Iterator[Frame | DownloadProgress]


class _NotStreamableError(ValueError):
    """The URL has to be downloaded before it can be decoded."""


def read_camera(source: Source) -> Generator[Frame]:
    camera = cv2.VideoCapture(int(source.location))
    try:
        start_time = time.monotonic()
        frame_rate = max(camera.get(cv2.CAP_PROP_FPS), 0) or Frame.frame_rate
        for index in count():
            success, pixels = camera.read()
            if not success:
                raise EyoloxError(
                    f"Camera {source.location} gives no {'more ' if index else ''}frames. "
                    "Check its index and cable, and that no other program is using it."
                )
            elapsed_seconds = time.monotonic() - start_time
            yield Frame(source, to_bgr(pixels), index, elapsed_seconds, frame_rate, is_live=True)
    finally:
        camera.release()


def read_url(
    source: Source, timeout: float, seen_frames: SeenFrames
) -> Generator[Frame | DownloadProgress]:
    """Read an image, a video file or a live stream. Reconnections share `seen_frames`."""
    url, source = source.url, replace(source, url="")  # results may be pickled
    try:
        with ExitStack() as stack:
            try:
                frames = _stream_frames(
                    stack.enter_context(_open_url(url, timeout)), source, seen_frames
                )
                first_frames = list(islice(frames, 1))
            except av.InvalidDataError, _NotStreamableError:
                if url.startswith("rtsp"):
                    raise
                stack.close()
                frames = _download_frames(
                    stack.enter_context(_open_url(url, timeout, "data")), source
                )
            else:
                yield from first_frames
            yield from frames
        return
    except av.ExitError:
        reason = f"it did not respond for {timeout:.3g} s"
    except (av.FFmpegError, ValueError) as error:
        reason = getattr(error, "strerror", str(error))
        if getattr(error, "errno", 0) == errno.EIO:
            reason = "the connection broke"
    # Raised outside the handler, so that it does not chain FFmpeg's error, which quotes the URL.
    raise EyoloxError(f"Cannot read {source.location}: {reason}.")


def _open_url(url: str, timeout: float, format: str | None = None) -> Any:
    ca_file = ssl.get_default_verify_paths().cafile
    options = _FFMPEG_OPTIONS | ({"ca_file": ca_file} if ca_file else {})
    # Every connection gets all options, since a server may redirect it to another protocol.
    # `catch_warnings` is not safe on this thread, and a filter set at import may have been reset.
    warnings.filterwarnings("ignore", category=av.error.UnusedOptionWarning, module=__name__)
    try:
        return av.open(url, format=format, container_options=options, timeout=timeout)
    except av.FFmpegError as error:
        if error.errno != errno.EIO:  # FFmpeg reports DNS and TLS failures only as EIO
            raise
        hint = "Check the host name and, with TLS, that its certificate is trusted"
        raise ValueError(f"{error.strerror}. {hint}") from None


def _stream_frames(container: Any, source: Source, seen_frames: SeenFrames) -> UrlFrames:
    format, has_size = container.format, (container.size or 0) > 0
    if format.name == "hls":
        if duration := (container.duration or 0) / av.time_base:
            return _warn_on_missing_frames(decode_frames(container, source), duration)
        return _pace_frames(_skip_seen_frames(decode_frames(container, source, True), seen_frames))
    if is_image_format(container):
        if has_size:
            return _download_frames(container, source)
        if not _is_mjpeg_stream(container, source):
            raise _NotStreamableError
        return _use_arrival_times(decode_frames(container, source, is_live=True))
    if format.name == "gif" or container.metadata.get("major_brand") == "avif":
        raise _NotStreamableError
    if has_size or container.duration:
        # Without a content length, the end of a complete MP4 looks like a broken connection.
        if not has_size and "mp4" in format.name and any(s.frames for s in container.streams.video):
            raise _NotStreamableError
        return decode_frames(container, source)
    frames = decode_frames(container, source, is_live=True)
    lacks_timestamps = format.flags & av.format.Flags.no_timestamps.value
    return _use_arrival_times(frames) if lacks_timestamps else frames


def _is_mjpeg_stream(container: Any, source: Source) -> bool:
    if source.output_name.suffix.lower() not in IMAGE_SUFFIXES:
        with suppress(OSError):
            packets = (packet for packet in container.demux() if packet.size)
            return next(islice(packets, _MAX_EMBEDDED_IMAGES, None), None) is not None
    return False


def _download_frames(container: Any, source: Source) -> UrlFrames:
    """For an image, whose EXIF orientation FFmpeg would ignore, or an unstreamable video."""
    with TemporaryDirectory() as directory:
        with (local_path := Path(directory, source.output_name)).open("wb") as file:
            try:
                for packet in container.demux():
                    if not file.tell() and bytes(packet).startswith(b"#EXTM3U"):
                        raise ValueError("the playlist's segments cannot be read")
                    file.write(packet)
                    yield DownloadProgress()
                    if file.tell() > MAX_IMAGE_BYTES:
                        limit = f"the download limit of {MAX_IMAGE_BYTES >> 30} GiB"
                        raise ValueError(f"it cannot be streamed, and exceeds {limit}")
            except av.error.OSError:
                if (container.size or 0) > 0:  # without a content length, this is the end of file
                    raise
        if (media_type := detect_media_type(str(local_path))) is None:
            raise ValueError("it is not an image or a video")
        if media_type == "image":
            yield Frame(source, downloaded_bytes=local_path.read_bytes())
        else:
            yield from read_video(source, str(local_path))


def _use_arrival_times(frames: Iterator[Frame]) -> Iterator[Frame]:
    """MJPEG has no timestamps, and FFmpeg would assume 25 frames per second."""
    start_time = None
    for frame in frames:
        start_time = start_time or time.monotonic()
        yield replace(frame, time_seconds=time.monotonic() - start_time)


def _warn_on_missing_frames(frames: Iterator[Frame], duration: float) -> Iterator[Frame]:
    """FFmpeg skips a recording's missing segments without an error."""
    previous_frame, covered_seconds = None, 0.0
    for frame in frames:
        interval = frame.time_seconds - previous_frame.time_seconds if previous_frame else 0
        covered_seconds += interval if 0 < interval < _MIN_SEGMENT_SECONDS else 1 / frame.frame_rate
        yield (previous_frame := frame)
    if previous_frame and duration - covered_seconds > _MIN_SEGMENT_SECONDS:
        logger.warning(
            f"{previous_frame.source.location} has no frames for {duration - covered_seconds:.0f} "
            f"s of its {duration:.0f} s. Some of its segments may be missing."
        )


def _skip_seen_frames(frames: Iterator[Frame], seen_frames: SeenFrames) -> Iterator[Frame]:
    """After its camera has failed, a server continues to list the last segments."""
    for frame in frames:
        key = frame.timestamp, zlib.crc32(frame.read_pixels()[::16, ::16].tobytes())
        if key not in seen_frames:
            seen_frames[key] = None
            if len(seen_frames) > MAX_SEEN_FRAMES:
                del seen_frames[next(iter(seen_frames))]
            yield frame


def _pace_frames(frames: Iterator[Frame]) -> Iterator[Frame]:
    """Yield in real time: a segment's frames arrive at once, and all but the last would drop."""
    start_time = first_frame = None
    for frame in frames:
        start_time, first_frame = start_time or time.monotonic(), first_frame or frame
        time_seconds = frame.time_seconds - first_frame.time_seconds
        time.sleep(min(max(start_time + time_seconds - time.monotonic(), 0), 1))
        yield replace(frame, time_seconds=time_seconds)
