"""ONNX in upstream's format, which YOLOX's deployment demos load."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import onnx
import torch
from yolox.models import YOLOX

from eyolox.checkpoints.model_spec import ModelSource
from eyolox.errors import OptionError
from eyolox.exporters.formats import save_onnx
from eyolox.exporters.verify import verify_yolox_format, warn_if_tiled
from eyolox.imaging.sizes import Size
from eyolox.inference.engines.factory import restore_network
from eyolox.inference.engines.onnx_export import bind_constants, export_template, get_weights
from eyolox.inference.metadata import METADATA_KEY
from eyolox.models.fusion import fuse


def export_yolox_onnx(
    checkpoint: Path,
    model: ModelSource,
    target: Path,
    size: Size | None = None,
    *,
    names: Sequence[str] | None = None,
    input_name: str = "images",
    output_name: str = "output",
    opset: int = 11,
    batch_size: int = 1,
    dynamic_batch: bool = False,
    decode: bool = False,
) -> None:
    """Float BGR (batch, 3, height, width), 0 to 255 → (batch, anchors, 5 + classes)."""
    if batch_size < 1:
        raise OptionError(f"--batch-size must be 1 or more; got {batch_size}.")
    if target.resolve() == checkpoint.resolve():
        raise OptionError(f"The export would replace {checkpoint}. Change --output-name.")
    loaded_model, info = restore_network(checkpoint, model, size)
    network = loaded_model.network
    info = replace(info.with_class_names(names), raw=True, resizable=False)
    warn_if_tiled(info)
    # Focus stays: upstream's ncnn recipe searches for it.
    model_copy: YOLOX = fuse(deepcopy(network))
    model_copy.head.decode_in_inference = decode
    dynamic_axes = {name: {0: "batch"} for name in (input_name, output_name) if dynamic_batch}
    batch_size += dynamic_batch  # torch specializes an axis of length 1
    example_inputs = {input_name: torch.zeros(batch_size, 3, *info.input_size)}
    graph = export_template(model_copy, example_inputs, [output_name], dynamic_axes, opset=opset)
    bind_constants(graph, get_weights(model_copy))
    onnx.helper.set_model_props(graph, {METADATA_KEY: info.to_json()})
    with save_onnx(graph, target, {}) as run:
        verify_yolox_format(run, network, info, target, batch_size + dynamic_batch, decode)
