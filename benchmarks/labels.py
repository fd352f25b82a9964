"""Time and peak memory of loading labels the size of COCO train, against YOLOX's COCODataset.

Each loader runs in a separate process. Its imports count towards memory, but not towards time.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

COCO_IMAGE_COUNT, COCO_BOX_COUNT, COCO_CLASS_COUNT = 118_000, 860_000, 80
HEIGHT, WIDTH = 480, 640


def generate_dataset(root: Path, image_count: int, polygon_points: int) -> None:
    """COCO's layout. The images are links to a few blank files, which keeps the disk use small."""
    rng = np.random.default_rng(0)
    (root / "annotations").mkdir()
    (root / "train2017").mkdir()
    blank_jpeg = cv2.imencode(".jpg", np.zeros((HEIGHT, WIDTH, 3), np.uint8))[1].tobytes()
    images = []
    for index in range(image_count):
        path = root / "train2017" / f"{index:012}.jpg"
        if index % 100 == 0:
            original_path = path
            path.write_bytes(blank_jpeg)
        else:
            os.link(original_path, path)
        images.append({"id": index, "file_name": path.name, "height": HEIGHT, "width": WIDTH})
    categories = [{"id": id_, "name": f"class {id_}"} for id_ in range(1, COCO_CLASS_COUNT + 1)]

    box_count = round(image_count * COCO_BOX_COUNT / COCO_IMAGE_COUNT)
    boxes = rng.uniform(2, 230, (box_count, 4)).round(2).tolist()
    image_ids = rng.integers(image_count, size=box_count).tolist()
    polygon = rng.uniform(0, HEIGHT, 2 * polygon_points).round(2).tolist()
    mask = json.dumps([polygon] if polygon else [], separators=(",", ":"))
    with (root / "annotations" / "instances_train2017.json").open("w") as file:
        file.write(json.dumps({"images": images, "categories": categories})[:-1])
        file.write(', "annotations": [')
        for index, (box, image_id) in enumerate(zip(boxes, image_ids, strict=True)):
            file.write(
                f'{"," if index else ""}{{"segmentation":{mask},"area":{box[2] * box[3]},'
                f'"iscrowd":0,"image_id":{image_id},"bbox":{box},'
                f'"category_id":{1 + index % COCO_CLASS_COUNT},"id":{index + 1}}}'
            )
        file.write("]}")


def measure_loader(root: Path, yolox: Path | None) -> None:
    if yolox is None:
        from eyolox.data.load import load_dataset as load
    else:
        sys.path.insert(0, str(yolox))
        from yolox.data import COCODataset as load  # type: ignore[no-redef]
    start_time = time.perf_counter()
    load(str(root))
    seconds = time.perf_counter() - start_time
    # getrusage would report the parent's peak, which survives fork and exec.
    peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    loader = "yolox" if yolox else "eyolox"
    print(f"{loader:<8}{seconds:7.2f} s {int(peak_kib) / 1024:7.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=COCO_IMAGE_COUNT)
    parser.add_argument("--polygon-points", type=int, default=24, help="in each box's mask")
    # The bundled YOLOX is no baseline: it is patched to read labels through our loader.
    parser.add_argument("--yolox", type=Path, help="an unpacked yolox-0.3.0.tar.gz to compare with")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.yolox and not (args.yolox / "yolox" / "data").is_dir():
        parser.error(f"{args.yolox} holds no yolox package")
    if args.measure:
        measure_loader(args.measure, args.yolox)
        return
    with tempfile.TemporaryDirectory() as root:
        generate_dataset(Path(root), args.images, args.polygon_points)
        for flags in [[], ["--yolox", args.yolox]] if args.yolox else [[]]:
            command = [sys.executable, __file__, "--measure", root, *flags]
            print(subprocess.check_output(command, text=True).splitlines()[-1])


if __name__ == "__main__":
    main()
