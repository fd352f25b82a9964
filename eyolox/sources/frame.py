"""The values that readers take and yield."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from eyolox.imaging.header import ImageFile, read_header
from eyolox.imaging.images import ImageBGR, read_image

type SourceType = Literal["image", "video", "camera", "url"]


@dataclass(frozen=True)
class Source:
    type: SourceType
    location: str  # a path, a camera index, or a URL with its credentials redacted
    output_name: Path  # relative, with enough parent directories to be unique among the sources
    url: str = field(default="", repr=False, compare=False)


@dataclass(frozen=True)
class Frame:
    """A still image, not yet decoded, or a decoded frame of a video or camera."""

    source: Source
    pixels: ImageBGR | None = None
    index: int | None = None
    time_seconds: float = 0.0
    frame_rate: float = 30.0
    video_frame_count: int = 0  # 0 if the container does not state it
    is_live: bool = False
    downloaded_bytes: bytes | None = None  # of a still image from a URL
    timestamp: int | None = None  # in the stream's time base

    @property
    def file(self) -> ImageFile:
        return self.downloaded_bytes or self.source.location

    @property
    def content(self) -> ImageFile | ImageBGR:
        """The pixels if they are decoded, else the file, which can be decoded at a reduced size."""
        return self.file if self.pixels is None else self.pixels

    @property
    def name_suffix(self) -> str:
        """What distinguishes the output files of a video's frames."""
        return "" if self.index is None else f"_{self.index:06}"

    def read_pixels(self) -> ImageBGR:
        return read_image(self.file) if self.pixels is None else self.pixels

    def read_size_hw(self) -> tuple[int, ...]:
        return read_header(self.file).oriented_hw if self.pixels is None else self.pixels.shape[:2]


class DownloadProgress:
    """Yielded before a frame while data arrives, so that a slow download does not time out."""
