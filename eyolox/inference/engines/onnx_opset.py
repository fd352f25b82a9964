"""Conversion of an ONNX model to an older opset than torch writes.

ONNX's own converter has no rule for Split in opset 17, or for Shape and Resize in opset 11.
"""

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema, get_schema, has
from onnx.inliner import inline_selected_functions

from eyolox.errors import ExportError

EXPORTER_OPSET = 18  # the oldest that torch writes

# Attribute values that state what the operator did before it had the attribute.
_IMPLIED_ATTRIBUTES = {
    ("allowzero", 1),  # it matters only for empty tensors
    ("coordinate_transformation_mode", "asymmetric"),
    ("nearest_mode", "floor"),
}


def inline_newer_operators(model: ir.Model, opset: int) -> ir.Model:
    """Replace operators that `opset` lacks, such as Mish, by their definitions in the standard."""
    nodes = ir.traversal.RecursiveGraphIterator(model.graph)
    if missing_operators := {("", node.op_type) for node in nodes if not has(node.op_type, opset)}:
        proto = inline_selected_functions(
            ir.to_proto(model), [*missing_operators], inline_schema_functions=True
        )
        return ir.from_proto(proto)
    return model


def lower_opset(model: ir.Model, opset: int) -> None:
    """Rewrite `model` in place. It is unchanged if it already has `opset`."""
    for node in list(ir.traversal.RecursiveGraphIterator(model.graph)):
        if not has(node.op_type, opset):
            raise _make_error(node, "does not exist")
        source_schema = get_schema(node.op_type, model.opset_imports[""])
        if source_schema.since_version > opset:
            _lower_node(node, source_schema, get_schema(node.op_type, opset), opset)
    graph = model.graph  # the constants that became attributes are now unused
    graph.remove([n for n in graph if n.op_type == "Constant" and not _is_used(n.outputs[0])])
    for name in [name for name, value in graph.initializers.items() if not _is_used(value)]:
        del graph.initializers[name]
    model.opset_imports.clear()
    model.opset_imports[""] = opset
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])


def _make_error(node: ir.Node, reason: str) -> ExportError:
    return ExportError(
        f"The model cannot be written in this ONNX opset, where {node.op_type} {reason}. "
        f"Replace that layer, or run tools/export_onnx.py with -o {EXPORTER_OPSET}."
    )


def _is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _lower_node(
    node: ir.Node, source_schema: OpSchema, target_schema: OpSchema, opset: int
) -> None:
    if node.op_type == "Shape":
        _slice_shape_explicitly(node)
    elif node.op_type in ("Softmax", "LogSoftmax") and opset < 13:
        _move_axis_last(node)
    elif node.op_type == "Split":
        _add_split_sizes(node)
    if (
        len(source_schema.inputs) > len(target_schema.inputs)
        or source_schema.min_input < target_schema.min_input
    ):
        _map_inputs(node, source_schema, target_schema)
    for name in node.attributes.keys() - target_schema.attributes.keys():
        value, default_value = (
            node.attributes.pop(name).value,
            source_schema.attributes[name].default_value,
        )
        is_default = (
            default_value.type and value == ir.serde.deserialize_attribute(default_value).value
        )
        if not is_default and (name, value) not in _IMPLIED_ATTRIBUTES:
            raise _make_error(node, f"has no {name}={value!r}")


def _map_inputs(node: ir.Node, source_schema: OpSchema, target_schema: OpSchema) -> None:
    """Match inputs by name. Some were attributes, such as `axes`, and some were required."""
    pairs = zip(source_schema.inputs, node.inputs, strict=False)
    values = {formal_input.name: value for formal_input, value in pairs if value is not None}
    inputs = [values.pop(formal_input.name, None) for formal_input in target_schema.inputs]
    for name, value in values.items():
        constant = ir.convenience.get_const_tensor(value)
        if constant is None or name not in target_schema.attributes:
            raise _make_error(node, f"has no input {name}")
        node.attributes.add(ir.convenience.convert_attribute(name, constant.numpy().tolist()))
    while inputs[-1] is None:
        inputs.pop()
    node.resize_inputs(len(inputs))
    for index, operand in enumerate(inputs):
        if operand is None and index < target_schema.min_input:
            operand = _insert_constant(node, np.zeros(0, np.float32))
        node.replace_input_with(index, operand)


def _slice_shape_explicitly(node: ir.Node) -> None:
    start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end", 2**31)
    node.attributes.clear()
    bounds = [_insert_constant(node, np.array([bound], np.int64)) for bound in (start, end)]
    _append_to_output(node, ir.node("Slice", [None, *bounds]))


def _add_split_sizes(node: ir.Node) -> None:
    """Equal parts are the default before opset 18, but pnnx needs their sizes."""
    if node.attributes.pop("num_outputs", None):
        axis = node.attributes.get_int("axis", 0)
        sizes = [output.shape and output.shape[axis] for output in node.outputs]
        if all(isinstance(size, int) for size in sizes):
            node.resize_inputs(2)
            node.replace_input_with(1, _insert_constant(node, np.array(sizes, np.int64)))


def _move_axis_last(node: ir.Node) -> None:
    """Before opset 13, a softmax normalized over all axes from `axis` on."""
    rank = len(node.outputs[0].shape or ())
    axis, order = node.attributes.get_int("axis", -1) % rank, list(range(rank))
    node.attributes.add(ir.AttrInt64("axis", rank - 1))
    if axis != rank - 1:
        order[axis], order[-1] = order[-1], order[axis]
        node.prepend(transpose := ir.node("Transpose", node.inputs, {"perm": order}))
        node.replace_input_with(0, transpose.outputs[0])
        _append_to_output(node, ir.node("Transpose", [None], {"perm": order}))


def _insert_constant(node: ir.Node, array: np.ndarray) -> ir.Value:
    node.prepend(constant := ir.node("Constant", [], {"value": ir.tensor(array)}))
    return constant.outputs[0]


def _append_to_output(node: ir.Node, successor: ir.Node) -> None:
    """Make the consumers of `node` read `successor`, whose first input becomes `node`'s output."""
    output = node.outputs[0]
    node.append(successor)
    output.replace_all_uses_with(successor.outputs[0], replace_graph_outputs=True)
    successor.replace_input_with(0, output)
    output.shape = None
