"""An immutable listing of a dataset's files."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from eyolox.data import names
from eyolox.data.problems import LabelError
from eyolox.imaging.images import IMAGE_SUFFIXES

MAX_DEPTH = 32
MAX_FILES = 20_000_000
MODEL_LABELLED = "MODEL_LABELLED"  # marker file of a directory whose labels are predictions
_SYSTEM_NAMES = frozenset({"__macosx", "@eadir", "__pycache__", "$recycle.bin", "lost+found"})

Listing = Mapping[str, Sequence[str]]  # directory → sorted entry names


@dataclass(frozen=True)
class FileIndex:
    root: Path
    images: Listing
    other_files: Listing
    subdirectories: Listing
    output_directories: tuple[str, ...]  # written by EYOLOX's commands, and not scanned

    @staticmethod
    def scan_directory(root: str | Path) -> FileIndex:
        """List `root`. Output directories are scanned only if there are no other images."""
        index = FileIndex(Path(os.path.abspath(root)), {}, {}, {}, ()).with_paths([str(root)])
        while index.output_directories and not index.images:
            index = index.with_paths(index.output_directories[-1:])
        return index

    def with_paths(self, paths: Iterable[str]) -> FileIndex:
        """Return a copy that also lists `paths`: directory trees or images, in or outside root."""
        paths = list(map(os.path.abspath, paths))
        images, other_files, subdirectories = listings = [
            {directory: list(entries) for directory, entries in listing.items()}
            for listing in (self.images, self.other_files, self.subdirectories)
        ]
        outputs = [path for path in self.output_directories if path not in paths]
        entry_count = sum(len(entries) for listing in listings for entries in listing.values())

        def scan_tree(directory: str, ancestors: tuple[str, ...]) -> None:
            nonlocal entry_count
            real_path = os.path.realpath(directory)
            if directory in subdirectories or real_path in ancestors:  # a symlink cycle
                return
            if len(ancestors) > MAX_DEPTH:
                raise LabelError(directory, f"it is nested beyond the limit of {MAX_DEPTH} levels")
            entries = _list_entries(directory)
            if (entry_count := entry_count + len(entries)) > MAX_FILES:
                raise LabelError(self.root, f"it holds more than the limit of {MAX_FILES:,} files")
            subdirectories[directory] = [entry.name for entry in entries if entry.is_dir()]
            for entry in entries:
                if entry.is_dir() and _is_output_directory(entry):
                    outputs.append(entry.path)
                elif entry.is_dir():
                    scan_tree(entry.path, (*ancestors, real_path))
                elif names.get_suffix(entry.name) in IMAGE_SUFFIXES:
                    images.setdefault(directory, []).append(entry.name)
                elif entry.is_file():
                    other_files.setdefault(directory, []).append(entry.name)

        for path in paths:
            if os.path.isdir(path):
                scan_tree(path, ())
            else:
                images.setdefault(os.path.dirname(path), []).append(os.path.basename(path))
        return FileIndex(self.root, images, other_files, subdirectories, tuple(outputs))

    def iter_files(self, *suffixes: str, trees: Collection[str] = ()) -> Iterator[str]:
        """Yield the non-image files in `trees` (default: root) that have one of `suffixes`."""
        for directory, file_names in self.other_files.items():
            if any(is_within(directory, tree) for tree in trees or [str(self.root)]):
                matches = (name for name in file_names if names.get_suffix(name) in suffixes)
                yield from (os.path.join(directory, name) for name in matches)

    def iter_images(self, tree: str | None = None) -> Iterator[str]:
        for directory, file_names in self.images.items():
            if tree is None or is_within(directory, tree):
                yield from (os.path.join(directory, name) for name in file_names)


def scan_dataset(root: Path) -> FileIndex:
    """List `root` and, if it contains no images, the image directories beside it."""
    if (index := FileIndex.scan_directory(root)).images:
        return index
    root, parent = index.root, index.root.parent
    is_label_directory = names.fold_case(root.name) in names.LABEL_DIRECTORY_NAMES
    if names.parse_split(root.name) and names.fold_case(parent.name) in names.LABEL_DIRECTORY_NAMES:
        parent = parent.parent  # root is labels/train

    def may_contain_images(entry: os.DirEntry[str]) -> bool:
        if not entry.is_dir():
            return is_label_directory and names.get_suffix(entry.name) in IMAGE_SUFFIXES
        is_image_directory = names.fold_case(entry.name) in names.IMAGE_DIRECTORY_NAMES
        return is_label_directory or is_image_directory or bool(names.parse_split(entry.name))

    return index.with_paths(e.path for e in _list_entries(str(parent)) if may_contain_images(e))


def is_within(path: str, directory: str) -> bool:
    return (path + os.sep).startswith(directory.rstrip(os.sep) + os.sep)


def _is_output_directory(entry: os.DirEntry[str]) -> bool:
    return entry.name == "YOLOX_outputs" or os.path.exists(os.path.join(entry, MODEL_LABELLED))


def _list_entries(directory: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            visible_entries = [
                e for e in entries if e.name[0] != "." and e.name.lower() not in _SYSTEM_NAMES
            ]
    except OSError as error:
        raise LabelError(directory, f"cannot list the directory: {error.strerror}") from error
    return sorted(visible_entries, key=lambda entry: entry.name)
