"""Selection and construction of the engine for a model file."""

import math
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger

from eyolox.checkpoints.model_spec import ModelSource, ModelSpec, parse_model
from eyolox.checkpoints.resolve import ModelFile, resolve_checkpoint
from eyolox.devices import Device, find_gpus, parse_device
from eyolox.errors import CheckpointError, ExportError, OptionError
from eyolox.imaging.sizes import Size, round_size
from eyolox.inference.engines import graph_cache
from eyolox.inference.engines.ncnn_engine import NcnnEngine, read_ncnn_metadata
from eyolox.inference.engines.protocol import Engine
from eyolox.inference.metadata import ModelInfo, is_export, is_ncnn_export
from eyolox.resource_limits import pause_gc
from eyolox.upstream import require_torch

if TYPE_CHECKING:
    from torch import nn

    from eyolox.checkpoints.model_loader import LoadedModel

MAX_BATCH_SIZE, MAX_BATCH_PIXELS = 8, 8 * 640 * 640  # on a GPU


@pause_gc()
def load_engine(
    path: Path, model: ModelSource, size: Size | None, device: object, precision: str | None
) -> tuple[Engine, ModelInfo]:
    """Return the fastest engine that the arguments, which are `Detector`'s, allow."""
    size_hw = None if size is None else round_size(size)
    device = _resolve_device(path, parse_device(device))
    reduced_precision = "bf16" if device == "cpu" else "fp16"
    if precision not in (None, "fp32", reduced_precision):
        raise OptionError(
            f"On {device}, precision must be 'fp32' or '{reduced_precision}'; got {precision!r}."
        )
    if is_ncnn_export(path):
        info = _apply_input_size(path, read_ncnn_metadata(path), size_hw)
        return NcnnEngine(
            path, path.with_suffix(".bin"), precision if precision == "fp32" else None
        ), info
    if device == "cpu":
        return _load_cpu_engine(path, parse_model(model), size_hw, precision)
    return _create_torch_engine(*restore_network(path, model, size_hw), device, precision)


