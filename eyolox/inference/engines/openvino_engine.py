"""The CPU engine. It runs ONNX and OpenVINO graphs, and imports no torch."""

import os
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eyolox.errors import CheckpointError, EyoloxError
from eyolox.imaging.sizes import STRIDE
from eyolox.inference.engines.protocol import Boxes, Thresholds
from eyolox.inference.engines.shape_specialization import GraphSpecializer, WorkloadKey
from eyolox.inference.engines.sparse_head import build_candidate_fraction, sparsify_class_branch
from eyolox.inference.engines.telemetry import import_without_telemetry
from eyolox.inference.engines.threshold_inputs import (
    add_threshold_inputs,
    get_threshold_inputs,
    read_thresholds,
)
from eyolox.inference.metadata import METADATA_KEY, ModelInfo
from eyolox.resource_limits import get_cpu_count

ov = import_without_telemetry("openvino")

MAX_STREAM_COUNT = 16  # each stream allocates separate buffers
# Outside these limits, gathering pixels costs more time than it saves.
MIN_SPARSE_GFLOPS, MAX_SPARSE_FRACTION = 4, 0.15

# A singleton. Each Core swaps the signal stack, and two that are freed out of order leave it
# dangling: the next Ctrl-C is then a segmentation fault.
_core = ov.Core()
_core.set_property({"ENABLE_MMAP": False})  # a later compilation must not read a changed file
_owner_process: dict[str, int] = {}


def _reject_forked_process() -> None:
    if _owner_process.setdefault("pid", os.getpid()) != os.getpid():
        raise EyoloxError(
            "This process was forked from one that had used OpenVINO, whose threads don't survive "
            'a fork. Start it with multiprocessing.get_context("spawn").'
        )


def read_export(path: Path, weights_path: Path | None = None) -> tuple[Any, ModelInfo]:
    """Return the `openvino.Model` and the metadata of a file that `eyolox export` wrote."""
    if not path.is_file():
        raise CheckpointError(f"There is no model at {path}.")
    if path.suffix.lower() == ".xml":
        weights_path = weights_path or path.with_suffix(".bin")
        if not weights_path.is_file():
            raise CheckpointError(f"{path} needs its weights, {weights_path}. Copy both files.")
    try:
        graph = _core.read_model(str(path), str(weights_path or ""))
    except RuntimeError as error:
        files = f"{path} or {weights_path}" if weights_path else path
        raise CheckpointError(f"{files} is truncated or invalid. Export it again.") from error
    if not graph.has_rt_info(["framework", METADATA_KEY]):
        raise CheckpointError(
            f"{path} was not written by `eyolox export`: it has no EYOLOX metadata. "
            "Use its checkpoint, or export that with `eyolox export`."
        )
    metadata = graph.get_rt_info(["framework", METADATA_KEY]).astype(str)
    info = ModelInfo.from_json(metadata, path)
    return graph, info if info.raw else replace(info, **read_thresholds(graph))


def read_onnx_graph(onnx_bytes: bytes) -> Any:
    return _core.read_model(onnx_bytes)


