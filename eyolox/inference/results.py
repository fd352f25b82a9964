"""`eyolox.Result`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from eyolox.imaging.images import ImageBGR
from eyolox.inference.tracking import NO_ID
from eyolox.sources.frame import Frame

if TYPE_CHECKING:
    from supervision import Detections


class DetectionRecord(NamedTuple):
    xyxy: list[float]
    score: float
    class_id: int
    class_name: str
    track_id: int | None


@dataclass(frozen=True)
class Result:
    """The detections in one image or frame."""

    origin: Frame
    detections: Detections

    def __repr__(self) -> str:
        return f"Result({self.source!r}, frame={self.frame}, {len(self.detections)} detections)"

    @property
    def source(self) -> str:
        """A path, a camera index, or a URL with its credentials redacted."""
        return self.origin.source.location

    @property
    def frame(self) -> int | None:
        """The 0-based frame index, which counts dropped frames. None for a still image."""
        return self.origin.index

    @property
    def time(self) -> float | None:
        """Seconds since the first frame. None for a still image."""
        return None if self.frame is None else self.origin.time_seconds

    @cached_property
    def image(self) -> ImageBGR:
        """EXIF-transposed BGR pixels. A still image is decoded at full size on first access."""
        return self.origin.read_pixels()

    def iter_records(self) -> Iterator[DetectionRecord]:
        """Yield the detections as JSON-serializable values."""
        detections: Any = self.detections
        for xyxy, _, score, class_id, track_id, data in detections:
            yield DetectionRecord(
                xyxy.astype(float).round(2).tolist(),
                round(float(score), 5),
                int(class_id),
                str(data["class_name"]),
                None if track_id in (None, NO_ID) else int(track_id),
            )

    def plot(self) -> ImageBGR:
        """Return a copy of the image, annotated with the boxes and their labels."""
        from eyolox.imaging.drawing import draw_boxes  # matplotlib's fonts are slow to import
        from eyolox.imaging.fonts import get_display_name

        records = list(self.iter_records())[::-1]  # the highest score is drawn last
        labels = [
            get_display_name(record.class_name, record.class_id)
            + f"{'' if record.track_id is None else f' #{record.track_id}'} {record.score:.2f}"
            for record in records
        ]
        colors = [box.class_id if box.track_id is None else box.track_id for box in records]
        return draw_boxes(self.image, [record.xyxy for record in records], labels, colors)
