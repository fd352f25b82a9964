"""From an array to boxes: `Detector` against upstream's demo, YOLO26 and YOLOX-s in INT8."""

import json
import os
import subprocess
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np

from benchmarks.synthetic_images import make_photo
from benchmarks.timing import BenchmarkRow, Task, measure_median_seconds
from eyolox.inference.engines.shape_specialization import CALL_WINDOW_SIZE
from eyolox.resource_limits import get_cpu_count

PHOTOS_HW = {"4:3 photo": (960, 1280), "square photo": (1280, 1280)}
CALLS_PER_ROUND = 4
CALIBRATION_IMAGE_COUNT = 4
UPSTREAM_DEMO_LABEL = "YOLOX-s in YOLOX's demo"
MODELS = "EYOLOX-s", "YOLOX-s"

DetectFunction = Callable[[np.ndarray], object]


def load_detector(model: Path) -> DetectFunction:
    from eyolox import Detector

    return Detector(model)


def load_demo_detector(checkpoint: Path, on_gpu: bool) -> DetectFunction:
    from benchmarks.models import load_upstream_demo

    predictor = load_upstream_demo(checkpoint, on_gpu)[1]
    return lambda image: [rows.cpu() for rows in predictor.inference(image)[0] if rows is not None]


def load_openvino_demo(model: Path) -> DetectFunction:
    """Reproduce upstream's OpenVINO demo with its own functions."""
    from benchmarks.models import CONF, NMS, SIZE
    from eyolox.inference.engines.openvino_engine import ov

    # isort: split
    from yolox.data.data_augment import preproc
    from yolox.utils import demo_postprocess, multiclass_nms

    request = ov.Core().compile_model(model, "CPU").create_infer_request()

    def detect(image: np.ndarray) -> object:
        pixels, ratio = preproc(image, SIZE)
        rows = demo_postprocess(request.infer([pixels[None]], share_inputs=True)[0], SIZE)[0]
        boxes_xyxy = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
        return multiclass_nms(boxes_xyxy / ratio, rows[:, 4:5] * rows[:, 5:], NMS, CONF)

    return detect


def build_detection_task(
    load_function: Callable[[], DetectFunction], size_hw: tuple[int, int]
) -> Task:
    detect, image = load_function(), make_photo(size_hw)
    if engine := getattr(detect, "engine", None):  # it compiles for a recurring shape
        for _ in range(CALL_WINDOW_SIZE):
            detect(image)
        engine.wait_for_compilation()
    return lambda: [detect(image) for _ in range(CALLS_PER_ROUND)]


def make_offline_environment(config_directory: str) -> dict[str, str]:
    """Keep Ultralytics offline. With CI set, OpenVINO sends no usage data."""
    variables = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "CI": "true"}
    return variables | {"YOLO_CONFIG_DIR": config_directory}


def build_yolo26_task(
    python: Path,
    directory: Path,
    size_hw: tuple[int, int],
    *,
    model: str = "yolo26s",
    size: int = 640,
    thread_count: int | None = None,
    is_exported: bool = False,
) -> Task:
    """Start `yolo26.py` in the Ultralytics environment."""
    working_directory = mkdtemp(dir=directory)
    np.save(image := Path(working_directory, "photo.npy"), make_photo(size_hw))
    settings = json.dumps(
        {"model": model, "size": size, "threads": thread_count, "exported": is_exported}
    )
    script = Path(__file__).with_name("yolo26.py")
    command = [*map(str, [python.absolute(), script, image, CALLS_PER_ROUND, settings])]
    offline_environment = make_offline_environment(working_directory)
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    peer: Any = subprocess.Popen(
        command, cwd=working_directory, env=os.environ | offline_environment, **pipes
    )

    def run_round() -> None:
        peer.stdin.write(b"\n")
        if not peer.stdout.readline():
            raise RuntimeError(f"{python} could not run {model}. Install ultralytics and openvino.")

    run_round()
    return run_round


