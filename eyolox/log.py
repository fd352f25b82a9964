"""The log format. Logs go to stderr, so that stdout holds only results."""

import re
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, TextIO

from loguru import logger
from tqdm import tqdm

if TYPE_CHECKING:
    from loguru import Record


def log_to_terminal() -> None:
    """Replace loguru's default handler with one that prints plain lines above progress bars."""
    with suppress(ValueError):
        logger.remove(0)
        logger.add(_write_line, level="INFO", format=_get_format)


def print_text(text: str, file: TextIO | None = None) -> None:
    """Print text that may contain the names of files or classes."""
    print(escape_controls(text), file=file, flush=True)


def escape_controls(text: str) -> str:
    """Show the characters that a terminal would interpret, except for newlines and tabs."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def _get_format(record: Record) -> str:
    level = record["level"].name
    return ("" if level == "INFO" else f"{level.lower()}: ") + "{message}\n{exception}"


def _write_line(line: str) -> None:
    tqdm.write(escape_controls(line), file=sys.stderr, end="")