def _create_torch_engine(
    model: LoadedModel, info: ModelInfo, device: str, precision: str | None
) -> tuple[Engine, ModelInfo]:
    from eyolox.inference.engines.torch_engine import TorchEngine

    batch_size = min(max(MAX_BATCH_PIXELS // math.prod(info.input_size), 1), MAX_BATCH_SIZE)
    concurrency = batch_size if device != "cpu" and info.resizable else 1
    return TorchEngine(model.network, info.input_size, device, precision, concurrency), info


def _load_cpu_engine(
    path: Path, spec: ModelSpec, size_hw: tuple[int, int] | None, precision: str | None
) -> tuple[Engine, ModelInfo]:
    from eyolox.inference.engines import openvino_engine as openvino

    if is_export(path):
        graph, info = openvino.read_export(path)
        if info.raw:
            raise CheckpointError(
                f"{path} returns grids, not boxes. Export it as onnx or openvino, without --raw."
            )
        info = _apply_input_size(path, info, size_hw)
        return openvino.OpenVINOEngine(graph, info, precision), info

    entry = None
    if path.is_file() and not spec.is_custom:  # an Exp's imports are not in the cache key
        entry = graph_cache.get_checkpoint_graph_path(path, spec.name, size_hw)
        with suppress(CheckpointError):  # a missing or damaged entry is exported again
            graph, info = openvino.read_export(entry)
            graph_cache.mark_used(entry)
            info.log_inferred_model(path)
            return openvino.OpenVINOEngine(graph, info, precision), info

    model, info = restore_network(path, spec, size_hw)

    from eyolox.inference.engines.detector_export import export_detector

    try:
        onnx_bytes = export_detector(model, info, is_private=True).SerializeToString()
    except ExportError as error:
        logger.warning(f"{error} It runs on PyTorch, which is slower.")
        return _create_torch_engine(model, info, "cpu", precision)
    # A training run may have replaced the file since it was hashed.
    if entry and entry == graph_cache.get_checkpoint_graph_path(path, spec.name, size_hw):
        graph_cache.store_graph(entry, onnx_bytes)
    return openvino.OpenVINOEngine(openvino.read_onnx_graph(onnx_bytes), info, precision), info


def describe_model(path: str | Path | None, model: ModelSource, size: Size | None) -> ModelInfo:
    """Return the metadata of an export, a checkpoint or, if `path` is None, an untrained model."""
    if path is None or not is_export(path):
        return restore_network(path, model, size)[1]
    if is_ncnn_export(path):
        return _apply_input_size(path, read_ncnn_metadata(Path(path)), size)
    from eyolox.inference.engines.openvino_engine import read_export

    return _apply_input_size(path, read_export(Path(path))[1], size)


def restore_network(
    path: str | Path | None, model: ModelSource, size: Size | None
) -> tuple[LoadedModel, ModelInfo]:
    """Call `restore_model`, validate the weights, and compute the metadata at `size`."""
    require_torch(path or "A model without a checkpoint")
    from eyolox.checkpoints.model_loader import restore_model

    if path is not None and is_export(path):
        raise CheckpointError(f"{path} is an export. Use the checkpoint that it was exported from.")
    loaded_model = restore_model(path, model, None if size is None else round_size(size))
    if not all(tensor.isfinite().all() for tensor in loaded_model.network.state_dict().values()):
        raise CheckpointError(f"{path} has NaN or infinite weights. Use an earlier checkpoint.")
    info = ModelInfo.from_model(loaded_model)
    info.log_inferred_model(path)
    return loaded_model, info


def load_model(checkpoint: ModelFile = None, model: ModelSource = None) -> nn.Module:
    """Return a checkpoint's network: in eval mode, on the CPU, with `class_names` and `input_size`.

    It takes float BGR (batch, 3, height, width), from 0 to 255, and returns (batch, anchors,
    5 + classes): center, size, objectness and class scores. The arguments are `Detector`'s.
    """
    loaded_model, info = restore_network(*resolve_checkpoint(checkpoint, model), None)
    network = loaded_model.network
    network.class_names, network.input_size = info.class_names, info.input_size
    return network


def _resolve_device(path: Path, device: Device) -> str:
    if device.type == "cpu" or (device.type is None and is_export(path)):
        return "cpu"
    if device.type is None:
        return select_default_device()
    if len(device.indices) > 1:
        raise OptionError(f"device must be a single GPU for detection; got {device.indices}.")
    if is_export(path):
        raise OptionError(f"{path} is an export, and runs on the CPU. On cuda, use its checkpoint.")
    require_torch(path)
    import_module("torch")  # so that GPUs other than NVIDIA's are found too
    find_gpus().require_gpu(device.indices[0] if device.indices else 0)
    return f"cuda:{device.indices[0]}" if device.indices else "cuda"


def select_default_device() -> str:
    """Return a usable GPU, or else `cpu`. Log the reason for each unusable GPU."""
    gpus = find_gpus()
    for reason in gpus.problems:
        logger.warning(reason)
    if not gpus.usable_indices:
        return "cpu"
    return f"cuda:{gpus.usable_indices[0]}" if gpus.errors_by_index else "cuda"


def _apply_input_size(path: str | Path, info: ModelInfo, size: Size | None) -> ModelInfo:
    if size is None or (size_hw := round_size(size)) == info.input_size:
        return info
    if not info.dynamic:
        raise OptionError(
            f"size is {size_hw}, but {path} was exported for a height and width of "
            f"{info.input_size}. Export it again with --size or, except for ncnn, --dynamic."
        )
    gflops = info.gflops * math.prod(size_hw) / math.prod(info.input_size)
    return replace(info, input_size=size_hw, gflops=gflops)
