"""The `eyolox` program. Each command is a module with `configure_parser` and `run`."""

import argparse
import errno
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from eyolox import TORCH_COMMANDS, __version__, upstream
from eyolox.distributed.signals import interrupt_on_sigterm
from eyolox.errors import EyoloxError, redact_credentials
from eyolox.log import log_to_terminal, print_text

COMMANDS = {
    "train": "train a model",
    "compare": "train several models under one budget, and report on them",
    "check": "validate a dataset and print its statistics",
    "convert": "join datasets, rename classes, and change the label format",
    "eval": "measure a model's AP",
    "predict": "detect objects",
    "export": "write a model for ONNX, OpenVINO or ncnn",
    "info": "show a model's parameters and GFLOPs",
}
EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE


class _ArgumentParser(argparse.ArgumentParser):
    """Parses one command line. It rejects a repeated flag, where argparse keeps the last value."""

    _seen_actions: frozenset[argparse.Action] = frozenset()

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        is_repeatable = isinstance(action, argparse._AppendAction) or not action.option_strings
        if action in self._seen_actions and not is_repeatable:
            raise argparse.ArgumentError(action, "may be specified only once")
        self._seen_actions |= {action}
        return super()._get_values(action, arg_strings)

    def error(self, message: str) -> NoReturn:
        super().error(redact_credentials(message))


def main(argv: Sequence[str] | None = None) -> int:
    _escape_unencodable_stdout()
    command_list = "\n".join(f"  {name:<9}{summary}" for name, summary in COMMANDS.items())
    parser = _ArgumentParser(
        "eyolox",
        description=f"commands:\n{command_list}",
        epilog="`eyolox COMMAND --help` lists a command's flags.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"eyolox {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    argv = sys.argv[1:] if argv is None else argv
    command = parser.parse_args(argv[:1]).command
    return run_command(command, argv[1:], prog=f"eyolox {command}")


def run_command(module: str, argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    """Run the command in `eyolox.cli.<module>`, and return the exit status."""
    _escape_unencodable_stdout()
    command = import_module(f"eyolox.cli.{module}")
    parser = _ArgumentParser(prog, description=command.__doc__)
    command.configure_parser(parser)
    preprocess = getattr(command, "preprocess_arguments", list)  # for syntax that argparse lacks
    args = parser.parse_intermixed_args(preprocess(sys.argv[1:] if argv is None else argv))

    log_to_terminal()
    try:
        if module in TORCH_COMMANDS:
            upstream.require_torch(prog)
        upstream.activate()
        sys.path.append(os.getcwd())  # for what an Exp's methods import from the user's project
        with interrupt_on_sigterm():
            status = command.run(args) or 0
        sys.stdout.flush()
        return status
    except (EyoloxError, OSError) as error:
        if _is_broken_stdout(error):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the last flush
            return EXIT_BROKEN_PIPE
        print_text(redact_credentials(f"error: {error}"), sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print_text(str(interrupt) or "Interrupted.", sys.stderr)
        return EXIT_INTERRUPTED


def _escape_unencodable_stdout() -> None:
    """The C locale and a pipe on Windows encode only some characters."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _is_broken_stdout(error: Exception) -> bool:
    """Detect a closed stdout pipe. Windows reports it as EINVAL, so write again to confirm."""
    if getattr(error, "errno", None) in (errno.EPIPE, errno.EINVAL):
        try:
            print(flush=True)
        except OSError:
            return True
    return False
