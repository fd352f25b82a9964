"""Measure a model's AP: on any dataset with --data, or with an Exp's dataset and evaluator."""

import json
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout

from eyolox.cli import flags
from eyolox.cli.upstream_tools import TENSORRT_HELP
from eyolox.distributed.options import LaunchOptions
from eyolox.distributed.torchrun import is_main_launch_process
from eyolox.errors import OptionError
from eyolox.evaluation.api import evaluate
from eyolox.evaluation.report import claim_outputs
from eyolox.log import print_text

_CLI_ARGUMENTS = {"checkpoint", "model", "json", "out", "save_json", "trt"}


def configure_parser(parser: ArgumentParser) -> None:
    flags.add_model_flags(parser, "a checkpoint, an export or yolox-*")
    flags.add_exp_flags(parser)
    flags.add_data_flags(parser)

    group = parser.add_argument_group("evaluation")
    group.add_argument("--split", metavar="NAME", help="the split to evaluate (default: val)")
    group.add_argument("--conf", type=float, help="the confidence threshold (default: 0.01)")
    group.add_argument("--nms", type=float, help="the IoU threshold of NMS (default: 0.65)")
    for name in ("recall", "precision"):
        help_text = f"find the confidence threshold for at least this {name}"
        group.add_argument(f"--min-{name}", type=float, metavar="X", help=help_text)
    flags.add_tile_flag(parser)
    flags.add_names_flag(parser)
    group.add_argument("--fp16", action="store_true", help="run in half precision")

    group = parser.add_argument_group("output")
    group.add_argument("--json", action="store_true", help="print the metrics as JSON")
    group.add_argument(
        "--out", default="YOLOX_outputs/eval", metavar="DIR", help="the output directory"
    )
    group.add_argument("--save-json", metavar="FILE", help="write the detections as COCO results")

    group = parser.add_argument_group("with an Exp")
    group.add_argument("--fuse", action="store_true", help="fold BatchNorm into convolutions")
    group.add_argument("--legacy", action="store_true", help="for weights from before YOLOX 0.1.1")
    group.add_argument("--test", action="store_true", help="detect on COCO's test-dev")
    group.add_argument("--speed", action="store_true", help="time an untrained model")
    group.add_argument("--trt", action="store_true", help="explain how to use TensorRT")
    group.add_argument("--seed", type=int, metavar="N", help="the random seed")
    flags.add_process_flags(parser)
    parser.set_defaults(machine_rank=0)  # a command is always a job, so its launch is validated


def run(args: Namespace) -> None:
    if args.trt:
        raise OptionError(TENSORRT_HELP)
    if not (args.checkpoint or args.model or args.exp_file or args.experiment_name):
        raise OptionError("Specify the model to evaluate, with -c, -n or -f.")
    flags.hide_unused_gpus(args)
    options = flags.get_specified_options(args, *vars(args).keys() - _CLI_ARGUMENTS)
    is_main = is_main_launch_process(LaunchOptions(machine_rank=args.machine_rank))
    with claim_outputs(*((args.out, args.save_json) if is_main else (None, None))) as save_result:
        with redirect_stdout(sys.stderr):  # an Exp's code may print
            result = evaluate(args.checkpoint, model_name=args.model, **options)
        if is_main:
            print_text(json.dumps(result.as_dict()) if args.json else str(result))
        save_result(result)
