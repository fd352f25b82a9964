"""Export of a module to ONNX through `torch.export`, as a template without weights."""

import sys
import threading
import warnings
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from io import StringIO
from itertools import chain
from typing import Any

import onnx
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxscript.optimizer import optimize_ir
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from eyolox.errors import ExportError, OptionError
from eyolox.inference.engines.onnx_operators import TRANSLATIONS, prepare_layers
from eyolox.inference.engines.onnx_opset import EXPORTER_OPSET, inline_newer_operators, lower_opset
from eyolox.resource_limits import pause_gc

OPSET, MIN_OPSET, MAX_OPSET = 17, 9, 23

_export_lock = threading.Lock()  # `torch.export` keeps its state in globals


def export_template(
    module: nn.Module,
    inputs: Mapping[str, Tensor],
    output_names: Sequence[str],
    dynamic_axes: Mapping[str, Mapping[int, str]],
    *,
    opset: int = OPSET,
    is_size_unbounded: bool = False,
) -> onnx.ModelProto:
    """Return the graph of `module`, with its weights as additional inputs. `module` is modified.

    Args:
        inputs: Examples, by name. Each has a length of at least 2 on its dynamic axes.
        dynamic_axes: For inputs and outputs, the name of each axis whose length varies.
        is_size_unbounded: The graph may receive larger images than the example.
    """
    if not MIN_OPSET <= opset <= MAX_OPSET:
        raise OptionError(f"Cannot write opset {opset}: choose {MIN_OPSET} to {MAX_OPSET}.")
    prepare_layers(module, is_size_unbounded=is_size_unbounded)
    shapes = torch.export.ShapesCollection()
    for name, example_input in inputs.items():
        shapes[example_input] = dict.fromkeys(dynamic_axes.get(name, ()), torch.export.Dim.AUTO)
    with _export_lock, pause_gc(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        omits_stack_traces = torch.fx.config.do_not_emit_stack_traces
        torch.fx.config.do_not_emit_stack_traces = True  # they take a tenth of the time
        try:
            with redirect_stderr(stderr := StringIO()):  # after a failure, torch prints the graph
                exported_program = torch.export.export(
                    module.eval(), (*inputs.values(),), dynamic_shapes=shapes
                )
            sys.stderr.write(stderr.getvalue())  # from other threads
            program: Any = torch.onnx.export(
                exported_program,
                input_names=list(inputs),
                output_names=output_names,
                opset_version=max(opset, EXPORTER_OPSET),
                custom_translation_table=TRANSLATIONS,
                optimize=False,
                verbose=False,
            )
        except GuardOnDataDependentSymNode as error:
            raise ExportError(
                "The model cannot be exported to ONNX: one of its layers branches on the value of "
                "a tensor. Use torch.where there."
            ) from error
        except Exception as error:  # the module is user code, and torch passes on what it raises
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ExportError(f"The model cannot be exported to ONNX: {reason}") from error
        finally:
            torch.fx.config.do_not_emit_stack_traces = omits_stack_traces
    graph = program.model.graph
    # As inputs, the weights are neither folded nor merged, so they keep their names.
    for name in filter(graph.initializers.__contains__, get_weights(module)):
        graph.inputs.append(weight := graph.initializers.pop(name))
        weight.const_value = None
    model = inline_newer_operators(program.model, opset)
    optimize_ir(model, num_iterations=1)
    lower_opset(model, opset)
    ClearMetadataAndDocStringPass()(model)  # torch's per-node metadata
    _set_boundary_shapes(model.graph, list(inputs), dynamic_axes)
    template = ir.to_proto(model)
    del template.graph.value_info[:]  # it holds the class count and torch's symbolic sizes
    return template


def get_weights(module: nn.Module) -> dict[str, NDArray[Any]]:
    """Return the parameters and buffers of `module`, by their names in its template."""
    tensors = chain(module.named_parameters(), module.named_buffers())
    return {name: tensor.detach().numpy() for name, tensor in tensors}


def bind_constants(template: onnx.ModelProto, constants: Mapping[str, NDArray[Any]]) -> None:
    """Turn each input of `template` after the first into an initializer from `constants`."""
    for value in template.graph.input[1:]:
        tensor = onnx.numpy_helper.from_array(constants[value.name], value.name)
        template.graph.initializer.append(tensor)
    del template.graph.input[1:]


def _set_boundary_shapes(
    graph: ir.Graph, input_names: Sequence[str], dynamic_axes: Mapping[str, Mapping[int, str]]
) -> None:
    """Replace torch's symbolic sizes in the inputs and outputs with the documented axis names."""
    for value in (*graph.inputs[: len(input_names)], *graph.outputs):
        names = dynamic_axes.get(str(value.name), {})
        value.shape = ir.Shape(names.get(axis, size) for axis, size in enumerate(value.shape or ()))
