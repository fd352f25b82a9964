"""Quantization of an OpenVINO graph's convolutions to INT8, with NNCF."""

import logging
from collections.abc import Collection, Sequence
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eyolox.errors import EyoloxError
from eyolox.inference.engines.sparse_head import CONVOLUTION_TYPES
from eyolox.inference.engines.telemetry import import_without_telemetry

opset = import_without_telemetry("openvino.opset13")
passes = import_without_telemetry("openvino.passes")

# These preserve quantized values. Sums, attention and decoding stay in floating point.
_LOSSLESS_TYPES = {"Parameter", "Constant", "Convert", "Transpose", "Reshape", "Concat", "MaxPool"}


def import_nncf() -> Any:
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it looks for CUDA
    try:
        nncf = import_without_telemetry("nncf")
    except ModuleNotFoundError as error:
        raise EyoloxError('INT8 needs NNCF. Install the extra: pip install ".[int8]"') from error
    nncf.set_log_level("ERROR")  # or it lists each ignored layer
    return nncf


def quantize_graph(
    graph: Any, batches: Sequence[NDArray[np.uint8]], float_weights: Collection[str]
) -> Any:
    """Return an INT8 copy of `graph`, except for the convolutions in `float_weights`."""
    nncf, graph = import_nncf(), graph.clone()
    float_layers = [
        node.get_friendly_name()
        for node in graph.get_ops()
        if node.get_type_name() in CONVOLUTION_TYPES and _get_weight_name(node) in float_weights
    ]
    manager = passes.Manager()
    manager.register_pass(passes.ConstantFolding())  # NNCF corrects only constant biases
    manager.run_passes(graph)
    types = {node.get_type_name() for node in graph.get_ops()}
    float_types = types - CONVOLUTION_TYPES - _LOSSLESS_TYPES
    with redirect_stdout(StringIO()):  # its progress bars
        graph = nncf.quantize(
            graph,
            nncf.Dataset(batches),
            subset_size=len(batches),
            preset=nncf.QuantizationPreset.MIXED,  # SiLU's range is asymmetric
            ignored_scope=nncf.Scope(float_layers, types=[*float_types], validate=False),
        )
    _keep_channels_last(graph)
    return graph


def _get_weight_name(convolution: Any) -> str:
    node = convolution.input_value(1).get_node()
    while node.get_input_size():
        node = node.input_value(0).get_node()
    return node.get_friendly_name()


def _keep_channels_last(graph: Any) -> None:
    """Give each quantizer of a shared map an operation to fuse with, which changes no value.

    Unfused, OpenVINO would run it in another memory layout, with a copy before and after.
    """
    for node in graph.get_ops():
        if node.get_type_name() == "FakeQuantize":
            source, lower_bound = node.input_values()[:2]
            if len(source.get_target_inputs()) > 1:
                node.input(0).replace_source_output(opset.maximum(source, lower_bound).output(0))
