"""The interface between `Detector` and its engines."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from eyolox.errors import OptionError


@dataclass(frozen=True)
class Thresholds:
    """The filters that select the returned boxes."""

    conf: float = 0.25  # a box's score is above this
    nms: float = 0.45  # its IoU with a higher-scoring box of its class is at most this
    max_detections: int = 300  # per image
    classes: tuple[int, ...] | None = None  # its best class is one of these; None for any
    agnostic_nms: bool = False  # a higher-scoring box of any class suppresses it

    def __post_init__(self) -> None:
        for name, value in (("conf", self.conf), ("nms", self.nms)):
            if not isinstance(value, Real) or not 0 <= float(value) <= 1:
                raise OptionError(f"{name} must be a number from 0 to 1; got {value!r}.")
        if not isinstance(self.max_detections, Integral) or self.max_detections < 1:
            raise OptionError(f"max_detections is 1 or more; got {self.max_detections!r}.")

    def build_class_mask(self, class_count: int) -> NDArray[np.bool_]:
        """Return a mask of the classes whose boxes are kept."""
        class_ids = np.arange(class_count)
        return np.isin(class_ids, class_ids if self.classes is None else self.classes)

    def to_arrays(self) -> dict[str, NDArray[np.generic]]:
        """Return the values of an export's threshold initializers, by name."""
        return {
            "conf": np.array([self.conf], np.float32),
            "nms": np.array([self.nms], np.float32),
            "max_detections": np.array([min(self.max_detections, 2**31 - 1)], np.int64),
        }


class Boxes(NamedTuple):
    """The detections of a batch, one per row. The fields are an export's outputs."""

    boxes: NDArray[np.float32]  # xyxy, in the input's pixels
    scores: NDArray[np.float32]
    class_ids: NDArray[np.int64]
    image_ids: NDArray[np.int64]  # the index in the batch


class Engine(Protocol):
    """Runs the detection graph. Several threads may call it."""

    precision: str
    supports_dynamic_shapes: bool  # if false, every input is padded to the full input size
    concurrency: int  # the maximum number of calls that it processes concurrently

    @property
    def name(self) -> str: ...

    def wait_for_compilation(self) -> None:
        """Block until background compilation has finished, as a benchmark must."""

    def __call__(self, image: NDArray[np.uint8], thresholds: Thresholds) -> Boxes:
        """`image` is BGR, (1, height, width, 3)."""
