"""The time to hold out validation images, and its leaks: python -m benchmarks.hold_out COUNT…"""

import argparse
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from loguru import logger

from eyolox.data.hold_out import ensure_validation
from eyolox.data.load import load_dataset
from eyolox.resource_limits import describe_cpu

SIZE_WH = (640, 480)


def write_dataset(directory: Path, image_count: int) -> None:
    """Write pairs: a random scene, and a mirrored, darker copy without a tenth of each side."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    (directory / "classes.txt").write_text("object")
    for number in range(image_count // 2):
        octaves = [cv2.resize(rng.normal(size=(3 * n, 4 * n)), (160, 120)) for n in (1, 2, 4, 8)]
        image = cv2.resize(cv2.convertScaleAbs(128 + 25 * np.sum(octaves, 0)), SIZE_WH)
        for suffix, pixels in {"a": image, "b": image[48:, :63:-1] // 4 * 3}.items():
            cv2.imwrite(str(directory / f"{number}_{suffix}.jpg"), pixels)
            (directory / f"{number}_{suffix}.txt").write_text("0 0.5 0.5 0.2 0.2")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image_counts", type=int, nargs="+", metavar="COUNT")
    logger.remove()
    print(describe_cpu())
    for image_count in parser.parse_args().image_counts:
        with TemporaryDirectory() as directory:
            os.environ["EYOLOX_CACHE"] = directory
            write_dataset(root := Path(directory, "data"), image_count)
            dataset, durations = load_dataset(root), []
            for _ in range(2):
                start_time = time.perf_counter()
                val = ensure_validation(dataset).split("val")
                durations.append(time.perf_counter() - start_time)
        scene_count = len({Path(path).stem.partition("_")[0] for path in val.paths})
        print(
            f"{image_count:,} images: {durations[0]:.1f} s, then {durations[1]:.1f} s from the "
            f"cache. {2 * scene_count - len(val)} of {len(val):,} have their copy in training."
        )


if __name__ == "__main__":
    main()
