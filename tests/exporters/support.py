import re
from pathlib import Path

from eyolox.inference.engines.openvino_engine import read_export
from eyolox.inference.engines.telemetry import import_without_telemetry

ROOT = Path(__file__).parents[2]


def run_onnxruntime(path, inputs):
    return import_without_telemetry("onnxruntime").InferenceSession(path).run(None, inputs)


def find_documented_examples(keyword):
    page = (ROOT / "docs/export.md").read_text("utf-8")
    return [code for code in re.findall(r"```python\n(.*?)```", page, re.S) if keyword in code]


def get_max_rank(path):
    """OpenVINO reads ONNX too, and infers the ranks that ONNX's shape inference leaves unknown."""
    return max(iter_ranks(read_export(Path(path))[0]))


def iter_ranks(graph):
    """Yield the rank of each tensor of an `openvino.Model`, in loops too. Raise if unknown."""
    for node in graph.get_ops():
        # OpenVINO defines the weights of a grouped convolution with an axis for the groups.
        tensors = node.inputs()[:1] if node.get_type_name() == "GroupConvolution" else node.inputs()
        yield from (tensor.get_partial_shape().rank.get_length() for tensor in tensors)
        if node.get_type_name() == "Loop":
            yield from iter_ranks(node.get_function())
