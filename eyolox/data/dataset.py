"""The validated in-memory representation of all label formats."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from eyolox.data.names import format_list, match_classes, resolve_split_name
from eyolox.errors import EyoloxError


@dataclass(frozen=True, slots=True)
class ImageRecord:
    """An image file, with its size in the orientation that the labels use."""

    path: str
    height: int
    width: int
    id: int  # unique in its split; the label file's id if that is an integer
    apply_exif: bool = True  # False where the labels were drawn on the stored pixels
    source_id: int | str | None = None  # as the label file has it


@dataclass(frozen=True, eq=False)
class Split:
    """Images and their boxes. The box arrays share their first axis, sorted by image."""

    name: str
    classes: tuple[str, ...]
    category_ids: tuple[int, ...]  # each class's id in COCO results
    images: tuple[ImageRecord, ...]
    offsets: NDArray[np.int64]  # image i owns the boxes offsets[i]:offsets[i + 1]
    boxes_xyxy: NDArray[np.float64]  # pixels; inside the image, with a positive area
    class_ids: NDArray[np.int64]  # indices into `classes`
    areas: NDArray[np.float64]  # the declared area if there is one (COCO's masks)
    crowd: NDArray[np.bool_]
    difficult: NDArray[np.bool_]
    dropped_box_count: int = 0  # of the accepted images, for any reason
    root: str = ""  # of the dataset
    training_paths: tuple[str, ...] = ()  # of the dataset's other images that a model trains on
    is_held_out: bool = False  # taken from the training images, for lack of a val split
    is_model_labelled: bool = False
    undeclared_classes: frozenset[str] = frozenset()  # a model's, which the dataset never labels
    source_category_ids: Mapping[int, int | str] = field(default_factory=dict)  # as in the file

    def __len__(self) -> int:
        return len(self.images)

    @property
    def paths(self) -> list[str]:
        return [image.path for image in self.images]

    @cached_property
    def box_image_sizes_hw(self) -> NDArray[np.int64]:
        """The (height, width) of each box's image."""
        sizes = np.array([(image.height, image.width) for image in self.images], np.int64)
        return sizes.reshape(-1, 2)[self.get_box_image_indices()]

    @property
    def declared_class_mask(self) -> NDArray[np.bool_]:
        return np.array([name not in self.undeclared_classes for name in self.classes])

    @property
    def box_sizes_wh(self) -> NDArray[np.float64]:
        return self.boxes_xyxy[:, 2:] - self.boxes_xyxy[:, :2]

    def get_box_slice(self, image_index: int) -> slice:
        """Return the image's slice of the box arrays."""
        return slice(self.offsets[image_index], self.offsets[image_index + 1])

    def get_label_rows(self, image_index: int, keep_difficult: bool = True) -> NDArray[np.float64]:
        """Return the image's training labels, as rows of x1, y1, x2, y2, class."""
        rows = self.get_box_slice(image_index)
        keep_mask = ~self.crowd[rows] & (keep_difficult | ~self.difficult[rows])
        return np.column_stack([self.boxes_xyxy[rows], self.class_ids[rows]])[keep_mask]

    def get_box_image_indices(self) -> NDArray[np.int64]:
        """Return each box's index in `images`."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def count_boxes_per_class(self) -> NDArray[np.int64]:
        return np.bincount(self.class_ids, minlength=len(self.classes))

    def count_objects_per_class(self) -> NDArray[np.int64]:
        """Count the boxes of each class, excluding crowds and ignored regions."""
        return np.bincount(self.class_ids[~self.crowd], minlength=len(self.classes))

    def with_classes(self, names: Sequence[str]) -> Split:
        """Return a copy whose `class_ids` index `names`, matching the classes by name."""
        if tuple(names) == self.classes:
            return self
        target_class_ids = match_classes(self.classes, names)
        classes = list(
            zip(self.classes, target_class_ids, self.count_boxes_per_class(), strict=True)
        )
        if unknown_names := [
            name for name, target, box_count in classes if box_count and target is None
        ]:
            raise EyoloxError(
                f"The {self.name} split has boxes of {format_list(unknown_names, 20)}, but "
                f"the classes are {format_list(names, 20)}. Classes are matched by name: rename "
                "them in the labels, or use a model that has them."
            )
        id_map = dict(zip(target_class_ids, self.category_ids, strict=True))
        unused_ids = count(max(self.category_ids, default=0) + 1)
        ids = tuple(id_map[i] if i in id_map else next(unused_ids) for i in range(len(names)))
        class_ids = np.array([target or 0 for target in target_class_ids], np.int64)[self.class_ids]
        return replace(self, classes=tuple(names), category_ids=ids, class_ids=class_ids)

    def select_subset(self, indices: Iterable[int], name: str) -> Split:
        """Return the images at `indices`, in that order, with their boxes."""
        order = np.fromiter(indices, np.int64)
        counts = np.diff(self.offsets)[order]
        offsets = np.concatenate([[0], np.cumsum(counts)])
        rows = np.arange(offsets[-1]) + np.repeat(self.offsets[:-1][order] - offsets[:-1], counts)
        return replace(
            self,
            name=name,
            images=tuple(self.images[index] for index in order),
            offsets=offsets,
            boxes_xyxy=self.boxes_xyxy[rows],
            class_ids=self.class_ids[rows],
            areas=self.areas[rows],
            crowd=self.crowd[rows],
            difficult=self.difficult[rows],
            dropped_box_count=0,
        )


@dataclass(frozen=True, eq=False)
class Dataset:
    """Splits that share one list of classes."""

    root: Path
    format: str
    classes: tuple[str, ...]
    splits: dict[str, Split]
    skipped_paths: tuple[str, ...] = ()  # paths of the rejected images

    def split(self, name: str | None = None) -> Split:
        """Return a split by name or alias. None selects val, else test, else the only split."""
        if (resolved_name := resolve_split_name(name, self.splits)) is None:
            split_names = format_list(self.splits)
            raise EyoloxError(f"{self.root} has no {name or 'val'} split. It has: {split_names}.")
        return self.splits[resolved_name]
