"""Parsing of a YOLO line: a box, a box with extra values, or a polygon."""

from eyolox.data.formats import parsing
from eyolox.data.problems import LabelError, ProblemList

_MAX_COORDINATE = 2  # above 1, a box exceeds the image; above this, the unit is pixels
_AMBIGUOUS_FRACTION_THRESHOLD = 0.9


def split_fields(line: str) -> list[str]:
    """Split at commas only if there is no other separator; otherwise they are decimal commas."""
    fields = line.partition("#")[0].replace(";", " ").replace(", ", " ").strip(" ,").split()
    return fields[0].split(",") if len(fields) == 1 else fields


class LineReader:
    """Parses the lines of one split, which only together show whether they are polygons."""

    def __init__(self, has_keypoints: bool) -> None:
        self._has_keypoints = has_keypoints
        self._first_polygon: tuple[str, int] | None = None  # path and line number
        self._first_sixth_value: tuple[str, int] | None = None
        self._field_counts: set[int] = set()  # of polygons and 4-value boxes
        self._polygon_count = self._ambiguous_count = 0

    def parse_box(self, fields: list[str], path: str, line_number: int) -> parsing.Box:
        """Return x1, y1, x2, y2 from the `fields` after the class, or raise `ValueError`."""
        if len(fields) == 5 and not self._has_keypoints:
            value = parsing.parse_number(fields[4], "the sixth value")
            if not (0 <= value <= 1 or value.is_integer()):
                raise ValueError(
                    f"the sixth value, {fields[4]}, is neither a score nor a track id; if it is an "
                    "angle, export the four corners of each box"
                )
            self._first_sixth_value = self._first_sixth_value or (path, line_number)
        is_polygon = len(fields) > 5 and not self._has_keypoints
        if len(fields) < 4 or (is_polygon and len(fields) % 2):
            raise ValueError(
                f"{len(fields) + 1} values; expected `class x_centre y_centre width height`, "
                "or a class and a polygon's points"
            )
        if is_polygon or len(fields) == 4:
            self._field_counts.add(len(fields))
        coordinates = fields if is_polygon else fields[:4]
        values = [parsing.parse_number(field, "a coordinate") for field in coordinates]
        if is_polygon and len(self._field_counts) == 1:
            self._first_polygon = self._first_polygon or (path, line_number)
            self._polygon_count += 1
            self._ambiguous_count += _may_be_box(values)
        for field, value in zip(coordinates, values, strict=True):
            if not abs(value) <= _MAX_COORDINATE:
                raise ValueError(f"the coordinate {field} is not normalised to the range 0–1")
        if is_polygon:
            return parsing.enclose_points(values)
        x, y, width, height = values
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2

    def report_assumptions(self, problems: ProblemList) -> None:
        """Warn of ignored values. Raise if the lines are valid both as polygons and as boxes."""
        is_ambiguous = self._ambiguous_count >= _AMBIGUOUS_FRACTION_THRESHOLD * self._polygon_count
        if (
            (first_location := self._first_polygon)
            and len(self._field_counts) == 1
            and is_ambiguous
        ):
            reason = (
                "the lines could be polygons, or boxes with more values after them; keep five "
                "values in each, or for keypoints add kpt_shape to data.yaml"
            )
            raise LabelError(first_location[0], reason, f"line {first_location[1]}")
        if first_location := self._first_sixth_value:
            reason = "the sixth value of each line is read as a score or id, and ignored"
            problems.add_warning(first_location[0], reason, f"line {first_location[1]}")


def _may_be_box(values: list[float]) -> bool:
    """Return whether a polygon's `values` are also a valid box with a score, id or keypoints."""
    axes = (values[::2], values[1::2]) if len(values) == 8 else ()
    if axes and all(abs(v[0] - v[1] + v[2] - v[3]) <= (max(v) - min(v)) / 2 for v in axes):
        return False  # approximately a parallelogram, and so an oriented box
    x, y, width, height = values[:4]
    is_inside = max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) <= 0.51
    return max(values[:4]) <= 1 and (is_inside or values[-1].is_integer())
