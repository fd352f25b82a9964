"""The errors and warnings that reading a dataset produces."""

from dataclasses import dataclass
from typing import Literal

from eyolox.errors import EyoloxError


@dataclass(frozen=True, slots=True)
class Problem:
    """An error prevents training; a warning reports what was repaired or excluded."""

    severity: Literal["error", "warning"]
    file: str
    record: str  # empty if the problem concerns the entire file
    cause: str
    skippable: bool = False  # whether excluding one image or box resolves the error

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.file, self.record, self.cause)))


@dataclass(frozen=True, slots=True, kw_only=True)
class MissingFile(Problem):
    """A reference that matches no file, with what is needed to diagnose the cause."""

    reference: str  # as written in the labels
    origin: str = ""  # the label file or directory whose images are expected together
    hint: str = ""  # the end of `cause`

    def get_problem(self) -> Problem:
        return Problem(self.severity, self.file, self.record, self.cause, self.skippable)


class ProblemList(list[Problem]):
    def add_warning(self, file: object, reason: str, record: str = "") -> None:
        self.append(Problem("warning", str(file), record, reason))

    def add_error(self, file: object, reason: str, record: str = "") -> None:
        self.append(Problem("error", str(file), record, reason))


class LabelError(EyoloxError):
    """A label file is unreadable. Readers record `problem` and continue with the next file."""

    def __init__(self, file: object, reason: str, record: str = "") -> None:
        super().__init__(file, reason, record)
        self.problem = Problem("error", str(file), record, reason)

    def format_message(self) -> str:
        return f"{self.problem}."
