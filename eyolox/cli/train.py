"""Train a model on the dataset in --data, or with the Exp file in -f."""

from argparse import ArgumentParser, Namespace

from eyolox.cli import flags
from eyolox.resource_limits import pause_gc

preprocess_arguments = flags.expand_bare_cache_flag


def configure_parser(parser: ArgumentParser) -> None:
    flags.add_model_flags(parser, "fine-tune from this checkpoint")
    flags.add_exp_flags(parser)
    flags.add_data_flags(parser)
    add_argument = parser.add_argument
    add_argument("--out", metavar="DIR", help="the run directory (default: in YOLOX_outputs)")
    add_argument(
        "--resume", action="store_true", help="resume the newest run, or the one in --out or -c"
    )
    add_argument(
        "-e", "--start_epoch", type=int, metavar="N", help="with --resume, the epoch to resume at"
    )
    flags.add_training_flags(parser)


def run(args: Namespace) -> None:
    flags.hide_unused_gpus(args)
    with pause_gc():
        from eyolox.training.api import train  # it imports torch, which --help does not need

    train(**vars(args))
