"""Write one or several datasets as one new dataset, in any label format."""

import argparse

from eyolox.data.convert import convert
from eyolox.data.names import LABEL_FORMATS
from eyolox.errors import OptionError


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="+", metavar="DIR", help="a directory, zip or label file")
    parser.add_argument("--to", choices=LABEL_FORMATS, required=True, help="the format to write")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty directory")
    parser.add_argument(
        "--rename",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="rename a class, or merge it into another; may be repeated",
    )
    parser.add_argument("--format", choices=LABEL_FORMATS, help="the format to read, if ambiguous")
    parser.add_argument("--skip-bad", action="store_true", help="skip unusable images")


def run(args: argparse.Namespace) -> None:
    rename: dict[str, str] = {}
    for text in args.rename:
        old_name, separator, new_name = text.partition("=")
        if not separator or rename.setdefault(old_name, new_name) != new_name:
            raise OptionError(f"--rename takes OLD=NEW, once for each OLD; got {text!r}.")
    args.rename = rename
    convert(**vars(args))
