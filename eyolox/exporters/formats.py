"""A writer for each format.

Each saves a temporary file, yields a function that runs it, and keeps it if the block succeeds.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray

from eyolox.errors import ExportError
from eyolox.filesystem import write_atomically
from eyolox.inference.engines.protocol import Thresholds
from eyolox.inference.engines.telemetry import import_without_telemetry
from eyolox.inference.metadata import ModelInfo

InferenceFunction = Callable[[NDArray[Any]], Sequence[NDArray[Any]]]

# For the yielded functions, so that even a model with low scores returns boxes to compare.
PROBE_THRESHOLDS = Thresholds(conf=0, max_detections=100)


@contextmanager
def write_onnx(
    graph: onnx.ModelProto, info: ModelInfo, target: Path
) -> Iterator[InferenceFunction]:
    if not info.dynamic:
        axes = graph.graph.input[0].type.tensor_type.shape.dim
        for axis, length in zip(axes, (1, *info.input_size, 3), strict=True):
            axis.dim_value = length
    with save_onnx(graph, target, {} if info.raw else PROBE_THRESHOLDS.to_arrays()) as run:
        yield run


@contextmanager
def save_onnx(
    graph: onnx.ModelProto, target: Path, constants: dict[str, NDArray[Any]]
) -> Iterator[InferenceFunction]:
    """Yield a function that runs on ONNX Runtime, with `constants` overriding initializers."""
    runtime = import_without_telemetry("onnxruntime")
    options = runtime.SessionOptions()
    values = list(map(runtime.OrtValue.ortvalue_from_numpy, constants.values()))
    for name, value in zip(constants, values, strict=True):
        options.add_initializer(name, value)
    with write_atomically(target) as temporary_path:
        temporary_path.write_bytes(graph.SerializeToString())
        try:
            onnx.checker.check_model(temporary_path, full_check=True)
            session = runtime.InferenceSession(temporary_path, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors have no base class
            raise ExportError(f"{target} was not written: it is not valid ONNX. {error}") from error
        yield lambda images: session.run(None, {graph.graph.input[0].name: images})


@contextmanager
def write_openvino(
    graph: onnx.ModelProto, info: ModelInfo, target: Path
) -> Iterator[InferenceFunction]:
    from eyolox.inference.engines import openvino_engine as openvino

    with save_openvino(openvino.read_onnx_graph(graph.SerializeToString()), info, target) as files:
        engine = openvino.OpenVINOEngine(*openvino.read_export(*files), "fp32")
        yield partial(engine.run, thresholds=PROBE_THRESHOLDS)


@contextmanager
def save_openvino(graph: Any, info: ModelInfo, target: Path) -> Iterator[tuple[Path, Path]]:
    """Yield the temporary `.xml` and `.bin` files of `graph`, an `openvino.Model`."""
    from eyolox.inference.engines.openvino_engine import ov

    if not info.dynamic:
        graph.reshape([1, *info.input_size, 3])
    with (
        write_atomically(target) as xml_path,
        write_atomically(target.with_suffix(".bin")) as bin_path,
    ):
        try:
            ov.serialize(graph, str(xml_path), str(bin_path))
        except RuntimeError as error:
            raise ExportError(f"Cannot write {target}. Check permissions and space.") from error
        yield xml_path, bin_path


WRITERS = {"onnx": write_onnx, "openvino": write_openvino}
