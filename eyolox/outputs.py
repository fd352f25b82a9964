"""Claiming the files of a command before its work starts, so that it replaces nothing else."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from eyolox.errors import EyoloxError
from eyolox.filesystem import iter_numbered_paths, lock_path, remove_partial_files_once


@contextmanager
def claim_first_unused(
    candidates: Iterable[Path], list_files: Callable[[Path], Sequence[Path]] = lambda path: [path]
) -> Iterator[Path]:
    """Yield the first candidate that has none of its files yet, and that no process has claimed."""
    for candidate in candidates:
        files = list_files(candidate)
        remove_partial_files_once(files[0].parent)
        if not any(map(os.path.lexists, files)):
            with ExitStack() as stack:
                # Another process may have finished since the first check.
                if _try_lock(files[0], stack) and not any(map(os.path.lexists, files)):
                    yield candidate
                    return


@contextmanager
def claim_new_path(path: Path) -> Iterator[Path]:
    """Yield `path`, or if that is taken, the first free one of `stem_2.suffix`, …"""
    with claim_first_unused(iter_numbered_paths(path, path.suffix)) as new_path:
        yield new_path


@contextmanager
def claim_named_file(path: Path) -> Iterator[None]:
    """Claim a file that the user has named, and that may therefore be replaced."""
    if path.exists() and not path.is_file():
        raise EyoloxError(f"Cannot write {path}: it is a directory, a device or a pipe.")
    with ExitStack() as stack:
        if not _try_lock(path, stack):
            raise EyoloxError(f"Another process is writing {path}. Choose another name.")
        yield


def starts_with(path: Path, prefixes: tuple[bytes, ...]) -> bool:
    """Identify an earlier output of the same kind, which a command may replace."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(max(map(len, prefixes))).startswith(prefixes)


def _try_lock(path: Path, stack: ExitStack) -> bool:
    try:
        stack.enter_context(lock_path(path))
    except TimeoutError:
        return False
    except OSError as error:
        raise EyoloxError(f"Cannot write {path}: {error.strerror or error}.") from error
    return True
