"""Print each model's parameters, GFLOPs and `Detector` latency, as a Markdown table."""

import argparse
import os
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tabulate import tabulate

from benchmarks.detection import CALLS_PER_ROUND, PHOTOS_HW, build_detection_task, load_detector
from benchmarks.models import save_random_checkpoint
from benchmarks.timing import measure_median_seconds
from eyolox.inference.engines.factory import describe_model

SIZES = ("nano", "tiny", "s", "m", "l")
ROUND_COUNT = 10


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sizes", description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES, help="default: all")
    table = []
    with TemporaryDirectory() as directory:
        os.environ["EYOLOX_CACHE"] = directory
        for size in parser.parse_args().sizes:
            checkpoints = {
                name: save_random_checkpoint(name, Path(directory))
                for name in (f"eyolox-{size}", f"yolox-{size}")
            }
            builders = {
                name: partial(
                    build_detection_task, partial(load_detector, path), PHOTOS_HW["4:3 photo"]
                )
                for name, path in checkpoints.items()
            }
            for name, seconds in measure_median_seconds(builders, ROUND_COUNT).items():
                info = describe_model(None, name, None)
                cells = (
                    f"{info.params:,}",
                    f"{info.gflops:.1f}",
                    f"{1e3 * seconds / CALLS_PER_ROUND:.1f}",
                )
                table.append([f"`{name}`", info.input_size[0], *cells])
    headers = ["Model", "Input size", "Parameters", "GFLOPs", "Latency, ms"]
    print(tabulate(table, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
