"""Encoding annotated frames as a video."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from eyolox.errors import EyoloxError
from eyolox.filesystem import write_atomically
from eyolox.imaging.images import ImageBGR
from eyolox.sources.frame import Frame

_TIME_BASE = Fraction(1, 90_000)
_MP4_OPTIONS = {"movflags": "faststart"}
# VP9, because the H.264 encoder in PyAV's wheel is under the GPL. No bit rate: constant quality.
_VP9_QUALITY = {"crf": "28", "b": "0", "colorspace": "smpte170m"}
_VP9_SPEED = {"deadline": "realtime", "cpu-used": "8", "row-mt": "1", "lag-in-frames": "0"}


@contextmanager
def open_video_writer(path: Path, first_frame: Frame) -> Iterator[Callable[..., None]]:
    """Yield `write_frame(image, time_seconds)`. The file is VP9 in MP4, which browsers play."""
    height, width = first_frame.read_size_hw()
    last_pts = -1

    def write_frame(image: ImageBGR, time_seconds: float) -> None:
        nonlocal last_pts
        if height % 2 or width % 2:  # 4:2:0 chroma subsampling needs even dimensions
            image = np.pad(image, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        frame = av.VideoFrame.from_ndarray(image, format="bgr24")
        last_pts = max(last_pts + 1, round(time_seconds / _TIME_BASE))
        frame.pts, frame.time_base = last_pts, _TIME_BASE
        container.mux(stream.encode(frame))

    try:
        with (
            write_atomically(path.absolute()) as temporary_path,
            av.open(str(temporary_path), "w", "mp4", options=_MP4_OPTIONS) as container,
        ):
            frame_rate = Fraction(first_frame.frame_rate).limit_denominator(1001)
            stream: Any = container.add_stream("libvpx-vp9", frame_rate, _VP9_QUALITY | _VP9_SPEED)
            codec = stream.codec_context
            codec.height, codec.width = height + height % 2, width + width % 2
            codec.pix_fmt, codec.time_base = "yuv420p", _TIME_BASE
            yield write_frame
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise EyoloxError(f"Cannot write {path}: {error.strerror}.") from error
