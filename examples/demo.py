"""Train a small EYOLOX on generated shapes, evaluate it on new images, and draw its detections."""

from pathlib import Path

import eyolox
from examples.shapes import write_shapes
from eyolox.evaluation.visualization import make_prediction_grid
from eyolox.imaging.images import write_image

OUTPUT_DIRECTORY = Path("YOLOX_outputs/demo")


def main() -> None:
    data = write_shapes(OUTPUT_DIRECTORY / "shapes", {"train": 400, "val": 32, "test": 100})
    run = eyolox.train(
        data,
        "eyolox-nano",
        pretrained="none",
        size=128,
        epochs=12,
        seed=0,
        out=OUTPUT_DIRECTORY / "run",
    )
    report = eyolox.evaluate(run.best, data, split="test")
    image_path = run.folder / "detections.jpg"
    write_image(image_path, make_prediction_grid(report.split, report.predictions, count=9))
    print(f"AP50 {report['AP50']:.3f} on {report['images']} images that it didn't train on")
    print(f"Its detections: {image_path}")


if __name__ == "__main__":
    main()
