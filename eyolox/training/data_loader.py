"""Batches that depend on the seed and the step alone, so that a run repeats and resumes exactly."""

import random
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from yolox.data import TrainTransform

from eyolox.distributed.launch import seed_everything
from eyolox.distributed.workers import defer_stop_signals, verify_worker_startup


def create_seeded_loader(
    loader: DataLoader, step: int, seed: int, rank: int, use_compact_batches: bool
) -> DataLoader:
    """Return the batches of `loader` from `step` on. Compact ones are uint8 and unpadded."""
    if loader.num_workers:
        verify_worker_startup()
    batch_sampler: Any = loader.batch_sampler
    return DataLoader(
        _SeededBatchDataset(loader, seed, rank, use_compact_batches),
        batch_size=None,
        sampler=islice(enumerate(batch_sampler), step, None),
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory and torch.cuda.is_available(),
        worker_init_fn=defer_stop_signals,
    )


class CpuPrefetcher:
    """Replaces upstream's prefetcher, which moves batches to a GPU if there is one."""

    def __init__(self, loader: DataLoader) -> None:
        self.loader: Any = iter(loader)

    def next(self) -> Any:
        return next(self.loader)[:2]


class _SeededBatchDataset(Dataset):
    def __init__(self, loader: DataLoader, seed: int, rank: int, use_compact_batches: bool) -> None:
        self.dataset, self.collate_fn = loader.dataset, loader.collate_fn
        self.entropy = seed, rank
        self.use_compact_batches = (
            use_compact_batches and type(getattr(self.dataset, "preproc", None)) is TrainTransform
        )

    def __getitem__(self, batch: tuple[int, list[Any]]) -> Any:
        step, indices = batch
        trainer_state = random.getstate()  # without workers, this is the trainer's generator
        seed_everything(*self.entropy, step)
        samples = [self.dataset[index] for index in indices]
        random.setstate(trainer_state)
        if self.use_compact_batches:
            box_count = max(1, *(np.count_nonzero(sample[1].any(1)) for sample in samples))
            samples = [(s[0].astype(np.uint8), s[1][:box_count], 0, 0) for s in samples]
        return self.collate_fn(samples)
