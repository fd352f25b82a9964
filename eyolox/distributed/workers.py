"""Starting worker processes portably, and terminating them with their parent."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cv2
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException, start_processes

from eyolox import upstream
from eyolox.distributed.signals import handle_stop_signal
from eyolox.errors import EyoloxError
from eyolox.filesystem import write_atomically
from eyolox.log import log_to_terminal

GRACE_PERIOD_SECONDS = 10

_PRELOADED_MODULES = ["eyolox.training.data_loader", "eyolox.training.exp"]
_GUARD_HINT = (
    "Worker processes import your script, and would each run it again. Put its top-level code "
    'under the line: if __name__ == "__main__":'
)
_STARTUP_FAILURE = f"A worker process failed at start-up, with the error above. {_GUARD_HINT}"


def run_in_subprocesses[Result](job: Callable[[int], Result], process_count: int) -> Result:
    """Run `job(rank)` in a process per rank. Return rank 0's result, or raise the first error."""
    try:
        pickled_job = pickle.dumps(job)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise EyoloxError(
            f"With several processes, callbacks and an Exp object must pickle: {error}. Define "
            "them at the top level of a module."
        ) from error
    # Closing the pipe requests a stop. On Windows, a signal would kill the children at once.
    stop_reader, stop_writer = multiprocessing.Pipe(duplex=False)
    with TemporaryDirectory() as name, stop_writer, handle_stop_signal(stop_writer.close):
        directory, start_method = Path(name), multiprocessing.get_start_method(allow_none=True)
        (directory / "job").write_bytes(pickled_job)  # a pipe blocks if a child fails to start
        arguments = directory, stop_reader, start_method
        process_context = start_processes(
            _run_and_save_result, arguments, process_count, join=False
        )
        try:
            while not process_context.join():
                pass
        except (ProcessExitedException, ProcessRaisedException) as process_error:
            if errors := sorted(directory.glob("error_*"), key=os.path.getmtime):
                raise pickle.loads(errors[0].read_bytes()) from None
            if getattr(process_error, "exit_code", None) == 1:  # before `_run_and_save_result`
                raise EyoloxError(_STARTUP_FAILURE) from None
            raise EyoloxError(f"A worker failed: {process_error}") from None
        finally:
            for child in process_context.processes:  # after a second Ctrl-C, they may be stuck
                child.kill()
        return pickle.loads((directory / "result_0").read_bytes())


def configure_forkserver() -> None:
    """Have the fork server import torch and YOLOX once for all loader workers.

    `__main__` is not preloaded, since a script could put another YOLOX first on `sys.path`.
    """
    multiprocessing.set_forkserver_preload(_PRELOADED_MODULES)


@cache
def verify_worker_startup() -> None:
    """Start an empty process. `DataLoader` would report its failure late, and without a reason."""
    upstream.activate()  # the probe may start the fork server, which copies `sys.path`
    configure_forkserver()
    probe_process = multiprocessing.Process()
    probe_process.start()
    probe_process.join()
    if probe_process.exitcode == 1:
        raise EyoloxError(_STARTUP_FAILURE)


def reject_rerun_of_main() -> None:
    """Raise if a worker process is importing a script that has no `__main__` guard."""
    for frame, _ in traceback.walk_stack(None):
        if (frame.f_code.co_name, frame.f_globals.get("__name__")) == ("<module>", "__mp_main__"):
            raise EyoloxError(f"{frame.f_code.co_filename}: {_GUARD_HINT}")


def initialize_loader_worker(worker_id: int) -> None:
    """A `worker_init_fn`: use one OpenCV thread, and exit when the parent process does."""
    cv2.setNumThreads(0)
    # Under forkserver, torch's watchdog monitors the server instead of the parent.
    parent: Any = multiprocessing.parent_process()
    _call_after(parent.join, partial(os._exit, 0))


def defer_stop_signals(worker_id: int) -> None:
    """A `worker_init_fn` that outlives SIGINT and SIGTERM, to load the trainer's last batch."""
    initialize_loader_worker(worker_id)
    delay = partial(time.sleep, GRACE_PERIOD_SECONDS)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # SIGTERM cannot be ignored: Python sends it at exit, and waits.
    signal.signal(signal.SIGTERM, lambda *_: _call_after(delay, partial(os._exit, 0)))


def _call_after(wait_for_event: Callable[[], object], action: Callable[[], object]) -> None:
    threading.Thread(target=lambda: (wait_for_event(), action()), daemon=True).start()


def _run_and_save_result(
    rank: int, directory: Path, stop_reader: Any, start_method: str | None
) -> None:
    multiprocessing.set_start_method(start_method, force=True)  # the parent's, for loader workers
    _call_after(lambda: wait([stop_reader]), lambda: signal.raise_signal(signal.SIGINT))
    log_to_terminal()
    payload: object
    try:
        status, payload = "result", pickle.loads((directory / "job").read_bytes())(rank)
    except (EyoloxError, OSError, KeyboardInterrupt) as error:
        status, payload = "error", error
    except Exception:
        status, payload = ("error", EyoloxError(f"A worker failed:\n{traceback.format_exc()}"))
    with suppress(KeyboardInterrupt), write_atomically(directory / f"{status}_{rank}") as path:
        path.write_bytes(pickle.dumps(payload))
    sys.exit(status == "error")
