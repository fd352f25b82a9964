"""Deferring SIGINT and SIGTERM until a job can stop safely."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

# With several processes, one Ctrl-C arrives twice: from the terminal and from the parent.
_DEBOUNCE_SECONDS = 1.0
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


@contextmanager
def handle_stop_signal(on_stop: Callable[[], None] = lambda: None) -> Iterator[list[int]]:
    """Call `on_stop` at the first signal, and list it. A second one raises `KeyboardInterrupt`."""
    owner_pid, first_signal_time, signums = os.getpid(), 0.0, list[int]()

    def handle_signal(signum: int, frame: Any) -> None:
        nonlocal first_signal_time
        if os.getpid() != owner_pid:  # a forked loader worker, which the trainer terminates
            return
        if not signums:
            first_signal_time = time.monotonic()
            signums.append(signum)
            on_stop()
        elif time.monotonic() - first_signal_time > _DEBOUNCE_SECONDS:
            raise KeyboardInterrupt

    with _set_handler(_STOP_SIGNALS, handle_signal):
        yield signums


@contextmanager
def defer_stop_signal() -> Iterator[None]:
    """Deliver a signal only after the block, so that files are never left half written."""
    with handle_stop_signal() as signums:
        yield
    for signum in signums:
        signal.raise_signal(signum)


def interrupt_on_sigterm() -> AbstractContextManager[None]:
    """Treat the signal of `docker stop` and systemd as Ctrl-C, unless the program handles it."""
    owner_pid = os.getpid()

    def handle_signal(signum: int, frame: Any) -> None:
        if os.getpid() != owner_pid:  # a forked worker, which its parent terminates
            os._exit(0)
        raise KeyboardInterrupt

    is_default = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return _set_handler([signal.SIGTERM] * is_default, handle_signal)


@contextmanager
def _set_handler(signums: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signum in signums:
                stack.callback(signal.signal, signum, signal.signal(signum, handler))
        yield
