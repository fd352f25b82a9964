"""The fate of each box record of a split, and the problems of splits with few usable boxes."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from eyolox.data.dataset import Split
from eyolox.data.names import format_list

# The reasons for which a record is ignored, and those for which it is dropped.
ISCROWD, IGNORE = "marked iscrowd", "marked ignore"
NO_AREA, DUPLICATE = "with no area inside the image", "identical to another box"
REJECTED = "invalid or in a rejected image"
_MAX_CROWD_FRACTION = 0.2  # COCO labels a crowd only beside ten or more single objects
_CROWD_HINT = (
    "boxes with iscrowd=1 are neither trained on nor scored. CVAT exports masks so: if they are "
    "single objects, set iscrowd to 0, or convert the masks to boxes before the export"
)


@dataclass(frozen=True)
class BoxUsage:
    """`read` is the sum of `used`, `ignored` and `dropped`."""

    read: int
    used: int
    difficult: int  # of `used`: trained on, but not scored
    ignored: Counter[str]  # by reason
    dropped: Counter[str]

    def format_summary(self) -> str:
        clauses = [f"{self.read:,} read", f"{self.used:,} used"]
        if self.difficult:
            clauses[1] += f" ({self.difficult:,} marked difficult, which are not scored)"
        for name, counts in ("ignored", self.ignored), ("dropped", self.dropped):
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
            clauses.append(f"{counts.total():,} {name}" + (f" ({reasons})" if reasons else ""))
        return ", ".join(clauses)


def describe_unusable_split(name: str, usage: BoxUsage) -> str | None:
    """Describe a split that has records, of which none can be trained on or scored."""
    if not usage.read or usage.used > (0 if name.startswith("train") else usage.difficult):
        return None
    reason = f"the {name} split has no box to train on or score: {usage.format_summary()}"
    return f"{reason}; {_CROWD_HINT}" if usage.ignored[ISCROWD] else reason


def describe_crowds(split: Split, usage: BoxUsage) -> str | None:
    """Describe the classes that have a larger fraction of crowds than deliberate labels have."""
    totals = split.count_boxes_per_class()
    crowd_counts = totals - split.count_objects_per_class()
    class_ids = np.flatnonzero(crowd_counts > _MAX_CROWD_FRACTION * totals)
    if not len(class_ids) or usage.ignored[ISCROWD] <= usage.ignored[IGNORE]:
        return None
    names = format_list(f"{split.classes[i]} ({crowd_counts[i]} of {totals[i]})" for i in class_ids)
    count = f"{usage.ignored[ISCROWD]:,} of the {len(split.crowd):,} boxes"
    return f"{count} in the {split.name} split are crowds: {names}; {_CROWD_HINT}"
