import threading
from contextlib import ExitStack

from eyolox import Detector
from eyolox.inference.engines.shape_specialization import (
    CALL_WINDOW_SIZE,
    MAX_SPECIALIZED_GRAPHS,
    GraphSpecializer,
    WorkloadKey,
)
from tests.inference.support import RANDOM_MODEL_SIZE, assert_same_rows, make_blob_image, to_rows


def create_specializer(max_stream_count=1, error=None):
    """Return a specializer whose graphs are their keys, and the list of keys that it compiles."""
    compiled_keys = []

    def build_graph(key):
        compiled_keys.append(key)
        if error and key.sparse:
            raise error
        return key

    return GraphSpecializer(build_graph, max_stream_count), compiled_keys


def run_calls(specializer, shape, count=1, sparse=False):
    """Return the graph of the last call. Each compilation finishes before the next call."""
    for _ in range(count):
        with specializer.acquire_graph(shape, sparse) as graph:
            specializer.wait_for_compilation()
    return graph


def test_general_graph_is_used_during_compilation():
    can_finish = threading.Event()
    specializer = GraphSpecializer(
        lambda key: key if key == WorkloadKey() or can_finish.wait(10) else None, 1
    )
    for _ in range(3 * CALL_WINDOW_SIZE):
        with specializer.acquire_graph((1, 2), False) as graph:
            assert graph == WorkloadKey()
    can_finish.set()
    specializer.wait_for_compilation()
    assert run_calls(specializer, (1, 2)) == WorkloadKey((1, 2))
    assert run_calls(specializer, (2, 1)) == WorkloadKey()


def test_varying_shapes_are_not_compiled():
    specializer, compiled_keys = create_specializer()
    for size in range(50):
        run_calls(specializer, (size,))
    assert compiled_keys == [WorkloadKey()]


def test_alternating_shapes_cause_logarithmic_compilation_and_a_steady_shape_is_compiled():
    specializer, compiled_keys = create_specializer()
    period_count = 2**9
    for period in range(period_count):  # more shapes than are kept, so that each is evicted
        run_calls(specializer, (period % 11,), CALL_WINDOW_SIZE)
    assert MAX_SPECIALIZED_GRAPHS < len(compiled_keys[1:]) <= 1 + 9
    assert len(specializer.specialized_graphs) == MAX_SPECIALIZED_GRAPHS
    graph = run_calls(specializer, (99,), (period_count + 1) * CALL_WINDOW_SIZE)
    assert graph == WorkloadKey((99,))


def test_least_recently_used_graph_is_evicted():
    specializer, _ = create_specializer()
    for size in (0, 1, 2, 0, 3):
        run_calls(specializer, (size,), 8 * CALL_WINDOW_SIZE)
    assert [key.shape for key in specializer.specialized_graphs] == [(2,), (0,), (3,)]


def test_unsupported_sparse_graph_is_attempted_once_and_shapes_are_still_compiled(log):
    specializer, compiled_keys = create_specializer(error=NotImplementedError)
    assert run_calls(specializer, None, 5 * CALL_WINDOW_SIZE, sparse=True) == WorkloadKey()
    assert run_calls(specializer, (1,), 2 * CALL_WINDOW_SIZE, sparse=True) == WorkloadKey((1,))
    assert compiled_keys[1:] == [WorkloadKey(sparse=True), WorkloadKey((1,))] and not log


def test_failed_compilation_is_logged_and_not_retried(log):
    specializer, compiled_keys = create_specializer(error=RuntimeError("no kernel"))
    assert run_calls(specializer, (1,), 5 * CALL_WINDOW_SIZE, sparse=True) == WorkloadKey()
    assert len(compiled_keys) == 2 and len(log) == 1 and "no kernel" in log[0]


def test_stream_count_follows_the_number_of_concurrent_calls():
    specializer, _ = create_specializer(max_stream_count=16)
    with ExitStack() as concurrent_calls:
        for _ in range(4):
            concurrent_calls.enter_context(specializer.acquire_graph(None, False))
        assert run_calls(specializer, None, CALL_WINDOW_SIZE) == WorkloadKey(stream_count=4)
    assert run_calls(specializer, None) == WorkloadKey()


def test_specialized_graph_matches_general_graph(random_checkpoint):
    detector = Detector(random_checkpoint, device="cpu", precision="fp32", conf=0.01)
    images = [make_blob_image(RANDOM_MODEL_SIZE, seed) for seed in range(5)]
    expected = [to_rows(detector(image)) for image in images]
    engine = detector.engine
    with engine.graphs.acquire_graph(None, False):  # a concurrent call
        for image in images * 3:
            detector(image)
        engine.wait_for_compilation()
        expected_key = WorkloadKey((1, *RANDOM_MODEL_SIZE, 3), min(engine.concurrency, 2))
        assert list(engine.graphs.specialized_graphs) == [expected_key]
        for detections, rows in zip(detector(images * 4), expected * 4, strict=True):
            assert_same_rows(to_rows(detections), rows)
