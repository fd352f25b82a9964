"""Decoding a video frame by frame."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import dropwhile
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

from eyolox.errors import EyoloxError
from eyolox.imaging.images import ImageBGR
from eyolox.sources.frame import Frame, Source

_DECODE_ORDER_FORMATS = {"avi", "asf"}  # store no presentation timestamps
_DURATION_FORMATS = {"avi", "flv", "matroska,webm"}  # state their duration in the header
_DURATION_TOLERANCE_SECONDS = 0.1
_UNKNOWN_AVI_FRAME_COUNT = 1 << 30  # in the header of an AVI that FFmpeg wrote to a pipe


def has_video_stream(path: str) -> bool:
    with suppress(av.FFmpegError, ValueError), _open_file(path) as container:
        # FFmpeg also reports text files, still images and the cover art of audio as video.
        if not (is_image_format(container) or container.format.name == "tty"):
            cover_art = av.stream.Disposition.attached_pic
            return any(not stream.disposition & cover_art for stream in container.streams.video)
    return False


def is_image_format(container: Any) -> bool:
    return container.format.name.endswith(("image2", "_pipe"))


def _open_file(path: str) -> Any:
    # The path is absolute because FFmpeg parses the text before a colon as a protocol.
    options = {"protocol_whitelist": "file"}  # a playlist may name URLs
    return av.open(str(Path(path).absolute()), container_options=options)


def read_video(source: Source, local_path: str | None = None) -> Generator[Frame]:
    """Yield each decodable frame, then raise if any was not. `local_path` is a URL's download."""
    frame_count = 0
    try:
        with _open_file(local_path or source.location) as container:
            for frame in decode_frames(container, source):
                frame_count += 1
                yield frame
    except (av.FFmpegError, ValueError) as error:
        position = f" after frame {frame_count}" if frame_count else ""
        raise EyoloxError(
            f"Cannot read the video {source.location}{position}: "
            f"{getattr(error, 'strerror', error)}. Copy or convert it again."
        ) from error


def decode_frames(container: Any, source: Source, is_live: bool = False) -> Iterator[Frame]:
    """Yield the frames of an open `av` container, as a player shows them."""
    if not container.streams.video:
        raise ValueError("it has no video stream")
    stream = container.streams.video[0]
    frame_rate = Fraction(stream.guessed_rate or Frame.frame_rate)
    uses_dts = container.format.name in _DECODE_ORDER_FORMATS
    index = damaged_count = 0
    time, previous_timestamp = Fraction(0), None
    for packet in _iter_packets(container, stream, is_live):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            damaged_count, frames = damaged_count + 1, []
        for frame in frames:
            timestamp = frame.dts if uses_dts else frame.best_effort_timestamp
            if None not in (timestamp, previous_timestamp) and timestamp >= previous_timestamp:
                time += (timestamp - previous_timestamp) * stream.time_base
            elif index:  # the timestamps are missing, or restart as in concatenated recordings
                time += 1 / frame_rate
            previous_timestamp = timestamp
            pixels = _render_frame(frame, stream.sample_aspect_ratio or 1)
            timing_fields = index, float(time), float(frame_rate)
            yield Frame(source, pixels, *timing_fields, stream.frames, is_live, timestamp=frame.pts)
            index += 1
    if not index:
        raise ValueError("it is truncated")
    if damaged_count:
        raise EyoloxError(f"{source.location} is damaged: {damaged_count} packet(s) were skipped.")


def _iter_packets(container: Any, stream: Any, is_live: bool) -> Iterator[Any]:
    """Yield the packets of `stream`, then raise if the file is shorter than its header states."""
    if is_live:  # it starts between key frames, and some decoders output gray until the next one
        yield from dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream))
        return
    packet_count, end_time = 0, 0.0
    intervals = deque([1 / float(stream.guessed_rate or 1)], maxlen=4)  # the most recent ones
    for packet in container.demux():  # the duration includes audio that outlasts the video
        if packet.size:
            end_timestamp = (packet.pts or packet.dts or 0) + (packet.duration or 0)
            packet_end = float(end_timestamp * packet.time_base)
            if packet_end > end_time > 0:  # the last packet may not state its duration
                intervals.append(packet_end - end_time)
            end_time = max(end_time, packet_end)
        if packet.stream.index == stream.index:
            packet_count += packet.size > 0
            yield packet
    format_name, missing_seconds = container.format.name, 0.0
    if format_name in _DURATION_FORMATS:
        duration = (container.duration or 0) / av.time_base
        if format_name == "avi":  # FFmpeg shortens a truncated one's duration, but not its count
            duration = stream.frames % _UNKNOWN_AVI_FRAME_COUNT * stream.time_base
        missing_seconds = duration - end_time - max(intervals)
    # Only the MP4 family indexes its packets exactly, and after a lossless trim indexes fewer.
    lacks_packets = "mp4" in format_name and packet_count < len(stream.index_entries)
    if lacks_packets or missing_seconds > _DURATION_TOLERANCE_SECONDS:
        raise ValueError("it is truncated")


def _render_frame(frame: Any, sample_aspect_ratio: Fraction | int) -> ImageBGR:
    """Scale the width to square pixels, then rotate and mirror by the display matrix."""
    width = max(round(frame.width * sample_aspect_ratio), 1)
    scaling = {} if width == frame.width else {"width": width, "interpolation": "BICUBIC"}
    pixels = np.ascontiguousarray(frame.to_ndarray(format="bgr24", **scaling))
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    matrix = np.frombuffer(side_data, np.int32).reshape(3, 3)[:2, :2].T.astype(float)
    if not np.linalg.det(matrix):  # players ignore a singular matrix
        return pixels
    matrix /= np.hypot(*matrix)  # FFmpeg reports the scale as the sample aspect ratio
    stored_wh = np.array([width, frame.height])
    display_wh = np.rint(abs(matrix) @ stored_wh).astype(int)
    offset = (display_wh - 1 - matrix @ (stored_wh - 1)) / 2
    transform = np.column_stack([matrix, offset])
    return np.asarray(cv2.warpAffine(pixels, transform, display_wh.tolist()), np.uint8)
