"""Comparison of the sparse class branch with the dense one."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from eyolox import Detector
from eyolox.exporters.formats import save_openvino
from eyolox.exporters.quantization import quantize_graph
from eyolox.inference.engines import openvino_engine, sparse_head
from eyolox.inference.engines.detector_export import export_detector
from eyolox.inference.engines.factory import restore_network
from eyolox.inference.engines.protocol import Thresholds
from eyolox.inference.engines.shape_specialization import CALL_WINDOW_SIZE, WorkloadKey
from tests.inference.support import (
    RANDOM_MODEL_SIZE,
    TEST_ARCHITECTURES,
    assert_same_rows,
    make_blob_image,
    save_random_checkpoint,
)

NO_FILTERING = Thresholds(0, 1, 10_000)


def create_sparse_engine(model):
    """Return an engine that has compiled its sparse graph for dynamic shapes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(openvino_engine, "MIN_SPARSE_GFLOPS", 0)
        engine = Detector(model, device="cpu", precision="fp32").engine
        for index in range(CALL_WINDOW_SIZE):
            engine(make_blob_image((32, 32 * (1 + index % 2)))[None], Thresholds(1))
    engine.wait_for_compilation()
    assert list(engine.graphs.specialized_graphs) == [WorkloadKey(sparse=True)]
    return engine


def run_sparse_and_dense(engine, image, thresholds):
    with engine.graphs.acquire_graph(None, sparse=True) as graph:
        assert graph is not engine.graphs.general_graph
        sparse = graph.run(image, thresholds)
    return (np.column_stack(outputs[:3]) for outputs in (sparse, engine.run(image, thresholds)))


@pytest.fixture(scope="module", params=["eyolox", "depthwise_yolox"])
def engine(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("sparse") / "model.pth"
    entries = torch.load(save_random_checkpoint(path, TEST_ARCHITECTURES[request.param]))
    for name, values in entries["model"].items():
        if "obj_preds" in name:  # objectness then varies widely, and selects the candidates
            values *= 30 if name.endswith("weight") else 0
        elif "cls_preds" in name and name.endswith("bias"):
            values += 2
    torch.save(entries, path)
    return create_sparse_engine(path)


@given(st.integers(0, 99), st.integers(1, 3), st.integers(1, 4), st.floats(0, 1))
@example(0, 3, 4, 0)  # every anchor, and so every border
@example(0, 1, 1, 0)  # a level of one pixel
def test_sparse_matches_dense_for_any_candidate_count(
    engine, seed, row_count, column_count, fraction
):
    image = make_blob_image((32 * row_count, 32 * column_count), seed)[None]
    scores = np.sort(engine.run(image, NO_FILTERING)[1])
    cutoff_index = int(fraction * (len(scores) - 1))
    conf = float(scores[cutoff_index - 1 : cutoff_index + 1].mean()) if cutoff_index else 0.0
    if (
        not cutoff_index or scores[cutoff_index] - conf > 1e-5
    ):  # otherwise rounding determines the result
        assert_same_rows(*run_sparse_and_dense(engine, image, Thresholds(conf, 1, 10_000)))


def test_no_candidates_give_no_boxes(engine):
    image = make_blob_image(RANDOM_MODEL_SIZE)[None]
    sparse, dense_boxes = run_sparse_and_dense(engine, image, Thresholds(1))
    assert len(sparse) == len(dense_boxes) == 0


def test_sparse_int8_scores_match_dense_at_the_borders(tmp_path):
    checkpoint = save_random_checkpoint(tmp_path / "a.pth", TEST_ARCHITECTURES["ablation"])
    loaded_model, info = restore_network(checkpoint, None, None)
    onnx_bytes = export_detector(loaded_model, info).SerializeToString()
    images = [make_blob_image(RANDOM_MODEL_SIZE, seed)[None] for seed in range(3)]
    graph = quantize_graph(openvino_engine.read_onnx_graph(onnx_bytes), images, [])
    with save_openvino(graph, info, tmp_path / "a.xml"):
        pass
    sparse, dense_boxes = run_sparse_and_dense(
        create_sparse_engine(tmp_path / "a.xml"), images[0], NO_FILTERING
    )
    assert (
        len(sparse) == 252 and abs(np.sort(sparse[:, 4]) - np.sort(dense_boxes[:, 4])).max() < 2e-3
    )


def test_dense_graph_is_used_for_many_candidates(random_checkpoint, monkeypatch):
    monkeypatch.setattr(openvino_engine, "MIN_SPARSE_GFLOPS", 0)
    detector = Detector(random_checkpoint, device="cpu", conf=0)
    for _ in range(CALL_WINDOW_SIZE):
        detector(make_blob_image(RANDOM_MODEL_SIZE))
    detector.engine.wait_for_compilation()
    assert list(detector.engine.graphs.specialized_graphs) == [
        WorkloadKey((1, *RANDOM_MODEL_SIZE, 3))
    ]


def test_unsupported_head_is_rejected_before_a_graph_is_compiled(engine, monkeypatch):
    monkeypatch.setattr(sparse_head, "_ELEMENTWISE_TYPES", set())
    monkeypatch.delattr(openvino_engine, "_create_requests")
    with pytest.raises(NotImplementedError):
        engine.graphs._build_graph(WorkloadKey(sparse=True))
