"""Detection of a copied YOLO dataset whose absolute paths still lead to the original."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from eyolox.data.file_index import FileIndex, is_within
from eyolox.data.formats.yolo_config import Config
from eyolox.data.names import IMAGE_DIRECTORY_NAMES, fold_case
from eyolox.data.problems import LabelError


def list_image_and_label_directories(directory: str) -> list[str]:
    """Return the image `directory`, and its parallel `labels` directory if that exists."""
    components = Path(directory).parts
    label_directories = [
        str(Path(*components[:index], "labels", *components[index + 1 :]))
        for index, component in enumerate(components)
        if fold_case(component) in IMAGE_DIRECTORY_NAMES
    ]
    return list(filter(os.path.isdir, [directory, *label_directories[-1:]]))


def reject_modified_copies(
    root: Path, absolute_paths: Iterable[tuple[str, str]], used_paths: Collection[str]
) -> None:
    """Raise if a path has an unused counterpart in the dataset, with other contents.

    `absolute_paths` holds (config or list file, the image directory or list file that it names).
    """
    real_paths, find_moved_path = set(map(os.path.realpath, used_paths)), Config().find_moved_path
    for file, path in absolute_paths:
        copy = find_moved_path(Path(file).parent, Path(path)) or find_moved_path(root, Path(path))
        real_copy = os.path.realpath(copy or path)
        if real_copy in real_paths or any(is_within(p, real_copy) for p in real_paths):
            continue
        if (contents := _read_contents(str(copy))) and contents != _read_contents(path):
            reason = (
                f"it names {path}, but {copy} exists too, and their images or labels differ; "
                "make the path relative to read this copy, or give the original"
            )
            raise LabelError(file, reason)


def _read_contents(path: str) -> object:
    """Return the text of a list file, or the image sizes and label texts of a directory."""
    if os.path.isfile(path):
        return Path(path).read_bytes().split()
    indices = list(map(FileIndex.scan_directory, list_image_and_label_directories(path)))
    sizes = {os.path.relpath(p, path): os.path.getsize(p) for p in indices[0].iter_images()}
    return sizes and sizes | {
        os.path.relpath(p, index.root): Path(p).read_bytes().split()
        for index in indices
        for p in index.iter_files(".txt")
    }
