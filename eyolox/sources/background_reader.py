"""Reading a camera or a URL on a thread, so that a slow consumer gets the newest frame."""

import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import replace
from queue import Empty, Queue, ShutDown
from threading import TIMEOUT_MAX, Event, Thread

from loguru import logger

from eyolox.errors import EyoloxError
from eyolox.sources.frame import DownloadProgress, Frame, Source

RECONNECT_INTERVAL_SECONDS = 1.0
CLOSE_TIMEOUT_SECONDS = 1.0  # a thread that is blocked on the network exits later by itself

type ConnectFunction = Callable[[], Generator[Frame | DownloadProgress]]


def read_in_background(
    source: Source, connect: ConnectFunction, timeout: float
) -> Generator[Frame]:
    """Yield every frame of a file, or the newest frames of a live source until `timeout`."""
    with closing(_BackgroundFrameReader(source, connect)) as reader, suppress(ShutDown):
        while True:
            yield reader.get_frame(timeout)


class _BackgroundFrameReader:
    def __init__(self, source: Source, connect: ConnectFunction) -> None:
        self._location, self._connect = source.location, connect
        self._queue: Queue[Frame | Exception] = Queue(1)  # is shut down after the last frame
        self._close_event = Event()
        self._disconnect_reason = ""  # empty while connected
        self._live_frame_count = self._dropped_frame_count = 0
        self._start_time = self._time_seconds = 0.0
        self._is_downloading = False  # whether data has arrived during the current wait
        self._thread = Thread(target=self._read_until_closed, name="eyolox-source", daemon=True)
        self._thread.start()

    def get_frame(self, timeout: float) -> Frame:
        while True:
            self._is_downloading = False
            with suppress(Empty):
                item = self._queue.get(timeout=min(timeout, TIMEOUT_MAX))
                if isinstance(item, Exception):
                    raise item
                return item
            if not self._is_downloading:
                reason = self._disconnect_reason or "Check the source, or increase timeout."
                raise EyoloxError(f"{self._location} gave no frame for {timeout:g} s. {reason}")

    def close(self) -> None:
        self._close_event.set()
        self._queue.shutdown(immediate=True)  # the thread's current or next `put` raises
        self._thread.join(CLOSE_TIMEOUT_SECONDS)
        if self._dropped_frame_count:
            logger.info(
                f"To keep up with {self._location}, {self._dropped_frame_count:,} of its "
                f"{self._live_frame_count:,} frames were dropped."
            )

    def _read_until_closed(self) -> None:
        try:
            while self._read_connection() and not self._close_event.wait(
                RECONNECT_INTERVAL_SECONDS
            ):
                pass
        except Exception as error:
            with suppress(ShutDown):
                self._queue.put(error)
        self._queue.shutdown()

    def _read_connection(self) -> bool:
        """Enqueue the frames of one connection. Return whether to reconnect."""
        reason, time_offset = "The stream has ended.", None
        try:
            with closing(self._connect()) as frames:
                for frame in frames:
                    if self._close_event.is_set():
                        return False
                    if isinstance(frame, DownloadProgress):
                        self._is_downloading = not self._live_frame_count
                    elif frame.is_live:
                        time_offset = self._begin_segment() if time_offset is None else time_offset
                        self._put_live_frame(frame, time_offset)
                    elif not self._live_frame_count:
                        self._queue.put(frame)
                    elif frame.pixels is None:  # an offline camera's placeholder image
                        break
                    else:  # the live source has ended, and is now served as a recording
                        return False
        except EyoloxError as error:
            if not self._live_frame_count:  # a wrong address, which reconnecting cannot fix
                raise
            reason = str(error)
        if self._live_frame_count and not (self._disconnect_reason or self._close_event.is_set()):
            logger.warning(f"Lost {self._location}, and reconnecting. {reason}")
        self._disconnect_reason = reason
        return self._live_frame_count > 0

    def _begin_segment(self) -> float:
        """Return the time of a connection's first frame, so that times continue after a gap."""
        if not self._live_frame_count:
            self._start_time = time.monotonic()
            return 0.0
        logger.info(f"Reconnected to {self._location}")
        self._disconnect_reason = ""
        return max(time.monotonic() - self._start_time, self._time_seconds)

    def _put_live_frame(self, frame: Frame, time_offset: float) -> None:
        """Replace the queued frame, if the consumer has not taken it."""
        index, self._time_seconds = self._live_frame_count, time_offset + frame.time_seconds
        self._live_frame_count += 1
        with suppress(Empty):
            self._queue.get_nowait()
            self._dropped_frame_count += 1
        self._queue.put(replace(frame, index=index, time_seconds=self._time_seconds))
