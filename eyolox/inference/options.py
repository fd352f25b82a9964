"""The options that select boxes, on a `Detector` or for one call."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from numbers import Integral
from typing import Any, TypedDict

from eyolox.data.names import format_list
from eyolox.errors import OptionError
from eyolox.inference.engines.protocol import Thresholds

Classes = str | int | Iterable[str | int] | None  # names or ids; None for all


class DetectionOptions(TypedDict, total=False):
    conf: float
    nms: float
    max_detections: int
    classes: Classes
    agnostic_nms: bool


def apply_options(thresholds: Thresholds, class_names: Sequence[str], **options: Any) -> Thresholds:
    """Return `thresholds` with the `DetectionOptions` applied, and class names resolved to ids."""
    if unknown_keys := options.keys() - (valid_keys := DetectionOptions.__annotations__.keys()):
        raise TypeError(f"Unknown option {min(unknown_keys)!r}. Use {', '.join(valid_keys)}.")
    if (classes := options.get("classes")) is not None:
        if isinstance(classes, str) or not isinstance(classes, Iterable):
            classes = [classes]
        options["classes"] = tuple(sorted({_get_class_id(key, class_names) for key in classes}))
    return replace(thresholds, **options)


def _get_class_id(key: object, names: Sequence[str]) -> int:
    """A string that is no class name may be an id, as on a command line."""
    if isinstance(key, str) and key in names:
        return names.index(key)
    if isinstance(key, str | Integral) and str(key).isdecimal() and int(key) < len(names):
        return int(key)
    hint = "".join(f" Did you mean {name!r}?" for name in get_close_matches(str(key), names, n=1))
    raise OptionError(
        f"Invalid classes: the model has no class {key!r}.{hint} Its classes are "
        f"{format_list(names)}, with ids from 0 to {len(names) - 1}."
    )
