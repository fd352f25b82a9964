"""Cache directories, atomic writes, locks and path utilities."""

import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import count, filterfalse
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_dir

from eyolox.errors import EyoloxError

_MAX_LOCK_NAME_LENGTH = 58  # characters of up to 4 bytes, within the usual limit of 255 bytes
_LEFTOVER_NAME = re.compile(r"\.eyolox-(?P<locked_name>.+)\.lock|\.partial-[0-9a-f]{12}(\.\w+)?")


def get_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of `$EYOLOX_CACHE`, or of the user's cache directory."""
    return Path(os.environ.get("EYOLOX_CACHE") or user_cache_dir("eyolox")) / name


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `target` if the block succeeds."""
    try:
        with reserve_partial_path(target) as temporary_path:
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            _replace_with_retries(temporary_path, target)
    except OSError as error:
        raise EyoloxError(f"Cannot write {target}: {error.strerror or error}.") from error


@contextmanager
def reserve_partial_path(target: Path) -> Iterator[Path]:
    """Yield a hidden path beside `target`, which is deleted on exit, or by a later process.

    It keeps the suffix, because many writers select their format by it.
    """
    remove_partial_files_once(target.parent)
    path = target.with_name(f".partial-{uuid.uuid4().hex[:12]}{target.suffix}")
    with lock_path(path, timeout=-1):  # `remove_partial_files` may hold it for a moment
        try:
            yield path
        finally:
            _delete_path(path)


@contextmanager
def lock_path(path: Path, timeout: float = 0) -> Iterator[None]:
    """Hold a lock beside `path`, or raise `TimeoutError`. The system releases it after a kill."""
    lock_file = path.with_name(f".eyolox-{path.name[-_MAX_LOCK_NAME_LENGTH:]}.lock")
    new_directories = list(filterfalse(os.path.lexists, lock_file.parents))
    with FileLock(lock_file, timeout):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows deletes it on release; a directory may not be empty
                lock_file.unlink()
                for directory in new_directories:
                    directory.rmdir()


def remove_partial_files(directory: Path) -> None:
    """Delete what killed processes have left in `directory`, and in those that they had claimed."""
    with suppress(OSError):
        for match in filter(None, map(_LEFTOVER_NAME.fullmatch, os.listdir(directory))):
            path = directory / (match["locked_name"] or match[0])
            with suppress(OSError), lock_path(path):  # fails while the writer is alive
                if _LEFTOVER_NAME.fullmatch(path.name):
                    _delete_path(path)
                for subdirectory, _, _ in path.walk():
                    remove_partial_files(subdirectory)


# A listing for each file would make the time to fill a directory quadratic.
remove_partial_files_once = lru_cache(1024)(remove_partial_files)


def _delete_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _replace_with_retries(temporary_path: Path, target: Path) -> None:
    """Windows cannot replace a file that is open, and a virus scanner opens each for a moment."""
    for delay_seconds in (0.05, 0.2, 0.75):
        with suppress(PermissionError):
            os.replace(temporary_path, target)
            return
        time.sleep(delay_seconds)
    os.replace(temporary_path, target)


def find_common_directory(files: Iterable[str]) -> str:
    """Return the deepest directory that contains all `files`, or "" if they span drives."""
    try:
        return os.path.commonpath([os.path.dirname(file) for file in files])
    except ValueError:
        return ""


def get_relative_path(path: str | Path, start: str | Path) -> str:
    """Like `os.path.relpath`. If no relative path exists, the result begins with the drive."""
    if start:
        with suppress(ValueError):
            return os.path.relpath(path, start)
    return os.path.abspath(path).replace(":", "").lstrip("\\/")


def escape_surrogates(name: str) -> str:
    """Escape the non-UTF-8 bytes of a file name, in a form that JSON decodes again."""
    return name.encode("utf-8", "backslashreplace").decode()


def iter_numbered_paths(path: Path, suffix: str = "", start: int = 1) -> Iterator[Path]:
    """Yield `name`, `name_2`, `name_3`, …, each followed by `suffix`."""
    stem = path.name.removesuffix(suffix)
    for number in count(start):
        yield path.with_name(f"{stem}_{number}{suffix}") if number > 1 else path


def evict_entries(entries: Iterable[Path], is_over_limit: Callable[[list[int]], bool]) -> None:
    """Delete the least recently used entries while `is_over_limit(remaining sizes)` is true."""
    visible_entries = (
        entry for entry in entries if not entry.name.startswith(".")
    )  # not in progress
    entries_by_mtime = sorted(visible_entries, key=lambda entry: entry.stat().st_mtime_ns)
    sizes = [entry.stat().st_size for entry in entries_by_mtime]
    for index, entry in enumerate(entries_by_mtime):
        if not is_over_limit(sizes[index:]):
            return
        with suppress(PermissionError):  # Windows keeps a mapped file
            entry.unlink()
