"""A rewrite of an OpenVINO graph that turns an export's constant thresholds into inputs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from eyolox.inference.engines.protocol import Thresholds
from eyolox.inference.engines.telemetry import import_without_telemetry

op = import_without_telemetry("openvino.opset13")
_NMS_INPUT_NAMES = "max_detections", "nms", "conf"  # after the boxes and the scores


def get_threshold_inputs(thresholds: Thresholds, class_count: int) -> dict[str, NDArray[Any]]:
    """Return the values of the graph's inputs after the image, in order."""
    return thresholds.to_arrays() | {
        "class_mask": thresholds.build_class_mask(class_count),
        "agnostic": np.array([thresholds.agnostic_nms]),
    }


def read_thresholds(graph: Any) -> dict[str, Any]:
    """Return the constants that other runtimes apply. Users may have edited them in the file."""
    thresholds, nms = {}, _find_nms(graph)
    for index, name in enumerate(_NMS_INPUT_NAMES, 2):
        node = nms.input_value(index).get_node()
        while node.get_input_size():
            node = node.input_value(0).get_node()
        thresholds[name] = round(node.get_data().item(), 7)  # as it was before rounding to fp32
    return thresholds


def add_threshold_inputs(graph: Any, class_count: int) -> None:
    examples = get_threshold_inputs(Thresholds(), class_count)
    inputs = {name: op.parameter(value.shape, value.dtype) for name, value in examples.items()}
    nms = _find_nms(graph)
    nms_boxes, scores = nms.input_value(0), nms.input_value(1)
    boxes = op.reshape(_find_anchor_tensor(graph.output("boxes")), op.shape_of(nms_boxes), False)
    keep_mask = op.gather(inputs["class_mask"], _find_anchor_tensor(graph.output("class_ids")), 0)
    nms_inputs = [
        op.select(inputs["agnostic"], boxes, nms_boxes),
        op.select(op.reshape(keep_mask, op.shape_of(scores), False), scores, np.float32(-1)),
        *(op.squeeze(inputs[name], 0) for name in _NMS_INPUT_NAMES),
    ]
    for index, node in enumerate(nms_inputs):
        nms.input(index).replace_source_output(node.output(0))
    graph.add_parameters(list(inputs.values()))
    graph.validate_nodes_and_infer_types()


def _find_nms(graph: Any) -> Any:
    (nms,) = (node for node in graph.get_ops() if node.get_type_name() == "NonMaxSuppression")
    return nms


def _find_anchor_tensor(output: Any) -> Any:
    """Return the tensor from which `output` gathers the rows that NMS kept."""
    while output.get_node().get_type_name() != "Gather":
        output = output.get_node().input_value(0)
    return output.get_node().input_value(0)
