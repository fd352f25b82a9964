"""Expanding paths, directories, globs, camera indices and URLs into a list of sources."""

import glob
import mimetypes
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from loguru import logger
from PIL import Image

from eyolox.data.names import format_list
from eyolox.errors import EyoloxError
from eyolox.filesystem import find_common_directory, get_relative_path
from eyolox.imaging.header import list_pillow_formats
from eyolox.imaging.images import IMAGE_SUFFIXES
from eyolox.sources.frame import Source, SourceType
from eyolox.sources.urls import is_url, make_output_name, redact_url, validate_url

_SOURCE_HINT = "Pass files, directories, globs, URLs or a camera index."

Sources = str | os.PathLike[str] | int | Iterable[str | os.PathLike[str] | int]


class SourceListing(NamedTuple):
    sources: list[Source]
    errors: list[EyoloxError]  # one for each argument that yields no source
    skipped_files: list[str]  # in directories and globs: those that are neither images nor videos

    def log_skipped_files(self) -> None:
        if self.skipped_files:
            count, names = len(self.skipped_files), format_list(self.skipped_files, 3)
            logger.info(f"Skipped {count:,} file(s) that are not images or videos: {names}")


def find_sources(arguments: Sources, excluded_directory: Path | None = None) -> SourceListing:
    """List each file once. `excluded_directory` keeps earlier outputs from becoming sources."""
    sources, errors, skipped_files = SourceListing([], [], [])
    index_by_path, location_counts = dict[str, int](), Counter[str]()
    is_collection = isinstance(arguments, Iterable) and not isinstance(arguments, str | bytes)
    argument_list: Any = arguments if is_collection else [arguments]
    for argument in argument_list:
        try:
            if source := _parse_camera_or_url(argument):
                # Two URLs may differ only in their redacted parts.
                location_counts[source.location] += 1
                count = location_counts[source.location] if source.url else 1
                sources.append(
                    replace(source, location=source.location + f" ({count})" * (count > 1))
                )
                continue
        except EyoloxError as error:
            errors.append(error)
            continue
        pattern, has_media = os.fspath(argument), False
        for file in _iter_files(pattern, excluded_directory, errors):
            # An explicitly named file of unknown type gets the image reader's error later.
            if media_type := detect_media_type(file) or ("image" if file == pattern else None):
                if index_by_path.setdefault(os.path.abspath(file), len(sources)) == len(sources):
                    sources.append(Source(media_type, file, Path(file)))
                has_media = True
            else:
                skipped_files.append(file)
        if not has_media:
            reason = "holds no images or videos" if os.path.isdir(pattern) else "matches no file"
            errors.append(EyoloxError(f"{redact_url(pattern)} {reason}. {_SOURCE_HINT}"))
    root = find_common_directory(index_by_path)
    for path, index in index_by_path.items():
        sources[index] = replace(sources[index], output_name=Path(get_relative_path(path, root)))
    return SourceListing(sources, errors, list(dict.fromkeys(skipped_files)))


def _parse_camera_or_url(argument: object) -> Source | None:
    if not isinstance(argument, str | os.PathLike | int):
        raise EyoloxError(f"Invalid source of type {type(argument).__name__}. {_SOURCE_HINT}")
    if isinstance(argument, int) or (str(argument).isdecimal() and not os.path.exists(argument)):
        return Source("camera", str(argument), Path(f"camera{argument}"))
    return make_url_source(argument) if isinstance(argument, str) and is_url(argument) else None


def make_url_source(url: str) -> Source:
    return Source("url", redact_url(url), make_output_name(url), validate_url(url))


def detect_media_type(file: str) -> SourceType | None:
    """Classify `file` by its content or, if no decoder opens it, by its suffix."""
    if not os.path.isfile(file):  # a pipe would block, and a broken link has no content
        return None
    suffix = os.path.splitext(file)[1].lower()
    if suffix in (".jpg", ".jpeg"):
        return "image"
    with suppress(Exception), Image.open(file, formats=list_pillow_formats()) as image:
        if image.format == "JPEG":  # or the first frame of a raw MJPEG stream
            return "video" if suffix not in IMAGE_SUFFIXES and _is_video(file) else "image"
        if getattr(image, "is_animated", False):
            if _is_video(file):
                return "video"
            logger.warning(f"{file} contains several images, and only the first is read.")
        return "image"
    if suffix in IMAGE_SUFFIXES:
        return "image"
    mime_type = mimetypes.guess_type(f"file{suffix}")[0] or ""
    return "video" if mime_type.startswith("video/") or _is_video(file) else None


def _is_video(file: str) -> bool:
    from eyolox.sources.video import has_video_stream  # PyAV is slow to import

    return has_video_stream(file)


def _iter_files(
    pattern: str, excluded_path: Path | None, errors: list[EyoloxError]
) -> Iterator[str]:
    def record_error(error: OSError) -> None:
        errors.append(EyoloxError(f"Cannot list {error.filename}: {error.strerror}."))

    visited_paths = set()  # symbolic links may form a cycle
    matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    for match in sorted(matches, key=_get_natural_sort_key):
        if not os.path.isdir(match):
            yield match
            continue
        for parent, directories, names in os.walk(match, onerror=record_error, followlinks=True):
            visited_paths.add(real_path := os.path.realpath(parent))
            if excluded_path and parent != match and real_path == os.path.realpath(excluded_path):
                _log_excluded_files(parent)
                directories.clear()
                continue
            directories[:] = [
                name
                for name in _sort_visible_names(directories)
                if os.path.realpath(os.path.join(parent, name)) not in visited_paths
            ]
            yield from (os.path.join(parent, name) for name in _sort_visible_names(names))


def _log_excluded_files(directory: str) -> None:
    if os.path.basename(directory) == "YOLOX_outputs":  # it holds none of the user's files
        return
    if file_count := sum(len(_sort_visible_names(names)) for _, _, names in os.walk(directory)):
        logger.warning(
            f"Skipped {file_count:,} file(s) in {directory}, the output directory. To read them, "
            "name it as a source."
        )


def _sort_visible_names(names: list[str]) -> list[str]:
    return sorted((name for name in names if not name.startswith(".")), key=_get_natural_sort_key)


def _get_natural_sort_key(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
