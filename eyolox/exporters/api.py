"""`eyolox.export`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from eyolox.checkpoints.download import parse_model_name
from eyolox.checkpoints.model_spec import ModelSource
from eyolox.checkpoints.resolve import ModelFile, resolve_checkpoint
from eyolox.data.load import load_dataset
from eyolox.data.names import DataSource
from eyolox.errors import OptionError
from eyolox.exporters.formats import WRITERS
from eyolox.exporters.ncnn import export_ncnn
from eyolox.exporters.output_path import claim_output_path
from eyolox.exporters.verify import verify_export, warn_if_tiled
from eyolox.exporters.yolox_onnx import export_yolox_onnx
from eyolox.imaging.sizes import Size
from eyolox.inference.engines.detector_export import export_detector
from eyolox.inference.engines.factory import restore_network
from eyolox.inference.engines.protocol import Thresholds


def export(
    checkpoint: ModelFile = None,
    out: str | os.PathLike[str] | None = None,
    *,
    format: str | None = None,
    model: ModelSource = None,
    size: Size | None = None,
    names: Sequence[str] | None = None,
    dynamic: bool = False,
    raw: bool = False,
    conf: float | None = None,
    nms: float | None = None,
    max_detections: int | None = None,
    int8: bool = False,
    data: DataSource | None = None,
    max_drop: float | None = None,
    skip_bad: bool = False,
) -> Path:
    """Write a model for another runtime, after verifying its outputs against the checkpoint.

    Args:
        out: `FILE.onnx`, `FILE.xml` for OpenVINO, or `FILE.param` for ncnn. Default: a new file
            beside the checkpoint, or for an official model in the working directory.
        format: `onnx` and `openvino` go from a uint8 image to boxes. `yolox-onnx` and `ncnn` go
            from a float image to undecoded grids, as YOLOX's deployment demos expect. Default:
            the suffix of `out`, or else `onnx`, or for `int8` `openvino`.
        dynamic: Take any batch, and any height and width that are multiples of 32. For
            `yolox-onnx`, any batch alone. Not for `ncnn`.
        raw: Omit decoding and NMS, for runtimes that lack NMS.
        int8: Quantize, for OpenVINO. A result that loses over 0.01 AP, or is no faster, fails.
        data: For `int8`: a labelled dataset, to calibrate on and to measure AP on.
        max_drop: For `int8`: the AP drop to accept instead, at any speed.
        skip_bad: For `int8`: skip the unusable images of `data`.

    The other arguments are `Detector`'s. The thresholds become the file's defaults.
    """
    file, spec = resolve_checkpoint(checkpoint, model)
    is_official = checkpoint is None or parse_model_name(checkpoint)
    source = Path(file.name) if is_official else file  # keep the export out of the cache directory
    default_format = "openvino" if int8 and out is None else None
    with claim_output_path(source, out, format or default_format) as (format, target):
        specified_thresholds: dict[str, Any] = {
            "conf": conf,
            "nms": nms,
            "max_detections": max_detections,
        }
        specified_thresholds = {
            name: value for name, value in specified_thresholds.items() if value is not None
        }
        if int8:
            _validate_int8_options(format, raw, data, max_drop)
        elif data is not None or max_drop is not None or skip_bad:
            raise OptionError("--data, --max-drop and --skip-bad are for INT8. Add --int8.")
        _validate_format_options(format, dynamic, raw, list(specified_thresholds))
        Thresholds(**specified_thresholds)  # validates them before the model is loaded
        if format == "yolox-onnx":
            export_yolox_onnx(file, spec, target, size, names=names, dynamic_batch=dynamic)
            return target
        loaded_model, info = restore_network(file, spec, size)
        network, info = loaded_model.network, info.with_class_names(names)
        warn_if_tiled(info)
        if format == "ncnn":
            export_ncnn(network, info, target)
            return target
        # Constant shapes suit the small runtimes that raw files are for. The other files compute
        # theirs, so that `Detector` can skip the padding.
        resizable = dynamic or (info.resizable and not raw)
        info = replace(info, dynamic=dynamic, raw=raw, resizable=resizable, **specified_thresholds)
        graph = export_detector(loaded_model, info)
        if data is None:
            with WRITERS[format](graph, info, target) as run:
                verify_export(run, network, info, target)
        else:
            from eyolox.exporters.int8 import export_int8

            dataset = load_dataset(data, skip_bad=skip_bad)
            export_int8(graph, network, info, target, dataset, max_drop)
        return target


def _validate_format_options(format: str, dynamic: bool, raw: bool, thresholds: list[str]) -> None:
    is_raw_format = format not in WRITERS
    if thresholds and (raw or is_raw_format):
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in thresholds)
        raise OptionError(
            f"With {'--raw' if raw else f'--format {format}'}, the file has no decoding or NMS. "
            f"Omit {flags}, and apply thresholds in the code that decodes its output."
        )
    if raw and is_raw_format:
        raise OptionError(f"The {format} format never has decoding or NMS. Omit --raw.")
    if dynamic and format == "ncnn":
        raise OptionError("ncnn exports have a fixed shape. Omit --dynamic, and use --size.")


def _validate_int8_options(format: str, raw: bool, data: object, max_drop: float | None) -> None:
    from eyolox.exporters.quantization import import_nncf

    if format != "openvino":
        raise OptionError(f"--int8 does not support {format}. Use --format openvino.")
    if raw:
        raise OptionError("INT8 is verified by its AP, which needs boxes. Omit --raw.")
    if data is None:
        raise OptionError("INT8 needs labelled images to calibrate and measure on. Add --data DIR.")
    if max_drop is not None and not 0 <= max_drop <= 1:
        raise OptionError(f"--max-drop must be from 0 to 1, such as 0.02; got {max_drop}.")
    import_nncf()
