"""The default `eyolox train --data` as a whole command, against YOLOX and Ultralytics."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import eyolox
from benchmarks.detection import make_offline_environment
from benchmarks.synthetic_images import write_photo_set
from benchmarks.timing import BenchmarkRow, Command, measure_command_seconds
from eyolox.resource_limits import get_cpu_count
from eyolox.upstream.overrides import format_overrides

IMAGE_COUNT, VAL_IMAGE_COUNT, BOXES_PER_IMAGE = 200, 40, 7
EPOCH_COUNT, BATCH_SIZE, SIZE = 10, 8, 416
EYOLOX_SLICE_SECONDS, PEER_SLICE_SECONDS = 3, 5  # so that all end at about the same time
_UPSTREAM_SCRIPT = """
import runpy, sys
from eyolox import upstream
upstream.activate()
runpy.run_path(str(upstream.ROOT / "tools/train.py"), run_name="__main__")
"""


def measure_rows(directory: Path, ultralytics: Path | None) -> Iterator[BenchmarkRow]:
    """Each command runs once, on the same images at the same size and batch size."""
    from benchmarks.models import save_random_checkpoint

    data = write_photo_set(
        directory / "finetuning", IMAGE_COUNT, (480, 640), BOXES_PER_IMAGE, VAL_IMAGE_COUNT
    )
    weights = save_random_checkpoint("yolox-nano", directory)
    flags = ["-n", "yolox-nano", "-b", BATCH_SIZE, "-c", weights]
    train = [sys.executable, "-m", "eyolox", "train", *flags, "--data", data, "--size", SIZE]
    commands: dict[str, list[Any]] = {"eyolox": [*train, "--epochs", EPOCH_COUNT, "--seed", 0]}

    settings = {"data_dir": data, "max_epoch": EPOCH_COUNT, "warmup_epochs": 1, "no_aug_epochs": 1}
    settings |= {"random_size": (SIZE // 32,) * 2, "data_num_workers": get_cpu_count() // 4}
    overrides = format_overrides(settings)
    commands["YOLOX's trainer"] = [sys.executable, "-c", _UPSTREAM_SCRIPT, *flags, *overrides]
    if ultralytics:
        config = eyolox.convert(data, directory / "finetuning_yolo", to="yolo") / "data.yaml"
        options = {"data": str(config), "epochs": EPOCH_COUNT, "batch": BATCH_SIZE, "imgsz": SIZE}
        script = Path(__file__).with_name("yolo26_training.py")
        arguments = [ultralytics.absolute(), script, json.dumps(options)]
        commands["YOLO26n"] = arguments

    environment = os.environ | make_offline_environment(str(directory))
    # Ours would take the peers' turns for other programs' load, and use fewer threads.
    eyolox_environment = environment | {"OMP_NUM_THREADS": str(get_cpu_count())}
    seconds = measure_command_seconds(
        {
            name: Command(arguments, eyolox_environment, EYOLOX_SLICE_SECONDS)
            if name == "eyolox"
            else Command(arguments, environment, PEER_SLICE_SECONDS)
            for name, arguments in commands.items()
        },
        directory,
    )
    workload = f"Fine-tuning YOLOX-nano, {EPOCH_COUNT} epochs of {IMAGE_COUNT} images"
    eyolox_seconds = seconds.pop("eyolox")
    for peer, peer_seconds in seconds.items():
        yield BenchmarkRow(workload, peer, peer_seconds, 0, eyolox_seconds)
