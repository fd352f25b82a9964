"""Running commands in subprocesses that, where there is a fork server, need not import torch."""

import multiprocessing
import os
import sys
from contextlib import ExitStack
from typing import NamedTuple

from eyolox.cli.main import main
from eyolox.distributed.workers import configure_forkserver

TIMEOUT_SECONDS = 400
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


class ProcessResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


def run_concurrently(commands, **environment):
    """`commands` maps working directories to commands. Return a `ProcessResult` for each.

    A command is a function, or a list of arguments that starts with `eyolox` or another program.
    """
    configure_forkserver()
    environment = os.environ | ENVIRONMENT | environment
    processes = [
        multiprocessing.Process(target=_run_in_child, args=(command, directory, environment))
        for directory, command in commands.items()
    ]
    with ExitStack() as stack:
        for process in processes:
            process.start()
            stack.callback(process.terminate)
        for process in processes:
            process.join(TIMEOUT_SECONDS)
        return [
            ProcessResult(
                process.exitcode,
                *((directory / name).read_text("utf-8") for name in ("stdout", "stderr")),
            )
            for directory, process in zip(commands, processes, strict=True)
        ]


def run_in_subprocess(directory, command, **environment):
    return run_concurrently({directory: command}, **environment)[0]


def _run_in_child(command, directory, environment):
    if os.name == "posix":
        os.setsid()  # tests signal the process group
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    if callable(command):
        sys.exit(command())
    program, *arguments = map(str, command)
    if program == "eyolox":
        sys.exit(main(arguments))
    os.execvp(program, [program, *arguments])
