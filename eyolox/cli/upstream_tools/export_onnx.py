"""Export ONNX as upstream does, for YOLOX's deployment demos. `eyolox export` returns boxes."""

import argparse
from pathlib import Path

from eyolox.cli.flags import add_exp_flags, add_model_flags
from eyolox.cli.upstream_tools.model_arguments import CKPT_HELP, resolve_model
from eyolox.errors import OptionError
from eyolox.log import print_text
from eyolox.outputs import claim_named_file

_DEFAULT_OUTPUT = Path("yolox.onnx")


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, CKPT_HELP)
    add_exp_flags(parser)
    parser.add_argument("--output-name", type=Path, help="the file to write (default: yolox.onnx)")
    parser.add_argument("--input", default="images", help="the input's name")
    parser.add_argument("--output", default="output", help="the output's name")
    parser.add_argument("-o", "--opset", type=int, default=11, help="ONNX opset (default: 11)")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--dynamic", action="store_true", help="take any batch size")
    parser.add_argument("--no-onnxsim", action="store_true", help="accepted: onnxsim is never used")
    parser.add_argument("--decode_in_inference", action="store_true", help="decode the grids")


def run(args: argparse.Namespace) -> None:
    from eyolox.exporters.yolox_onnx import export_yolox_onnx

    checkpoint, exp, size, _ = resolve_model(args)
    if not args.output_name and _DEFAULT_OUTPUT.exists():
        raise OptionError(f"{_DEFAULT_OUTPUT} exists. To replace it, name it with --output-name.")
    target = args.output_name or _DEFAULT_OUTPUT
    with claim_named_file(target):
        export_yolox_onnx(
            checkpoint,
            exp,
            target,
            size,
            input_name=args.input,
            output_name=args.output,
            opset=args.opset,
            batch_size=args.batch_size,
            dynamic_batch=args.dynamic,
            decode=args.decode_in_inference,
        )
    print_text(f"Wrote {target}. Its results agree with those of {checkpoint}.")