class OpenVINOEngine:
    """Compiles a general graph at construction, and specialized graphs in the background."""

    name = "OpenVINO"

    def __init__(self, graph: Any, info: ModelInfo, precision: str | None) -> None:
        has_bf16 = "BF16" in _core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        self.precision = "bf16" if has_bf16 and precision != "fp32" else "fp32"
        self.supports_dynamic_shapes = info.resizable
        self.concurrency = min(get_cpu_count(), MAX_STREAM_COUNT)
        if info.resizable:
            graph.reshape([-1 if info.dynamic else 1, -1, -1, 3])
        _reject_forked_process()
        if not info.raw:
            add_threshold_inputs(graph, len(info.class_names))
        allows_sparse = info.resizable and not info.raw and info.gflops >= MIN_SPARSE_GFLOPS
        fraction = build_candidate_fraction(graph) if allows_sparse else None
        if fraction is not None:
            graph.add_results([ov.opset13.result(fraction)])
        self._is_sparse = self._can_be_sparse = fraction is not None  # updated after each image
        build_graph = partial(_CompiledGraph, graph, info, self.precision)
        self.graphs = GraphSpecializer(build_graph, self.concurrency)

    def run(self, images: NDArray[np.uint8], thresholds: Thresholds) -> tuple[NDArray[Any], ...]:
        """Return the general graph's outputs for a batch: the fields of `Boxes`, or raw grids."""
        return self.graphs.general_graph.run(images, thresholds)[: len(Boxes._fields)]

    def wait_for_compilation(self) -> None:
        self.graphs.wait_for_compilation()

    def __call__(self, image: NDArray[np.uint8], thresholds: Thresholds) -> Boxes:
        _reject_forked_process()
        shape = image.shape if self.supports_dynamic_shapes else None
        with self.graphs.acquire_graph(shape, self._is_sparse) as compiled_model:
            outputs = compiled_model.run(image, thresholds)
        self._is_sparse = self._can_be_sparse and float(outputs[-1]) < MAX_SPARSE_FRACTION
        return Boxes(*outputs[: len(Boxes._fields)])


class _CompiledGraph:
    def __init__(self, graph: Any, info: ModelInfo, precision: str, key: WorkloadKey) -> None:
        if key.shape or key.sparse:
            graph = graph.clone()
            graph.reshape({0: key.shape or [1, -1, -1, 3]})
        if key.sparse:
            sparsify_class_branch(graph)
        # In bf16, OpenVINO keeps all that follows the last convolutions in fp32: the decoding.
        hint = ov.Type.bf16 if precision == "bf16" else ov.Type.f32
        config = {"INFERENCE_PRECISION_HINT": hint, "PERFORMANCE_HINT": "LATENCY"}
        if key.stream_count > 1:
            config |= {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": str(key.stream_count)}
        if (cpu_count := get_cpu_count()) < _core.get_property("CPU", "RANGE_FOR_STREAMS")[1]:
            # Under a container's quota, the pinned cores may be shared with other containers.
            config |= {"INFERENCE_NUM_THREADS": cpu_count, "ENABLE_CPU_PINNING": False}
        self._info, self._has_streams = info, key.stream_count > 1
        create_requests = partial(_create_requests, graph, config, key.stream_count)
        self._requests = create_requests()
        # In the smallest input, attention has one key. OpenVINO would compile its kernel for
        # that case, and reuse it for later inputs with wrong results.
        self._get_smallest_input_requests = cache(create_requests)
        if key.sparse:  # OpenVINO may ignore a shape error, and return empty outputs
            image = np.zeros(key.shape or (1, 64, 64, 3), np.uint8)
            if self.run(image, Thresholds(conf=1))[0].shape != (0, 4):
                raise RuntimeError("the sparse class branch returns an invalid shape.")

    def run(self, images: NDArray[np.uint8], thresholds: Thresholds) -> tuple[NDArray[Any], ...]:
        is_smallest = images.shape[1:3] == (STRIDE, STRIDE)
        idle_requests = self._get_smallest_input_requests() if is_smallest else self._requests
        request, previous_thresholds = idle_requests.get()
        try:
            if thresholds != previous_thresholds and not self._info.raw:
                values = get_threshold_inputs(thresholds, len(self._info.class_names)).values()
                for index, value in enumerate(values, 1):
                    request.get_input_tensor(index).data[:] = value
            if not self._has_streams:
                return request.infer([images], share_inputs=True).to_tuple()
            # `infer` would bind each calling thread to one stream, even if that stream is busy.
            request.start_async([images], share_inputs=True)
            request.wait()
            return request.results.to_tuple()
        finally:
            idle_requests.put((request, thresholds))


def _create_requests(
    graph: Any, config: dict[str, Any], request_count: int
) -> SimpleQueue[tuple[Any, Thresholds | None]]:
    """Compile `graph`. Each request is queued with the thresholds that its inputs hold."""
    model = _core.compile_model(graph, "CPU", config)
    requests: SimpleQueue[tuple[Any, Thresholds | None]] = SimpleQueue()
    for _ in range(request_count):
        requests.put((model.create_infer_request(), None))
    return requests
