"""How often `AP_interval` on a random subset of the images contains the AP on all of them."""

import argparse

import numpy as np

import eyolox
from eyolox.data.metrics.bootstrap import Bootstrap
from eyolox.data.metrics.coco_ap import IOU_THRESHOLDS
from eyolox.data.metrics.matching import match_detections


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("data")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10, 25, 50, 100])
    parser.add_argument("--trials", type=int, default=100)
    args = parser.parse_args()
    report, rng = eyolox.evaluate(args.checkpoint, args.data), np.random.default_rng(0)
    for size in args.sizes:
        bootstrap, rows = Bootstrap.from_groups([[index] for index in range(size)]), []
        for _ in range(args.trials):
            indices = rng.choice(len(report.split), size, replace=False)
            split = report.split.select_subset(indices, "val")
            predictions = [report.predictions[index] for index in indices]
            matches = match_detections(split, predictions, IOU_THRESHOLDS)
            (ap,) = Bootstrap(np.ones((1, size), np.float32), size).resample_ap(split, matches)
            rows.append(
                (ap, *bootstrap.compute_interval(ap, bootstrap.resample_ap(split, matches)))
            )
        aps, lower_bounds, upper_bounds = np.transpose(rows)
        coverage = np.mean((lower_bounds <= report["AP"]) & (upper_bounds >= report["AP"]))
        width = np.mean(upper_bounds - lower_bounds)
        print(f"{size} images: coverage {coverage:.0%}, width {width:.3f}, AP {aps.mean():.3f}")


if __name__ == "__main__":
    main()
