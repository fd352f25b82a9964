"""Time EYOLOX against its peers, on the GPU if there is one, and print a Markdown table."""

import argparse
import os
import sys
from contextlib import redirect_stdout, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import TemporaryDirectory

from tabulate import tabulate

from benchmarks import detection, files, finetuning, scoring, training
from benchmarks.timing import BenchmarkRow
from eyolox.devices import find_gpus
from eyolox.resource_limits import describe_cpu

GROUPS = ("detection", "nano", "int8", "files", "training", "finetuning", "scoring")


def describe_hardware(on_gpu: bool) -> str:
    import torch

    has_bf16 = torch.cpu.get_capabilities().get("avx512_bf16")
    descriptions = [f"{describe_cpu()} {'with' if has_bf16 else 'without'} bf16"]
    if on_gpu:
        descriptions.append(torch.cuda.get_device_name())
    for package in ("torch", "openvino"):
        with suppress(PackageNotFoundError):
            descriptions.append(f"{package} {version(package)}")
    return ", ".join(descriptions)


def format_cells(row: BenchmarkRow) -> list[str]:
    texts = [row.workload, row.peer, f"{1e3 * row.peer_seconds:,.1f}"]
    for seconds in (row.eyolox_seconds, row.yolox_seconds):
        texts += (
            [f"{1e3 * seconds:,.1f}", f"{row.peer_seconds / seconds:.2f}×"] if seconds else ["", ""]
        )
    return texts


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(GROUPS)} (default: all)")
    parser.add_argument("--ultralytics", type=Path, metavar="PYTHON", help="its interpreter")
    parser.add_argument("--rounds", type=int, default=5, help="more give steadier medians")
    args, on_gpu = parser.parse_intermixed_args(), bool(find_gpus().usable_indices)
    if unknown_groups := set(args.groups) - set(GROUPS):
        parser.error(f"the groups are {', '.join(GROUPS)}, not {', '.join(unknown_groups)}")
    selected_groups = args.groups or [name for name in GROUPS if not (on_gpu and name == "int8")]

    table = []
    with TemporaryDirectory() as cache_directory, redirect_stdout(sys.stderr):
        os.environ["EYOLOX_CACHE"], directory = cache_directory, Path(cache_directory)
        groups = {
            "detection": detection.measure_detection(
                directory, on_gpu, args.rounds, args.ultralytics
            ),
            "nano": detection.measure_nano(directory, on_gpu, args.rounds, args.ultralytics),
            "int8": detection.measure_int8(directory, args.rounds),
            "files": files.measure_rows(directory, on_gpu, args.rounds),
            "training": training.measure_training(directory, on_gpu, args.rounds),
            "finetuning": finetuning.measure_rows(directory, args.ultralytics),
            "scoring": scoring.measure_rows(),
        }
        for name in dict.fromkeys(selected_groups):
            for row in groups[name]:
                table.append(format_cells(row))
                print(*table[-1], sep=" | ")
    headers = ["Work", "Peer", "Peer, ms", "EYOLOX, ms", "Speed", "YOLOX, ms", "Speed"]
    print(describe_hardware(on_gpu), end="\n\n")
    print(tabulate(table, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
