"""Write a model for ONNX Runtime, OpenVINO, TensorRT or ncnn."""

import argparse

from eyolox.cli.flags import (
    add_model_flags,
    add_names_flag,
    add_threshold_flags,
    get_specified_model,
    get_specified_options,
)
from eyolox.errors import OptionError
from eyolox.log import print_text


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, "the checkpoint to export, or yolox-*")
    parser.add_argument(
        "--format",
        choices=("onnx", "openvino", "yolox-onnx", "ncnn"),
        help="onnx and openvino return boxes; yolox-onnx and ncnn return the grids that YOLOX's "
        "demos decode (default: the suffix of --out, or else onnx)",
    )
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="ends in .onnx, .xml or .param (default: beside the checkpoint)",
    )
    parser.add_argument(
        "--dynamic", action="store_true", help="take any batch and, except in yolox-onnx, any size"
    )
    parser.add_argument("--raw", action="store_true", help="omit decoding and NMS")
    add_threshold_flags(parser)
    add_names_flag(parser)

    group = parser.add_argument_group("INT8")
    group.add_argument("--int8", action="store_true", help="quantize, for OpenVINO")
    group.add_argument(
        "--data", action="append", metavar="DIR", help="a dataset to calibrate and measure AP on"
    )
    group.add_argument("--skip-bad", action="store_true", help="skip its unusable images")
    group.add_argument(
        "--max-drop",
        type=float,
        metavar="AP",
        help="accept this AP drop, at any speed (default: 0.01, and only if it is faster)",
    )


def run(args: argparse.Namespace) -> None:
    from eyolox.exporters.api import export

    if not (args.checkpoint or args.model or args.exp_file):
        raise OptionError("Specify -c CHECKPOINT, or an official model such as -c yolox-s.")
    options = get_specified_options(args, *vars(args).keys() - {"model", "exp_file"})
    output_path = export(model=get_specified_model(args), **options)
    verification_message = "" if args.int8 else " Its results agree with the checkpoint's."
    print_text(f"Wrote {output_path}.{verification_message}")
