"""Training with `--fast` against upstream's trainer, on the same model; and the two loaders."""

import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.synthetic_images import write_photo_set
from benchmarks.timing import BenchmarkRow, Task, measure_median_seconds

CPU_BOX_COUNT, COCO_BOXES_PER_IMAGE = 35, 7  # a mosaic of COCO images with MixUp has about 35
GPU_STEP_COUNT = 20  # per round; exceeds the loader's queue, so its speed counts
LOADER_SAMPLE_COUNT = 8


def configure_run(data: Path, model: str, batch_size: int, fast: bool) -> tuple[Any, Any, Any]:
    """Return the `TrainConfig`, its Exp, and the arguments of upstream's trainer."""
    from loguru import logger

    from eyolox import upstream

    upstream.activate()
    logger.remove()

    from eyolox.distributed.launch import resolve_launch
    from eyolox.training.builders import build_exp, make_upstream_args
    from eyolox.training.options import parse_train_options
    from eyolox.training.planner import PlanResources, plan_run

    values: Any = {"batch_size": batch_size, "fast": fast, "fp16": not fast, "pretrained": "none"}
    values["overrides"] = {"data_dir": data, "multiscale_range": 0}
    options = parse_train_options(model, out=data.parent / f"{model}_{fast}", **values)
    launch, resources = resolve_launch(options), PlanResources()
    config = plan_run(options, launch, None, resources)[0].config
    return config, build_exp(config, resources.splits), make_upstream_args(config, launch)


def build_step_task(data: Path, model: str, batch_size: int, fast: bool) -> Task:
    """On a GPU, steps fed by the loader. On a CPU, one step on a batch that is ready."""
    config, exp, upstream_args = configure_run(data, model, batch_size, fast)

    import torch
    from yolox.core import Trainer as UpstreamTrainer
    from yolox.utils import configure_module

    from eyolox.checkpoints.checkpoint import CheckpointCache
    from eyolox.training.trainer import Trainer

    configure_module()
    torch.backends.cudnn.benchmark = True
    if fast:
        (trainer := Trainer(exp, config)).prepare_training(CheckpointCache(), time.time())
    else:
        (trainer := UpstreamTrainer(exp, upstream_args)).before_train()
    trainer.epoch = trainer.iter = 0
    if not torch.cuda.is_available():
        samples = [trainer.train_loader.dataset[False, index] for index in range(batch_size)]
        images, labels, *_ = torch.utils.data.default_collate([sample[:2] for sample in samples])
        batch = images, labels[:, :CPU_BOX_COUNT] if fast else labels
        trainer.prefetcher = SimpleNamespace(next=lambda: batch)
        return trainer.train_one_iter

    def run_steps() -> None:
        for _ in range(GPU_STEP_COUNT):
            trainer.train_one_iter()
        torch.cuda.synchronize()

    return run_steps


def build_loader_task(data: Path, unpatched_directory: Path | None) -> Task:
    """Mosaic and MixUp samples at 640 px, from `unpatched_directory` or from `--fast`."""
    if unpatched_directory is None:
        config, exp, _ = configure_run(data, "eyolox-s", 1, fast=True)
        loader = exp.get_data_loader(1, False, cache_img=config.cache)
    else:
        sys.path.insert(0, str(unpatched_directory))
        from yolox.exp import Exp

        exp, sys.stdout = Exp(), sys.stderr
        exp.data_dir, exp.data_num_workers = str(data), 0
        loader = exp.get_data_loader(1, False)

    from yolox.utils import configure_module

    configure_module()
    return lambda: [loader.dataset[True, index] for index in range(LOADER_SAMPLE_COUNT)]


def measure_training(directory: Path, on_gpu: bool, round_count: int) -> Iterator[BenchmarkRow]:
    boxes = COCO_BOXES_PER_IMAGE if on_gpu else CPU_BOX_COUNT
    data = write_photo_set(directory / "small", 128 if on_gpu else 8, (480, 640), boxes)
    for model, size, batch_size in (("eyolox-s", 640, 4), ("eyolox-nano", 416, 8)):
        batch_size = 64 if on_gpu else batch_size
        tasks = {
            str(fast): partial(build_step_task, data, model, batch_size, fast)
            for fast in (False, True)
        }
        peer, eyolox = measure_median_seconds(tasks, round_count).values()
        images = batch_size * (GPU_STEP_COUNT if on_gpu else 1)
        yield BenchmarkRow(
            f"Training {model} with --fast, {size} px, batch {batch_size}",
            "YOLOX's --fp16 trainer" if on_gpu else "YOLOX's step",
            peer / images,
            eyolox / images,
        )
    if not on_gpu:
        from setup import unpack_release

        data = write_photo_set(
            directory / "large", LOADER_SAMPLE_COUNT, (3000, 4000), COCO_BOXES_PER_IMAGE
        )
        loaders = {"peer": partial(build_loader_task, data, unpack_release(directory))}
        loaders["eyolox"] = partial(build_loader_task, data, None)
        peer, eyolox = (
            s / LOADER_SAMPLE_COUNT for s in measure_median_seconds(loaders, round_count).values()
        )
        yield BenchmarkRow("Loader, 12-megapixel photos, cached", "YOLOX's loader", peer, eyolox)
