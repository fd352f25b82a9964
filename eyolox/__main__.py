"""The entry point of the `eyolox` program."""

import atexit
import os
import sys


def run_program() -> int:
    exit_statuses: list[int] = []
    if sys.argv[1:2] not in (["train"], ["compare"]):  # an Exp may rely on its finalizers there
        atexit.register(_exit_immediately, exit_statuses)  # registered first, so it runs last
    from eyolox.cli.main import main

    exit_statuses.append(main())
    return exit_statuses[0]


def _exit_immediately(exit_statuses: list[int]) -> None:
    """Skip the teardown of the modules, which takes up to two seconds once torch is loaded."""
    for status in exit_statuses:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


if __name__ == "__main__":
    raise SystemExit(run_program())
