"""Train several models under one budget, and report on them. Repeat the command to resume."""

import sys
from argparse import ArgumentParser, Namespace
from itertools import takewhile
from pathlib import Path

from eyolox.cli import flags
from eyolox.log import print_text

preprocess_arguments = flags.expand_bare_cache_flag


def configure_parser(parser: ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="NAME|EXP|RUN",
        help="models, Exp files, checkpoints or finished runs; then any KEY VALUE overrides",
    )
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="the directory for the runs and the report"
    )
    parser.add_argument(
        "--table", type=int, metavar="N", help="add the models of the paper's Table 1, 2, 3 or 5"
    )
    parser.add_argument(
        "--seeds", type=int, default=1, metavar="N", help="the number of runs of each model"
    )
    parser.add_argument(
        "--split", metavar="NAME", help="the split to evaluate on (default: test, or else val)"
    )
    parser.add_argument(
        "--resume", action="store_true", help="accepted, since a comparison always resumes"
    )
    flags.add_model_flags(parser, "fine-tune from this checkpoint", names=False)
    flags.add_data_flags(parser)
    flags.add_training_flags(parser)


def run(args: Namespace) -> None:
    flags.hide_unused_gpus(args)
    from eyolox.comparison.api import compare

    entries = list(takewhile(_is_entry, args.overrides))
    del args.overrides[: len(entries)]
    print_text(compare(entries, **vars(args)))
    print(f"The report is {Path(args.out, 'report.md')}", file=sys.stderr)


def _is_entry(argument: str) -> bool:
    """An override's KEY, in contrast, is a Python identifier."""
    return not argument.isidentifier() or Path(argument).is_dir() or "yolo" in argument.lower()
