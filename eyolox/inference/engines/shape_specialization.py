"""Background compilation of graphs that are specialized for the recent workload."""

import statistics
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from loguru import logger

CALL_WINDOW_SIZE = 12
MAX_SPECIALIZED_GRAPHS = 3


class WorkloadKey(NamedTuple):
    """What a graph is compiled for. The defaults describe the general graph."""

    shape: tuple[int, ...] | None = None  # None: any
    stream_count: int = 1  # concurrent calls, each on a subset of the cores
    sparse: bool = False  # few anchors exceed the confidence threshold


class GraphSpecializer[Graph]:
    """Selects the best compiled graph for each call, and compiles a better one on a thread.

    The minimum number of calls between compilations doubles each time, so the number of
    compilations is logarithmic in the number of calls. `build_graph` raises `NotImplementedError`
    if the model has no sparse graph.
    """

    def __init__(self, build_graph: Callable[[WorkloadKey], Graph], max_stream_count: int) -> None:
        self._build_graph, self._max_stream_count = build_graph, max_stream_count
        self.general_graph = build_graph(WorkloadKey())
        self.specialized_graphs: dict[WorkloadKey, Graph] = {}  # the least recently used first
        self._recent_keys: deque[WorkloadKey] = deque(maxlen=CALL_WINDOW_SIZE)
        self._calls_until_compilation = self._compilation_interval = CALL_WINDOW_SIZE
        self._caller_count, self._supports_sparse = 0, True
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    @contextmanager
    def acquire_graph(self, shape: tuple[int, ...] | None, sparse: bool) -> Iterator[Graph]:
        with self._lock:
            self._caller_count += 1
            stream_count = min(1 << self._caller_count.bit_length() - 1, self._max_stream_count)
            key = WorkloadKey(shape, stream_count, sparse and self._supports_sparse)
            self._recent_keys.append(key)
            self._calls_until_compilation -= 1
            if self._calls_until_compilation <= 0 and not self._thread:
                self._start_compilation()
            graph = self._select_graph(key)
        try:
            yield graph
        finally:
            with self._lock:
                self._caller_count -= 1

    def wait_for_compilation(self) -> None:
        if thread := self._thread:
            thread.join()

    def _select_graph(self, requested_key: WorkloadKey) -> Graph:
        compatible_keys = (
            key
            for key in (WorkloadKey(), *self.specialized_graphs)
            if key.shape in (None, requested_key.shape)
            and key.stream_count <= requested_key.stream_count
        )
        best_key = max(
            compatible_keys,
            key=lambda k: (k.stream_count, k.sparse == requested_key.sparse, bool(k.shape)),
        )
        if best_key == WorkloadKey():
            return self.general_graph
        self.specialized_graphs[best_key] = self.specialized_graphs.pop(best_key)
        return self.specialized_graphs[best_key]

    def _start_compilation(self) -> None:
        shapes, stream_counts, sparse_flags = zip(*self._recent_keys, strict=True)
        ((shape, count),) = Counter(shapes).most_common(1)
        key = WorkloadKey(
            shape if count >= 0.75 * CALL_WINDOW_SIZE else None,
            statistics.median_high(stream_counts),
            statistics.median_high(sparse_flags) and self._supports_sparse,
        )
        if key != WorkloadKey() and key not in self.specialized_graphs:
            self._calls_until_compilation = self._compilation_interval
            self._compilation_interval *= 2
            # Not a daemon: OpenVINO would crash if Python exited during a compilation.
            self._thread = threading.Thread(
                target=self._compile_graph, args=[key], name="eyolox-compile", daemon=False
            )
            self._thread.start()

    def _compile_graph(self, key: WorkloadKey) -> None:
        try:
            graph = self._build_graph(key)
        except NotImplementedError:
            self._supports_sparse = False
        except RuntimeError as error:  # `_thread` stays set, which prevents further attempts
            logger.warning(f"Continuing without a faster graph, which failed to compile: {error}")
            return
        else:
            with self._lock:
                self.specialized_graphs[key] = graph
                if len(self.specialized_graphs) > MAX_SPECIALIZED_GRAPHS:
                    del self.specialized_graphs[next(iter(self.specialized_graphs))]
        self._thread = None