def measure_detection(
    directory: Path, on_gpu: bool, round_count: int, ultralytics: Path | None
) -> Iterator[BenchmarkRow]:
    from benchmarks.models import save_random_checkpoint

    checkpoint = save_random_checkpoint("yolox-s", directory)
    peers = {
        UPSTREAM_DEMO_LABEL + " with --fp16" * on_gpu: partial(
            build_detection_task, partial(load_demo_detector, checkpoint, on_gpu)
        )
    }
    if ultralytics:
        peers["YOLO26s, as installed"] = peer = partial(build_yolo26_task, ultralytics, directory)
        if not on_gpu:  # by default it leaves a core idle
            peers["YOLO26s, on every core"] = partial(peer, thread_count=get_cpu_count())
            peers["YOLO26s, exported to OpenVINO"] = partial(peer, is_exported=True)
    models = {name: save_random_checkpoint(name.lower(), directory) for name in MODELS}
    yield from _compare_latencies("`Detector`", models, peers, round_count, PHOTOS_HW)


def measure_nano(
    directory: Path, on_gpu: bool, round_count: int, ultralytics: Path | None
) -> Iterator[BenchmarkRow]:
    from benchmarks.models import save_random_checkpoint

    names = (name.replace("-s", "-nano") for name in MODELS)
    models = {name: save_random_checkpoint(name.lower(), directory) for name in names}
    demo_task = partial(
        build_detection_task, partial(load_demo_detector, models["YOLOX-nano"], on_gpu)
    )
    peers = {UPSTREAM_DEMO_LABEL.replace("-s", "-nano") + " with --fp16" * on_gpu: demo_task}
    if ultralytics and not on_gpu:
        peers["YOLO26n, exported to OpenVINO"] = partial(
            build_yolo26_task, ultralytics, directory, model="yolo26n", size=416, is_exported=True
        )
    # Calls this short need more rounds for a steady median.
    yield from _compare_latencies(
        "Size nano at 416 px", models, peers, 4 * round_count, ["4:3 photo"]
    )


def measure_int8(directory: Path, round_count: int) -> Iterator[BenchmarkRow]:
    """Random weights have no AP to preserve, so only the prediction layers stay in float."""
    from benchmarks.models import SIZE, save_random_checkpoint
    from eyolox.exporters.formats import save_openvino
    from eyolox.exporters.quantization import import_nncf, quantize_graph
    from eyolox.exporters.yolox_onnx import export_yolox_onnx
    from eyolox.inference.engines.detector_export import export_detector
    from eyolox.inference.engines.factory import restore_network
    from eyolox.inference.engines.openvino_engine import ov, read_onnx_graph

    batches = [make_photo(SIZE, seed)[None] for seed in range(CALIBRATION_IMAGE_COUNT)]
    int8_paths = {name: directory / f"{name}_int8.xml" for name in MODELS}
    for name, path in int8_paths.items():
        loaded_model, info = restore_network(
            save_random_checkpoint(name.lower(), directory), None, None
        )
        onnx_graph = export_detector(loaded_model, info)
        float_weights = [
            weight.name for weight in onnx_graph.graph.initializer if "_preds." in weight.name
        ]
        graph = quantize_graph(
            read_onnx_graph(onnx_graph.SerializeToString()), batches, float_weights
        )
        with save_openvino(graph, info, path):
            pass

    export_yolox_onnx(
        save_random_checkpoint("yolox-s", directory), None, onnx_path := directory / "upstream.onnx"
    )
    nncf, inputs = import_nncf(), [batch.transpose(0, 3, 1, 2).astype("f") for batch in batches]
    graph = nncf.quantize(
        ov.convert_model(onnx_path), nncf.Dataset(inputs), subset_size=len(inputs)
    )
    ov.save_model(graph, peer_path := onnx_path.with_suffix(".xml"))
    peers = {
        "YOLOX-s, OpenVINO INT8, square input": partial(
            build_detection_task, partial(load_openvino_demo, peer_path)
        )
    }
    yield from _compare_latencies("INT8 export", int8_paths, peers, round_count, PHOTOS_HW)


def _compare_latencies(
    workload_name: str,
    models: dict[str, Path],
    peers: dict[str, Any],
    round_count: int,
    image_titles: Iterable[str],
) -> Iterator[BenchmarkRow]:
    task_builders = {
        name: partial(build_detection_task, partial(load_detector, path))
        for name, path in models.items()
    } | peers
    for title in image_titles:
        builders = {
            name: partial(builder, PHOTOS_HW[title]) for name, builder in task_builders.items()
        }
        seconds = {
            name: s / CALLS_PER_ROUND
            for name, s in measure_median_seconds(builders, 2 * round_count).items()
        }
        for peer in peers:
            yield BenchmarkRow(
                f"{workload_name}, {title}",
                peer,
                seconds[peer],
                *(seconds[name] for name in models),
            )
