"""From files to results: what `eyolox predict` runs, against the loops of upstream's demo."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from types import SimpleNamespace

import cv2
import numpy as np

from benchmarks.detection import MODELS, UPSTREAM_DEMO_LABEL
from benchmarks.synthetic_images import make_photo
from benchmarks.timing import BenchmarkRow, Task, measure_median_seconds

PHOTO_COUNT, PHOTO_HW = 12, (3000, 4000)
SMALL_PHOTO_COUNT, SMALL_PHOTO_HW = 32, (480, 640)
FRAME_COUNT, FRAME_HW = 24, (720, 1280)


def write_photos(directory: Path, count: int, size_hw: tuple[int, int]) -> Path:
    directory.mkdir()
    background_image = make_photo(size_hw)  # the random models find a typical box count in it
    for index in range(count):
        cv2.imwrite(str(directory / f"{index}.jpg"), background_image)
    return directory


def write_video(path: Path) -> Path:
    """Write a video that pans slowly across one image."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 30, FRAME_HW[::-1])
    background_image = make_photo(FRAME_HW)
    for index in range(FRAME_COUNT):
        writer.write(np.roll(background_image, 2 * index, axis=1))
    writer.release()
    return path


def create_prediction_task(checkpoint: Path, source: Path, should_annotate: bool) -> Task:
    from eyolox import Detector
    from eyolox.prediction.runner import run_prediction
    from eyolox.prediction.writers import AnnotatedImageWriter, JsonLinesWriter
    from eyolox.sources.discovery import find_sources

    detector = Detector(checkpoint)

    def run_task() -> None:
        output_directory = Path(mkdtemp(dir=source.parent))
        writers = [
            JsonLinesWriter(output_directory / "detections.jsonl"),
            *[AnnotatedImageWriter(output_directory)] * should_annotate,
        ]
        run_prediction(find_sources(source), detector, writers, output_directory)

    run_task()
    detector.engine.wait_for_compilation()
    return run_task


def create_sequential_task(checkpoint: Path, image_directory: Path) -> Task:
    from eyolox import Detector

    detector = Detector(checkpoint)

    def run_task() -> None:
        for path in image_directory.iterdir():
            detector(path)

    run_task()
    detector.engine.wait_for_compilation()
    return run_task


def create_upstream_task(
    checkpoint: Path, source: Path, should_annotate: bool, on_gpu: bool
) -> Task:
    """Without `should_annotate`, upstream's drawing is disabled, and it writes no files."""
    from benchmarks.models import load_upstream_demo

    demo_globals, predictor = load_upstream_demo(checkpoint, on_gpu)
    output_directory, start_time = mkdtemp(dir=source.parent), time.localtime()
    if not should_annotate:
        predictor.visual = cv2.namedWindow = cv2.imshow = lambda *_: None
    if source.is_dir():
        return partial(
            demo_globals["image_demo"],
            predictor,
            output_directory,
            str(source),
            start_time,
            should_annotate,
        )
    args = SimpleNamespace(demo="video", path=str(source), save_result=should_annotate)
    return partial(demo_globals["imageflow_demo"], predictor, output_directory, start_time, args)


def measure_rows(directory: Path, on_gpu: bool, round_count: int) -> Iterator[BenchmarkRow]:
    from benchmarks.models import save_random_checkpoint

    models = {name: save_random_checkpoint(name.lower(), directory) for name in MODELS}
    large_photos = write_photos(directory / "photos", PHOTO_COUNT, PHOTO_HW)
    for title, source, image_count in (
        ("12-megapixel JPEGs", large_photos, PHOTO_COUNT),
        ("720p video", write_video(directory / "video.mp4"), FRAME_COUNT),
    ):
        for output_name, should_annotate in (("boxes", False), ("drawn files", True)):
            peer_task = partial(
                create_upstream_task, models["YOLOX-s"], source, should_annotate, on_gpu
            )
            tasks = {"peer": peer_task}
            for name, path in models.items():
                tasks[name] = partial(create_prediction_task, path, source, should_annotate)
            medians = measure_median_seconds(tasks, -(-round_count // 2))
            seconds = (median / image_count for median in medians.values())
            peer_name = UPSTREAM_DEMO_LABEL + " with --fp16" * on_gpu
            yield BenchmarkRow(f"{title} to {output_name}", peer_name, *seconds)
    image_count = SMALL_PHOTO_COUNT * (8 if on_gpu else 1)
    image_directory = write_photos(directory / "small", image_count, SMALL_PHOTO_HW)
    tasks = {"peer": partial(create_sequential_task, models["EYOLOX-s"], image_directory)}
    tasks["ours"] = partial(create_prediction_task, models["EYOLOX-s"], image_directory, False)
    seconds = (
        median / image_count for median in measure_median_seconds(tasks, round_count).values()
    )
    yield BenchmarkRow(
        "A directory of 640×480 JPEGs to boxes", "`Detector`, called on each", *seconds
    )
