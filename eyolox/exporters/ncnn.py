"""Export through ncnn's converter, pnnx, in the format that YOLOX's ncnn demos load."""

import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import torch
from yolox.models import YOLOX

from eyolox.errors import CheckpointError, ExportError, EyoloxError
from eyolox.exporters.formats import InferenceFunction
from eyolox.exporters.verify import verify_yolox_format
from eyolox.filesystem import write_atomically
from eyolox.inference.engines.graph import RawGraph
from eyolox.inference.engines.ncnn_engine import NCNN_HINT, NcnnEngine
from eyolox.inference.engines.onnx_export import (
    bind_constants,
    export_template,
    get_weights,
)
from eyolox.inference.metadata import ModelInfo

_BLOB_NAMES = {"in0": "images", "out0": "output"}  # pnnx's names, and those that the demos use


def export_ncnn(network: YOLOX, info: ModelInfo, target: Path) -> None:
    """Float BGR (3, height, width), 0 to 255 → (anchors, 5 + classes).

    A `.param` file cannot store metadata, so `info` goes into `NAME.param.json`.
    """
    try:
        import pnnx
    except ModuleNotFoundError as error:
        raise EyoloxError(f"This format needs ncnn and pnnx. {NCNN_HINT}") from error
    with (
        write_atomically(target) as param_path,
        write_atomically(target.with_suffix(".bin")) as bin_path,
        write_atomically(target.with_suffix(".param.json")) as json_path,
        TemporaryDirectory() as directory,  # pnnx writes several more files beside its input
    ):
        _write_onnx(network, info, onnx_path := Path(directory, "model.onnx"))
        _run_pnnx(pnnx.EXEC_PATH, onnx_path, info, target)
        text = onnx_path.with_suffix(".ncnn.param").read_text()
        text = re.sub(r"\b(in0|out0)\b", lambda match: _BLOB_NAMES[match[0]], text)
        param_path.write_bytes(text.encode())
        shutil.copyfile(onnx_path.with_suffix(".ncnn.bin"), bin_path)
        json_path.write_text(replace(info, raw=True, resizable=False).to_json(), "utf-8")
        verify_yolox_format(_load_ncnn(param_path, bin_path, target), network, info, target)


def _write_onnx(network: YOLOX, info: ModelInfo, path: Path) -> None:
    # Focus is one convolution there, and needs no custom layer.
    module = RawGraph(network, pair_pixels=False).network
    graph = export_template(module, {"images": torch.zeros(1, 3, *info.input_size)}, ["output"], {})
    bind_constants(graph, get_weights(module))
    onnx.save(graph, path)


def _run_pnnx(pnnx: str, onnx_path: Path, info: ModelInfo, target: Path) -> None:
    """Run the executable: `pnnx.convert` hides its failures, and prints its whole log."""
    shape = "inputshape=[1,3,{},{}]".format(*info.input_size)
    command = [pnnx, onnx_path.name, shape, "fp16=0"]
    process = subprocess.run(command, cwd=onnx_path.parent, capture_output=True)
    if process.returncode:
        reason = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ExportError(
            f"{target} was not written: pnnx failed with status {process.returncode} ({reason}). "
            "Check the Exp's custom layers for unsupported operators, or use another format."
        )


def _load_ncnn(param_path: Path, bin_path: Path, target: Path) -> InferenceFunction:
    try:  # in fp16, it would round by more than the comparison allows
        return NcnnEngine(param_path, bin_path, "fp32").compute_grids
    except CheckpointError:
        raise ExportError(
            f"{target} was not written: ncnn cannot load the converted model, for the reason that "
            "it printed. Replace the layers that ncnn lacks, or use another format."
        ) from None
