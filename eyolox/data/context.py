"""The state of one dataset read, and the resulting file usage."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from eyolox.data.file_index import FileIndex
from eyolox.data.image_lookup import ImageFinder
from eyolox.data.names import format_list
from eyolox.data.problems import ProblemList
from eyolox.data.validation import RawSplit


@dataclass(frozen=True)
class FileUsage:
    used: dict[str, int]  # file count by split
    unused: dict[str, list[str]]  # paths by reason

    def format_summary(self, example_count: int = 0) -> str:
        clauses = [f"{count:,} in {split}" for split, count in self.used.items()]
        for reason, paths in self.unused.items():
            examples = f" ({format_list(map(os.path.basename, paths), example_count)})"
            clauses.append(f"{len(paths):,} {reason}{examples if example_count else ''}")
        return ", ".join(clauses) or "none"


class ReadContext:
    def __init__(self, index: FileIndex, problems: ProblemList) -> None:
        self.index, self.finder, self.problems = index, ImageFinder(index), problems
        self._unused_reasons: dict[str, str] = {}

    def add_trees(self, directories: Sequence[str]) -> None:
        if directories:
            self.index = self.index.with_paths(directories)
            self.finder = ImageFinder(self.index, self.finder.shadowed_image)

    def mark_unused(self, paths: Iterable[str], reason: str = "in no split") -> None:
        self._unused_reasons |= dict.fromkeys(paths, reason)

    def count_file_usage(self, raw_splits: Sequence[RawSplit], suffix: str) -> dict[str, FileUsage]:
        """Return the usage of the images, and of the files with the label format's `suffix`."""
        images, labels = {}, {}
        for raw in raw_splits:
            accepted_images = [image for image in raw.images if not image.is_rejected]
            images[raw.name] = {image.path for image in accepted_images}
            labels[raw.name] = {
                image.source for image in accepted_images if image.source != image.path
            }
            rejected_paths = (p for i in raw.images if i.is_rejected for p in (i.path, i.source))
            self.mark_unused(rejected_paths, "rejected")

        def count_usage(used: dict[str, set[str]], paths: Iterable[str], reason: str) -> FileUsage:
            unused, used_paths = defaultdict(list), set[str]().union(*used.values())
            for path in paths:
                if path not in used_paths:
                    unused[self._unused_reasons.get(path, reason)].append(path)
            return FileUsage({name: len(files) for name, files in used.items()}, dict(unused))

        label_usage = count_usage(labels, self.index.iter_files(suffix), "not read as labels")
        image_usage = count_usage(images, self.index.iter_images(), "left out as unlabelled")
        return {"images": image_usage, f"{suffix} files": label_usage}
