import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from eyolox import upstream

upstream.activate()
pytest_plugins = ["tests.inference.fixtures"]

IS_XDIST_WORKER = "PYTEST_XDIST_WORKER" in os.environ
if IS_XDIST_WORKER:  # threads that outnumber the cores stall each other
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# Each full collection walks torch's millions of objects. Workers inherit the glibc settings, under
# which freed tensors are reused without a page fault.
gc.set_threshold(50_000)
os.environ.setdefault("MALLOC_TOP_PAD_", str(64 << 20))
os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(32 << 20))

# Without bytecode, every subprocess would compile this package and YOLOX again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

TEST_DATA_DIRECTORY = Path(os.environ.get("EYOLOX_TEST_DATA", Path(__file__).parents[2] / "shared"))


@pytest.fixture(scope="session")
def shared_directory():
    """The directory with `data/` and `cases/`: real images and weights outside the repository."""
    if not (TEST_DATA_DIRECTORY / "data").is_dir():
        fail_or_skip = pytest.fail if os.environ.get("EYOLOX_REQUIRE_TEST_DATA") else pytest.skip
        fail_or_skip(f"no test data at {TEST_DATA_DIRECTORY}; set EYOLOX_TEST_DATA")
    return TEST_DATA_DIRECTORY


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Use one cache for all xdist workers, so that each ONNX template is exported once."""
    base_directory = tmp_path_factory.getbasetemp()
    session_directory = base_directory.parent if IS_XDIST_WORKER else base_directory
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EYOLOX_CACHE", str(session_directory / "cache"))
        patch.setenv("EYOLOX_WEIGHTS_URL", "http://127.0.0.1:9")  # no test downloads from Megvii
        yield


@pytest.fixture(scope="session", autouse=True)
def placeholder_curves():
    """Plotting takes a third of a tiny run. tests/evaluation and subprocesses draw real curves."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("eyolox.training.monitor.plot_curves", lambda _, path: path.touch())
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("posix") and os.name != "posix":
        pytest.skip("needs a POSIX system")
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A small dataset in YOLOX's COCO layout."""
    from examples.shapes import write_shapes

    return write_shapes(tmp_path_factory.mktemp("shapes"), {"train": 12, "val": 5}, size_px=64)


@pytest.fixture
def log():
    """The messages that are logged during the test."""
    from loguru import logger

    messages = []
    handler = logger.add(lambda line: messages.append(line.record["message"]), level="INFO")
    yield messages
    logger.remove(handler)


def pytest_sessionstart():
    """A shell starts a background job with SIGINT ignored, and several tests send it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
