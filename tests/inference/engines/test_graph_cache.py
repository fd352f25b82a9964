import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import torch

from eyolox import Detector, upstream
from eyolox.checkpoints.checkpoint import make_checkpoint_metadata
from eyolox.inference.engines import detector_export, graph_cache
from eyolox.inference.engines.factory import restore_network
from eyolox.inference.engines.onnx_operators import QUERIES_PER_BLOCK
from eyolox.upstream.checkpoints import write_checkpoint
from tests.inference.support import (
    SMALL_ARCHITECTURE,
    assert_every_anchor_matches,
    build_random_network,
    make_blob_image,
    to_rows,
)

DETECT_SCRIPT = """
import sys, numpy, eyolox
detections = eyolox.Detector(sys.argv[1], conf=0.01, device="cpu")(numpy.load(sys.argv[2]))
print(len(detections), "torch" in sys.modules)
"""


@pytest.fixture(scope="module")
def template(random_checkpoint):
    """The serialized template of `random_checkpoint`, from the session's cache."""
    detector_export.export_detector(*restore_network(random_checkpoint, None, None))
    pixels_per_block = 16 * 16 * QUERIES_PER_BLOCK
    return graph_cache.get_template_path(SMALL_ARCHITECTURE, 1, pixels_per_block).read_bytes()


@pytest.fixture
def mock_export(template, monkeypatch):
    """Replace `torch.export`, which takes seconds, with its stored result."""
    mock = Mock(side_effect=lambda *_: onnx.load_from_string(template))
    monkeypatch.setattr(detector_export, "_export_template", mock)
    return mock


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("EYOLOX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "graphs"


def detect_rows(path):
    return to_rows(Detector(path, conf=0.01, device="cpu")(make_blob_image((96, 128))))


def test_concurrent_loads_share_entries_and_later_processes_do_not_import_torch(
    random_checkpoint, mock_export, cache_directory
):
    with ThreadPoolExecutor(2) as pool:
        first_rows, second_rows = pool.map(detect_rows, [random_checkpoint] * 2)
    assert len(first_rows) and np.array_equal(first_rows, second_rows)
    assert len(list(cache_directory.iterdir())) == 2  # the template, and the graph with weights
    copied_path = shutil.copy(random_checkpoint, cache_directory.parent / "renamed.pth")
    np.save(image_path := cache_directory.parent / "image.npy", make_blob_image((96, 128)))
    output = subprocess.check_output(
        [sys.executable, "-c", DETECT_SCRIPT, copied_path, image_path], text=True
    )
    assert output.split() == [str(len(first_rows)), "False"]


def test_damaged_graph_and_template_are_exported_again(
    random_checkpoint, mock_export, cache_directory
):
    expected = detect_rows(random_checkpoint)
    sizes = {entry: entry.stat().st_size for entry in cache_directory.iterdir()}
    for entry, size in sizes.items():
        os.truncate(entry, size // 2)
    assert np.array_equal(detect_rows(random_checkpoint), expected) and mock_export.call_count == 2
    assert len(sizes) == 2 and all(entry.stat().st_size > 0.9 * sizes[entry] for entry in sizes)


def test_checkpoints_of_one_architecture_share_a_template(template, tmp_path, monkeypatch):
    monkeypatch.delattr(torch.export, "export")
    path = tmp_path / "best.pth"
    for seed, class_names, size_hw in [
        (1, "abc", (96, 128)),
        (2, "a", (64, 64)),
        (3, "abcde", (32, 160)),
    ]:
        network = build_random_network(seed=seed, class_count=len(class_names))
        metadata = make_checkpoint_metadata(SMALL_ARCHITECTURE, list(class_names), size_hw)
        write_checkpoint({"model": network.state_dict(), "eyolox": metadata}, [path])
        detector = Detector(path, conf=0, nms=1, device="cpu", precision="fp32")
        assert detector.engine.name == "OpenVINO"
        image = make_blob_image(size_hw)
        assert_every_anchor_matches(to_rows(detector(image)), network, image)


def test_cache_key_depends_on_model_and_size(random_checkpoint):
    settings = [(None, None), ("eyolox-s", None), (None, (64, 64))]
    paths = {graph_cache.get_checkpoint_graph_path(random_checkpoint, *args) for args in settings}
    assert len(paths) == 3


def test_detection_works_with_an_unwritable_cache(random_checkpoint, mock_export, cache_directory):
    cache_directory.parent.write_text("a file, where the directory should be")
    assert len(detect_rows(random_checkpoint))


def test_least_recently_used_entry_is_evicted(cache_directory, monkeypatch):
    monkeypatch.setattr(graph_cache, "MAX_CACHE_BYTES", 25)
    for timestamp, name in enumerate("ab"):
        graph_cache.store_graph(cache_directory / name, bytes(10))
        os.utime(cache_directory / name, (timestamp, timestamp))
    graph_cache.mark_used(cache_directory / "a")
    graph_cache.store_graph(cache_directory / "c", bytes(10))
    assert sorted(path.name for path in cache_directory.iterdir()) == ["a", "c"]


@pytest.mark.parametrize("pattern", graph_cache._SOURCE_GLOBS)
def test_each_source_glob_matches_a_file(pattern):
    assert any(graph_cache._PACKAGE_DIRECTORY.glob(pattern))


@pytest.mark.parametrize(
    "source",
    [
        "imaging/sizes.py",
        "models/neck.py",
        "checkpoints/model_loader.py",
        "upstream/checkpoints.py",
        "inference/metadata.py",
        "inference/engines/graph.py",
        "_upstream/patches/07-integer-angles.patch",
    ],
)
def test_cache_key_depends_on_source_files(random_checkpoint, tmp_path, monkeypatch, source):
    copied_path = shutil.copytree(
        upstream.ROOT.parent, tmp_path / "eyolox", ignore=shutil.ignore_patterns("*.pyc")
    )
    initial_path = graph_cache.get_checkpoint_graph_path(random_checkpoint)
    monkeypatch.setattr(graph_cache, "_PACKAGE_DIRECTORY", copied_path)
    monkeypatch.setattr(upstream, "ROOT", copied_path / "_upstream")
    assert graph_cache.get_checkpoint_graph_path(random_checkpoint) == initial_path
    (copied_path / source).write_bytes((copied_path / source).read_bytes() + b"#")
    (upstream.ROOT / upstream.STAMP).write_text(upstream.compute_stamp(upstream.ROOT / "patches"))
    assert graph_cache.get_checkpoint_graph_path(random_checkpoint) != initial_path
