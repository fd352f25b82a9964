"""Extraction of a zipped dataset into the cache."""

import hashlib
import shutil
import uuid
import zlib
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from zipfile import BadZipFile, ZipFile, ZipInfo

from filelock import BaseFileLock, FileLock
from loguru import logger

from eyolox.data.file_index import MAX_DEPTH, MAX_FILES
from eyolox.data.problems import LabelError
from eyolox.filesystem import (
    get_cache_directory,
    lock_path,
    remove_partial_files,
    reserve_partial_path,
)

MAX_MEMBER_BYTES = 4 << 30
MAX_COMPRESSION_RATIO = 100  # applies beyond the first GiB
MAX_ENTRIES = 8
_RESERVED_BYTES = 1 << 30

_entry_locks: dict[str, BaseFileLock] = {}  # by the digest of the archive's path


def extract_archive(archive: Path) -> Path:
    """Return a directory that stays in the cache at least until this process ends."""
    try:
        with _open_zip(archive) as file:
            members = [member for member in file.infolist() if not member.is_dir()]
            contents = [(member.filename, member.file_size, member.CRC) for member in members]
            key = f"{_compute_digest(str(archive.resolve()))}-{_compute_digest(contents)}"
            entry = get_cache_directory("archives") / key
            target = entry / archive.stem.lstrip(".")
            with lock_path(entry.with_name("entries"), timeout=-1):
                _mark_in_use(entry)
                _evict_unused_entries(entry)
                if not target.is_dir():
                    _validate_members(archive, members, shutil.disk_usage(entry).free)
                    logger.info(f"Extracting {archive} into {target}")
                    _extract_members(file, members, target)
    except (BadZipFile, EOFError, RuntimeError, UnicodeDecodeError, zlib.error) as error:
        reason = f"cannot extract it ({error}); copy it again, or extract it manually"
        raise LabelError(archive, reason) from error
    except OSError as error:
        reason = f"cannot extract it ({error}); set EYOLOX_CACHE to a writable directory"
        raise LabelError(archive, reason) from error
    return target


def _compute_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _mark_in_use(entry: Path) -> None:
    """Training reads the images for hours, so each process holds a lock in the entry."""
    (lock := FileLock(entry / f".reader-{uuid.uuid4().hex}", thread_local=False)).acquire()
    if previous_lock := _entry_locks.get(archive_digest := entry.name.partition("-")[0]):
        previous_lock.release()
    _entry_locks[archive_digest] = lock


def _evict_unused_entries(current_entry: Path) -> None:
    """Delete the other versions of this archive, and all but the most recently used others."""
    entries = sorted(current_entry.parent.glob("[!.]*"), key=lambda path: -path.stat().st_mtime_ns)
    archive_digest = current_entry.name.partition("-")[0]
    for index, entry in enumerate(entries):
        remove_partial_files(entry)
        if index >= MAX_ENTRIES or entry.name.startswith(archive_digest):
            with suppress(OSError):  # including the timeout on a living reader's lock
                for lock_file in entry.glob(".reader-*"):
                    with FileLock(lock_file, timeout=0):
                        lock_file.unlink()
                with reserve_partial_path(entry) as path:  # a half-deleted entry is never read
                    entry.rename(path)


def _open_zip(archive: Path) -> ZipFile:
    """Try UTF-8 names, which macOS writes without the flag, then the format's code page 437."""
    try:
        return ZipFile(archive, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        logger.warning(f"The names in {archive} are not UTF-8, and are read in code page 437.")
        return ZipFile(archive)


def _extract_members(file: ZipFile, members: list[ZipInfo], target: Path) -> None:
    with reserve_partial_path(target.with_name("contents")) as directory:
        directory.mkdir()
        for member in members:
            member.filename = member.filename.replace("\\", "/")  # Windows' separator
            file.extract(member, directory)
        directory.rename(target)


def _validate_members(archive: Path, members: list[ZipInfo], free_bytes: int) -> None:
    """Check the declared sizes, which is safe because extraction never exceeds them."""
    for member in members:
        name = member.filename.replace("\\", "/")
        components = PurePosixPath(name).parts
        if ".." in components or PureWindowsPath(name).drive or len(components) > MAX_DEPTH:
            raise LabelError(archive, "this path leads out of the archive, or is too deep", name)
        if member.file_size > MAX_MEMBER_BYTES:
            raise LabelError(archive, f"exceeds the limit of {MAX_MEMBER_BYTES >> 30} GiB", name)
    total_bytes = sum(member.file_size for member in members)
    max_bytes = _RESERVED_BYTES + MAX_COMPRESSION_RATIO * archive.stat().st_size
    if len(members) > MAX_FILES or total_bytes > max_bytes:
        reason = f"{len(members):,} files of {total_bytes / 1e9:.1f} GB exceed the limit"
        raise LabelError(archive, f"{reason}; extract it manually")
    if total_bytes + _RESERVED_BYTES > free_bytes:
        directory = get_cache_directory("archives")
        reason = f"it needs {total_bytes / 1e9:.1f} GB in {directory}, which is too full"
        raise LabelError(archive, f"{reason}; set EYOLOX_CACHE to a directory on a larger disk")
