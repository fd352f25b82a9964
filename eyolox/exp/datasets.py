"""Adapters from `Split` to the dataset interface of YOLOX's augmentation and evaluator."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from yolox.data import MosaicDetection
from yolox.data.data_augment import get_aug_params
from yolox.data.datasets.datasets_wrapper import Dataset

from eyolox.data.coco_export import build_coco_api
from eyolox.data.dataset import Split
from eyolox.data.image_cache import ResizedImageCache
from eyolox.data.tile_sampling import TileSampler, count_tiles_per_epoch
from eyolox.imaging.images import read_image, resize_for_training
from eyolox.imaging.sizes import compute_resize_ratio

# COCO has 7.3 boxes an image. Data above these thresholds overflows upstream's 120 labels a sample.
DENSE_MEAN_BOX_THRESHOLD, DENSE_MAX_BOX_THRESHOLD = 10, 100
IMAGES_PER_SAMPLE = 5  # a mosaic's four and MixUp's one


class SplitDataset(Dataset):
    """Returns the same items as upstream's `COCODataset`, from a split of any format."""

    def __init__(
        self,
        split: Split,
        size_hw: tuple[int, int],
        preproc: Callable,
        cache: bool = False,
        antialias: bool = False,
    ) -> None:
        super().__init__(size_hw)
        self.img_size = size_hw
        self.preproc, self.antialias = preproc, antialias
        self.cache = ResizedImageCache(split.images, size_hw, antialias) if cache else None
        self.use_split(split)

    def use_split(self, split: Split) -> None:
        """Replace the split with one that has the same images and another class list."""
        self.split = split
        self.class_ids = list(split.category_ids)
        self.__dict__.pop("coco", None)

    @cached_property
    def coco(self) -> COCO:
        return build_coco_api(self.split)

    def __len__(self) -> int:
        return len(self.split)

    def load_anno(self, index: int) -> NDArray[np.float64]:
        image, labels = self.split.images[index], self.split.get_label_rows(index)
        labels[:, :4] *= compute_resize_ratio((image.height, image.width), self.img_size)
        return labels

    def pull_item(self, index: int) -> tuple[Any, ...]:
        image = self.split.images[index]
        if self.cache is not None:
            pixels = self.cache[index]
        else:
            pixels = read_image(image.path, apply_exif=image.apply_exif)
            pixels = resize_for_training(pixels, self.img_size, self.antialias)
        return pixels, self.load_anno(index), (image.height, image.width), np.array([image.id])

    @Dataset.mosaic_getitem
    def __getitem__(self, index: int) -> tuple[Any, ...]:
        pixels, labels, size_hw, image_id = self.pull_item(index)
        return *self.preproc(pixels, labels, self.input_dim), size_hw, image_id


class TileDataset(SplitDataset):
    """Returns tiles in place of full images."""

    def __init__(
        self,
        split: Split,
        size_hw: tuple[int, int],
        preproc: Callable,
        cache: bool,
        scales: Sequence[float],
    ) -> None:
        super().__init__(split, size_hw, preproc)
        self.sampler = TileSampler(split, size_hw, scales, cache)
        self.image_indices = np.repeat(
            np.arange(len(split)), count_tiles_per_epoch(split, size_hw, scales)
        )

    def __len__(self) -> int:
        return len(self.image_indices)

    def load_anno(self, index: int) -> NDArray[np.float64]:
        """Return the full image's labels. MixUp asks only whether there are any."""
        return self.split.get_label_rows(self.image_indices[index])

    def pull_item(self, index: int) -> tuple[Any, ...]:
        image = self.image_indices[index]
        pixels, labels = self.sampler.sample_tile(image, self.load_anno(index))
        return pixels, labels, pixels.shape[:2], np.array([self.split.images[image].id])


class CenteredMosaic(MosaicDetection):
    """Crops the mosaic's center. Upstream crops its top left corner, which is often empty."""

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        # Upstream draws from these two ranges, and scales about the corner.
        dataset_copy = copy(self)
        scale = get_aug_params(self.scale, center=1.0)
        translate_range = (
            self.translate if np.ndim(self.translate) else (-self.translate, self.translate)
        )
        dataset_copy.scale = scale, scale
        dataset_copy.translate = tuple(0.5 - scale + shift for shift in translate_range)
        return MosaicDetection.__getitem__(dataset_copy, index)


def iter_leaf_datasets(dataset: Any) -> Iterator[Any]:
    """Yield the datasets that hold a split, inside any mosaic and concatenation wrappers."""
    if hasattr(dataset, "use_split"):
        yield dataset
    elif hasattr(dataset, "_dataset"):
        yield from iter_leaf_datasets(dataset._dataset)
    else:
        for child in getattr(dataset, "datasets", ()):
            yield from iter_leaf_datasets(child)


def increase_max_labels(dataset: Any, ignore_density: bool = False) -> None:
    """Raise a mosaic dataset's label limit so that none is dropped, if the data is dense."""
    splits = [leaf.split for leaf in iter_leaf_datasets(dataset)]
    if not splits or not hasattr(getattr(dataset, "preproc", None), "max_labels"):
        return
    counts = np.concatenate([np.diff(split.offsets) for split in splits])
    if (
        ignore_density
        or counts.mean() > DENSE_MEAN_BOX_THRESHOLD
        or counts.max() > DENSE_MAX_BOX_THRESHOLD
    ):
        required_label_count = IMAGES_PER_SAMPLE * int(counts.max())
        dataset.preproc.max_labels = max(dataset.preproc.max_labels, required_label_count)
