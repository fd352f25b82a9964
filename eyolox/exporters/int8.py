"""INT8 export, which is written only if its measured AP and speed are acceptable."""

import statistics
import time
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
from loguru import logger
from yolox.models import YOLOX

from eyolox.data.dataset import Dataset, Split
from eyolox.errors import ExportError
from eyolox.evaluation.api import create_evaluation_detector, detect_split
from eyolox.evaluation.report import compute_split_metrics
from eyolox.exporters.formats import save_openvino, write_openvino
from eyolox.exporters.int8_data import load_calibration_batches, split_calibration_data
from eyolox.exporters.quantization import quantize_graph
from eyolox.exporters.sensitivity import iter_float_layer_sets
from eyolox.exporters.verify import verify_export
from eyolox.inference.detector import Detector
from eyolox.inference.engines.openvino_engine import read_onnx_graph
from eyolox.inference.engines.protocol import Thresholds
from eyolox.inference.metadata import ModelInfo

DEFAULT_MAX_DROP = 0.01
TIMED_IMAGE_COUNT = 60


def export_int8(
    onnx_graph: onnx.ModelProto,
    network: YOLOX,
    info: ModelInfo,
    target: Path,
    dataset: Dataset,
    max_drop: float | None,
) -> None:
    """`max_drop`, if specified, replaces `DEFAULT_MAX_DROP` and disables the speed check."""
    allowed_ap_drop = DEFAULT_MAX_DROP if max_drop is None else max_drop
    calibration_images, evaluation_split = split_calibration_data(dataset, info)
    logger.info(
        f"Calibrating on {len(calibration_images)} images, "
        f"measuring on {len(evaluation_split)} others"
    )
    batches = load_calibration_batches(calibration_images, info)
    graph = read_onnx_graph(onnx_graph.SerializeToString())
    with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        float_model_path = Path(directory, "float.xml")
        with write_openvino(onnx_graph, info, float_model_path) as run:
            verify_export(run, network, info, target)
        float_ap = _measure_ap(float_model_path, evaluation_split)
        logger.info(f"AP {float_ap:.4f} in floating point")
        if max_drop is None and float_ap <= allowed_ap_drop:
            raise ExportError(
                f"{target} was not written: AP {float_ap:.4f} on {dataset.root} is too low to "
                "measure a drop. Set --data to a dataset like the model's training data."
            )
        ap_drops: list[float] = []
        for float_layers in iter_float_layer_sets(network, batches):
            int8_graph = quantize_graph(graph, batches, float_layers)
            with save_openvino(
                int8_graph, info, int8_path := Path(directory, f"{len(ap_drops)}.xml")
            ):
                pass
            int8_ap = _measure_ap(int8_path, evaluation_split)
            logger.info(f"AP {int8_ap:.4f} in INT8, with {len(float_layers)} layers in float")
            ap_drops.append(float_ap - int8_ap)
            if ap_drops[-1] <= allowed_ap_drop:
                break
        else:
            raise ExportError(
                f"{target} was not written: INT8 loses {min(ap_drops):.4f} AP at best, and the "
                f"limit is {allowed_ap_drop:g}. Export without --int8, or raise --max-drop."
            )
        speedup, precision = _measure_speedup(float_model_path, int8_path, batches)
    summary = f"INT8 runs at {speedup:.2f}× the speed of {precision} on this CPU"
    if max_drop is None and speedup <= 1:
        raise ExportError(
            f"{target} was not written: {summary}. Export without --int8; or, for a smaller file "
            f"or another CPU, add --max-drop {allowed_ap_drop:g}."
        )
    with save_openvino(int8_graph, info, target):
        logger.log("INFO" if speedup > 1 else "WARNING", summary)


def _measure_ap(model: Path, split: Split) -> float:
    """Return the AP that `eyolox eval` reports."""
    predictions = detect_split(create_evaluation_detector(model, [split]), split)
    return compute_split_metrics(split, predictions).values["AP"]


def _measure_speedup(float_path: Path, int8_path: Path, batches: list[Any]) -> tuple[float, str]:
    """Return the median ratio of interleaved timings, and the precision of `float_path`."""
    engines = Detector(float_path).engine, Detector(int8_path).engine

    def time_batch(engine: Any, batch: Any) -> float:
        start_time = time.perf_counter()
        engine.run(batch, Thresholds())
        return time.perf_counter() - start_time

    # One shape, since the first use of each is slow.
    same_shape_batches = [batch for batch in batches if batch.shape == batches[0].shape]
    timed_batches = islice(cycle(same_shape_batches), TIMED_IMAGE_COUNT)
    ratios = [
        time_batch(engines[0], batch) / time_batch(engines[1], batch) for batch in timed_batches
    ]
    return statistics.median(ratios), engines[0].precision
