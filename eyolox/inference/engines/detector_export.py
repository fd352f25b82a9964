"""The ONNX graph of a detector, which `Detector` runs on a CPU and `eyolox export` writes."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from onnx.numpy_helper import from_array, to_array
from torch import Tensor, nn

from eyolox.checkpoints.model_loader import LoadedModel
from eyolox.imaging.sizes import STRIDE
from eyolox.inference.engines import graph_cache, onnx_operators
from eyolox.inference.engines.graph import DetectionGraph, select_detections
from eyolox.inference.engines.onnx_export import bind_constants, export_template, get_weights
from eyolox.inference.engines.protocol import Boxes, Thresholds
from eyolox.inference.metadata import METADATA_KEY, ModelInfo
from eyolox.models import Architecture

INPUT, _GRID = "images", "grid"
_PIXELS_PER_QUERY = 16 * 16  # of the finest level's attention


class _ExportedGraph(DetectionGraph):
    """Returns the fields of `Boxes`, or without `thresholds` the raw output."""

    def forward(self, images: Tensor, grid: Tensor, *thresholds: Tensor) -> tuple[Tensor, ...]:
        """`grid` has one pixel for each 32×32 pixels of `images`, and only its shape is read.

        Every size in the network is then a multiple of one of its two symbolic sizes. That makes
        the export several times as fast as with a free height and width, or with `32 * Dim(...)`.
        """
        batch_size, row_count, column_count, _ = grid.shape
        shape = batch_size, STRIDE * row_count, STRIDE * column_count, 3
        images = torch.onnx.ops.symbolic("Identity", [images], dtype=images.dtype, shape=shape)
        if not thresholds:
            return (self.raw(images),)
        boxes_xyxy, nms_boxes, scores, class_ids = self.compute_candidates(images)
        kept_indices = onnx_operators.exported_nms(nms_boxes, scores[:, None], *thresholds)
        return select_detections(boxes_xyxy, scores, class_ids, kept_indices)


def export_detector(
    model: LoadedModel, info: ModelInfo, *, is_private: bool = False
) -> onnx.ModelProto:
    """Return the graph that `info` describes, with its thresholds as named constants.

    The graph that `Detector` runs has a cached template, which all checkpoints of an architecture
    share, whatever their classes.
    """
    module = _ExportedGraph(model.network)
    thresholds = Thresholds(info.conf, info.nms, info.max_detections)
    constants = {} if info.raw else thresholds.to_arrays()
    if model.architecture is None or info.raw or info.dynamic:
        graph = _export_template(module, info, constants)
    else:
        graph = _load_template(module, info, constants, model.architecture)
    bind_constants(graph, constants | get_weights(module))
    onnx.helper.set_model_props(graph, {METADATA_KEY: info.to_json(is_private=is_private)})
    return graph


def _load_template(
    module: nn.Module, info: ModelInfo, constants: dict[str, Any], architecture: Architecture
) -> onnx.ModelProto:
    # The input size enters a template only through the number of attention blocks.
    pixels_per_block = _PIXELS_PER_QUERY * onnx_operators.QUERIES_PER_BLOCK
    block_count = math.ceil(math.prod(info.input_size) / pixels_per_block)
    entry = graph_cache.get_template_path(architecture, block_count, pixels_per_block)
    with suppress(OSError, DecodeError, onnx.checker.ValidationError):  # absent or damaged
        onnx.checker.check_model(template := onnx.load(entry))
        graph_cache.mark_used(entry)
        return template
    template = _export_template(module, info, constants)
    _remove_class_count(template.graph, len(info.class_names))
    graph_cache.store_graph(entry, template.SerializeToString())
    return template


def _remove_class_count(graph: onnx.GraphProto, class_count: int) -> None:
    """Make the head flatten each level without naming its channel count: 0 copies an axis."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    shape_names = {
        name
        for name, tensor in constants.items()
        if to_array(tensor).tolist() == [1, 5 + class_count, -1]
    }
    for name in shape_names:
        constants[name].CopyFrom(from_array(np.array([0, 0, -1], np.int64), name))
    for node in graph.node:
        if shape_names.intersection(node.input):
            del node.attribute[:]  # `allowzero`


def _export_template(
    module: nn.Module, info: ModelInfo, constants: dict[str, Any]
) -> onnx.ModelProto:
    batch_axis = {0: "batch"} if info.dynamic else {}
    input_axes = batch_axis | ({1: "height", 2: "width"} if info.resizable else {})
    if info.raw:
        output_axes = {"output": batch_axis | ({1: "anchors"} if info.resizable else {})}
    else:
        output_axes = {name: {0: "count"} for name in Boxes._fields}
    size_hw = [max(size, 2 * STRIDE) if info.resizable else size for size in info.input_size]
    images = torch.zeros(1 + info.dynamic, *size_hw, 3, dtype=torch.uint8)
    inputs = {INPUT: images, _GRID: images[:, ::STRIDE, ::STRIDE].clone()}
    template = export_template(
        module,
        inputs | {name: torch.from_numpy(value) for name, value in constants.items()},
        list(output_axes),
        {INPUT: input_axes, _GRID: input_axes} | output_axes,
        is_size_unbounded=info.dynamic,
    )
    del template.graph.input[1]
    if info.resizable:
        _compute_grid_in_graph(template.graph)
    return template


def _compute_grid_in_graph(graph: onnx.GraphProto) -> None:
    arguments = {"starts": [0, 0], "ends": [2**31] * 2, "axes": [1, 2], "steps": [STRIDE] * 2}
    names = [f"{_GRID}_{name}" for name in arguments]
    graph.initializer.extend(
        map(from_array, np.array([*arguments.values()], np.int64), names, strict=False)
    )
    graph.node.insert(0, onnx.helper.make_node("Slice", [INPUT, *names], [_GRID]))
