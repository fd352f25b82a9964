"""Detect objects in images, directories, globs, videos, cameras or URLs."""

import argparse
from pathlib import Path

from eyolox.cli import flags
from eyolox.prediction.api import DEFAULT_OUTPUT_DIRECTORY, OUTPUT_FORMATS, predict


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="+", metavar="SOURCE", help="a file, directory, glob, URL or camera index"
    )
    flags.add_model_flags(parser, "a checkpoint, an export or yolox-* (default: yolox-s)")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help=f"default: a new directory like {DEFAULT_OUTPUT_DIRECTORY}",
    )
    parser.add_argument(
        "--save",
        metavar="FORMATS",
        help=f"comma-separated outputs: {', '.join(OUTPUT_FORMATS)} (default: pictures,jsonl)",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print JSON Lines; writes files only with --out or --save",
    )
    flags.add_threshold_flags(parser)
    parser.add_argument(
        "--classes",
        type=flags.parse_comma_list,
        metavar="A,B,…",
        help="keep only these names or ids",
    )
    parser.add_argument("--agnostic-nms", action="store_true", help="apply NMS across classes")
    flags.add_tile_flag(parser)
    flags.add_names_flag(parser)
    parser.add_argument("--stride", type=int, metavar="N", help="read every Nth frame of a video")
    parser.add_argument(
        "--select",
        type=int,
        metavar="N",
        help="keep the N images or frames that are most worth labelling (--save: labelme)",
    )
    parser.add_argument("--track", action="store_true", help="track objects across frames")
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="S",
        help="the timeout in seconds for a frame from a camera or URL (default: 30)",
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the fastest)")
    parser.add_argument("--precision", help="fp32 for full precision (default: the fastest)")


def run(args: argparse.Namespace) -> int:
    options = flags.get_specified_options(args, *vars(args).keys() - {"model", "exp_file"})
    return int(predict(model=flags.get_specified_model(args), **options).unreadable > 0)
