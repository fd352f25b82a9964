"""Show a model's parameters, GFLOPs, input size and classes."""

import argparse
import json

from eyolox.checkpoints.resolve import resolve_checkpoint
from eyolox.cli.flags import add_model_flags, get_specified_model
from eyolox.inference.engines.factory import describe_model
from eyolox.log import print_text


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, "a checkpoint, an export or yolox-*")
    parser.add_argument("--json", action="store_true", help="print only JSON")


def run(args: argparse.Namespace) -> None:
    model = get_specified_model(args) or (None if args.checkpoint else "eyolox-s")
    file, spec = resolve_checkpoint(args.checkpoint, model) if args.checkpoint else (None, model)
    info = describe_model(file, spec, args.size)
    if args.json:
        fields: tuple[str, ...] = ("params", "gflops", "input_size", "class_names", "tile_scales")
        fields += ("conf", "nms", "max_detections")
        print(json.dumps({name: getattr(info, name) for name in fields}))
        return
    height, width = info.input_size
    print_text(f"Model       {args.checkpoint or model}")
    print(f"Parameters  {info.params:,}")
    print(f"GFLOPs      {info.gflops:.2f}")
    print(f"Input       {height} high, {width} wide")
    if info.tile_scales:
        scales = ", ".join(f"{scale:.0%}" for scale in info.tile_scales)
        print(f"Tiles       at {scales} resolution")
    if not info.raw:
        print(f"Thresholds  conf {info.conf:g}, NMS {info.nms:g}, {info.max_detections:,} boxes")
    print_text(f"Classes     {len(info.class_names)}: {', '.join(info.class_names)}")
