"""A rewrite of an OpenVINO graph that classifies only the anchors that may hold an object.

A score is objectness × class, so an anchor whose objectness is at most `conf` is never returned.
The class branch keeps its layers and weights, but receives only the pixels that the other anchors
depend on, packed into a map of one row. That works for any head of 1×1 and 3×3 convolutions, in
floating point or INT8, and for exports that were written dense.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from eyolox.inference.engines.telemetry import import_without_telemetry

op = import_without_telemetry("openvino.opset13")

_factory = import_without_telemetry("openvino.utils.node_factory").NodeFactory("opset13")

CONVOLUTION_TYPES = {"Convolution", "GroupConvolution"}
_ELEMENTWISE_TYPES = {"Add", "Multiply", "Maximum", "Sigmoid", "Relu", "PRelu", "FakeQuantize"}
# Each new pixel count compiles new kernels, so counts are rounded up to one of these.
_BUCKET_SIZES = np.array([8, *np.outer(2 ** np.arange(3, 29), [2, 3]).ravel()], np.int32)
_OFFSETS_3X3 = np.indices((3, 3), np.int32).transpose(1, 2, 0)[:, None]  # row, pixel, column, axis
_CONF_INPUT = 1  # its index after `add_threshold_inputs`

Value = Any  # an output of a node


def build_candidate_fraction(graph: Any) -> Value | None:
    """Return the fraction of anchors whose objectness exceeds `conf`; None for an unknown head."""
    conf = graph.get_parameters()[_CONF_INPUT].output(0)
    masks = [op.greater(level.input_value(1), conf) for level in _find_levels(graph)]
    flat_masks = [op.reshape(op.convert(mask, "f32"), [-1], False) for mask in masks]
    return op.reduce_mean(op.concat(flat_masks, 0), 0) if flat_masks else None


def sparsify_class_branch(graph: Any) -> None:
    """Rewrite a graph of batch size 1, or raise `NotImplementedError` for an unsupported layer."""
    levels, conf = _find_levels(graph), graph.get_parameters()[_CONF_INPUT].output(0)
    outputs = [value.get_node() for level in levels for value in level.input_values()[:2]]
    dense_nodes = _find_reachable(outputs, lambda node: (v.get_node() for v in node.input_values()))
    activation_nodes = _find_reachable(graph.get_parameters()[:1], _iter_data_consumers)
    maxima = [
        _ClassBranch(objectness, conf, dense_nodes, activation_nodes).build_maximum(class_scores)
        for _, objectness, class_scores in (level.input_values() for level in levels)
    ]
    scores, class_ids = (op.concat(list(column), 1) for column in zip(*maxima, strict=True))
    (best_class,) = (node for node in graph.get_ops() if node.get_type_name() == "TopK")
    (best_score,) = _find_consumers(best_class.input_value(0), "ReduceMax")
    best_score.output(0).replace(scores.output(0))
    class_ids = op.convert(op.unsqueeze(class_ids, 1), best_class.get_output_element_type(1))
    best_class.output(1).replace(class_ids.output(0))
    for level in levels:
        (reshape,) = _find_consumers(level.output(0), "Reshape")
        box_and_objectness = op.concat(level.input_values()[:2], 1)
        reshape.output(0).replace(op.reshape(box_and_objectness, [0, 0, -1], True).output(0))
    graph.validate_nodes_and_infer_types()


@dataclass(frozen=True)
class _PixelSet:
    mask: Value  # (1, 1, height, width)
    coordinates: Value  # (count, 2): row and column, padded with (0, 0) to a bucket size
    indices: Value  # (height, width): each pixel's index in `coordinates`, or -1

    @classmethod
    def from_mask(cls, mask: Value) -> Self:
        plane = op.squeeze(mask, [0, 1])
        coordinates = op.transpose(op.non_zero(plane, "i32"), [1, 0])
        count = op.gather(op.shape_of(coordinates, "i32"), 0, 0)
        sizes = op.select(op.greater_equal(_BUCKET_SIZES, count), _BUCKET_SIZES, _BUCKET_SIZES[-1])
        bucket_size = op.reduce_min(sizes, 0)
        padding = op.multiply(op.subtract(bucket_size, count), np.array([1, 0], np.int32))
        coordinates = op.pad(coordinates, np.zeros(2, np.int32), padding, "constant")
        coordinates = op.reshape(coordinates, [-1, 2], False)
        indices = _scatter_pixels(_build_range(bucket_size), coordinates, plane, np.int32(-1))
        return cls(mask, coordinates, indices)


class _ClassBranch:
    """One level's class branch. `radius` counts the 3×3 layers between a node and the scores."""

    def __init__(
        self, objectness: Value, conf: Value, dense_nodes: set[Any], activation_nodes: set[Any]
    ) -> None:
        self._dense_nodes, self._activation_nodes = dense_nodes, activation_nodes
        size = op.gather(op.shape_of(objectness, "i32"), [2, 3], 0)
        self._dense_indices = op.reshape(_build_range(op.reduce_prod(size, 0)), size, False)
        # The first pixel is always a candidate: OpenVINO miscomputes after an empty tensor.
        is_first = op.equal(self._dense_indices, np.int32(0))
        mask = op.logical_or(op.greater(objectness, conf), is_first)
        self._pixel_sets = [_PixelSet.from_mask(op.convert(mask, "f32"))]  # by radius
        self._packed_values: dict[tuple[Any, int], Value] = {}

    def build_maximum(self, scores: Value) -> list[Value]:
        """Return the best class score and its class id, as (1, anchors); 0 for non-candidates."""
        pixels = self._pixel_sets[0]
        rows = op.squeeze(op.transpose(self._pack_value(scores, 0), [0, 2, 3, 1]), [0, 1])
        best_scores, class_ids = op.topk(rows, 1, 1, "max", "value", "i32", True).outputs()
        planes = [
            _scatter_pixels(op.squeeze(values, 1), pixels.coordinates, pixels.indices, fill_value)
            for values, fill_value in ((best_scores, np.float32(0)), (class_ids, np.int32(0)))
        ]
        return [op.reshape(plane, [1, -1], False) for plane in planes]

    def _pack_value(self, value: Value, radius: int) -> Value:
        """Return the pixels within `radius` of a candidate, as (1, channels, 1, count)."""
        node = value.get_node()
        if node not in self._activation_nodes:  # a weight
            return value
        if (node, radius) not in self._packed_values:
            self._packed_values[node, radius] = self._rebuild_node(node, radius).output(0)
        return self._packed_values[node, radius]

    def _rebuild_node(self, node: Any, radius: int) -> Value:
        type_name, coordinates = node.get_type_name(), self._get_pixel_set(radius).coordinates
        if node in self._dense_nodes:
            indices = op.unsqueeze(op.gather_nd(self._dense_indices, coordinates), 0)
            return _gather_pixels(node, node.output(0), indices)
        if type_name in _ELEMENTWISE_TYPES:
            return _copy_node(node, [self._pack_value(v, radius) for v in node.input_values()])
        if type_name not in CONVOLUTION_TYPES:
            raise NotImplementedError(type_name)
        source, weights = node.input_values()
        size, attributes = weights.get_partial_shape()[-1].get_length(), node.get_attributes()
        expected = {"strides": 1, "dilations": 1, "pads_begin": size // 2, "pads_end": size // 2}
        if size not in (1, 3) or any(attributes[key] != [n, n] for key, n in expected.items()):
            raise NotImplementedError(attributes)
        pack_function = self._pack_value if size == 1 else self._pack_neighborhoods
        inputs = [pack_function(source, radius), weights]
        return _copy_node(node, inputs, strides=[size, size], pads_begin=[0, 0], pads_end=[0, 0])

    def _pack_neighborhoods(self, value: Value, radius: int) -> Value:
        """Return each pixel's zero-padded 3×3 neighborhood, as (1, channels, 3, 3 × count)."""
        if value.get_node() in self._dense_nodes:
            source, indices = value, self._dense_indices
        else:
            source = self._pack_value(value, radius + 1)
            indices = self._get_pixel_set(radius + 1).indices
        centers = op.unsqueeze(self._get_pixel_set(radius).coordinates, [0, 2])
        padded_indices = op.pad(indices, [1, 1], [1, 1], "constant", np.int32(-1))
        indices = op.reshape(
            op.gather_nd(padded_indices, op.add(centers, _OFFSETS_3X3)), [0, -1], True
        )
        mask = op.convert(op.greater_equal(op.unsqueeze(indices, [0, 3]), np.int32(0)), "f32")
        return _gather_pixels(value.get_node(), source, indices, mask)

    def _get_pixel_set(self, radius: int) -> _PixelSet:
        while len(self._pixel_sets) <= radius:
            dilated_mask = op.max_pool(self._pixel_sets[-1].mask, *[[1, 1]] * 4, [3, 3])
            self._pixel_sets.append(_PixelSet.from_mask(dilated_mask.output(0)))
        return self._pixel_sets[radius]


def _gather_pixels(producer: Any, source: Value, indices: Value, mask: Value = None) -> Value:
    """Return a map of the shape of `indices`, from the pixels of `source` at those indices."""
    channel_count = source.get_partial_shape()[1].get_length()
    rows = op.reshape(op.transpose(source, [0, 2, 3, 1]), [-1, channel_count], False)
    pixels = op.gather(rows, op.unsqueeze(indices, 0), 0)
    pixels = op.transpose(pixels if mask is None else op.multiply(pixels, mask), [0, 3, 1, 2])
    if producer.get_type_name() != "FakeQuantize":
        return pixels
    # Quantizing again changes no value, and lets the next convolution run in integers.
    return _copy_node(producer, [pixels, *producer.input_values()[1:]])


def _scatter_pixels(values: Value, coordinates: Value, template: Value, fill_value: Any) -> Value:
    return op.scatter_nd_update(
        op.broadcast(fill_value, op.shape_of(template)), coordinates, values
    )


def _copy_node(node: Any, inputs: list[Value], **attributes: object) -> Value:
    return _factory.create(node.get_type_name(), inputs, node.get_attributes() | attributes)


def _build_range(count: Value) -> Value:
    return op.range(np.int32(0), count, np.int32(1), "i32")


def _find_levels(graph: Any) -> list[Any]:
    """Return each level's Concat of boxes, objectness and class scores, in anchor order."""
    levels = {}
    for node in graph.get_ops():
        if node.get_type_name() == "Concat" and node.get_input_size() == 3:
            types = {value.get_node().get_type_name() for value in node.input_values()[1:]}
            for consumer in (
                _find_consumers(node.output(0), "Reshape") if types == {"Sigmoid"} else ()
            ):
                levels[min(port.get_index() for port in consumer.output(0).get_target_inputs())] = (
                    node
                )
    return [levels[index] for index in sorted(levels)]


def _find_consumers(value: Value, type_name: str) -> list[Any]:
    consumers = (port.get_node() for port in value.get_target_inputs())
    return [node for node in consumers if node.get_type_name() == type_name]


def _find_reachable(roots: list[Any], get_neighbors: Callable[[Any], Iterable[Any]]) -> set[Any]:
    visited_nodes, stack = set(), list(roots)
    while stack:
        if (node := stack.pop()) not in visited_nodes:
            visited_nodes.add(node)
            stack += get_neighbors(node)
    return visited_nodes


def _iter_data_consumers(node: Any) -> Iterable[Any]:
    nodes = (port.get_node() for output in node.outputs() for port in output.get_target_inputs())
    return (consumer for consumer in nodes if consumer.get_type_name() != "ShapeOf")
