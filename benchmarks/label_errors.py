"""How well `eyolox check -c` ranks planted label errors.

python -m benchmarks.label_errors plant bccd planted
eyolox train --data planted --out run
python -m benchmarks.label_errors score planted run/best_ckpt.pth
"""

import argparse
import json
from collections import Counter
from pathlib import Path

import numpy as np

import eyolox
from eyolox.data.dataset import Split
from eyolox.data.load import load_dataset
from eyolox.data.metrics.label_errors import KINDS
from eyolox.data.metrics.matching import compute_box_iou
from eyolox.data.writers import Box, CocoWriter

TRUTH_FILE = ".planted.json"


def plant_error(
    kind: str, boxes: list[Box], split: Split, size_wh: np.ndarray, rng: np.random.Generator
) -> None:
    """Change a random box, add one of its size where no label is, or remove it."""
    box = boxes[index := rng.integers(len(boxes))]
    corners = np.reshape(box.xyxy, (2, 2))
    box_wh = corners[1] - corners[0]
    if kind == "wrong_class":
        class_id = (box.class_id + rng.integers(1, len(split.classes))) % len(split.classes)
        boxes[index] = box._replace(class_id=int(class_id))
    elif kind == "missing_box":
        del boxes[index]
    elif kind == "misplaced_box":  # towards the center, by 25% to 40% of each side
        direction = np.where(corners.mean(0) < size_wh / 2, 1, -1)
        corners = (corners + direction * rng.uniform(0.25, 0.4, 2) * box_wh).clip(0, size_wh)
        boxes[index] = box._replace(xyxy=corners.ravel().tolist())
    else:
        origins = rng.random((100, 2)) * (size_wh - box_wh)
        candidates, labels = (
            np.hstack([origins, origins + box_wh]),
            np.array([b.xyxy for b in boxes]),
        )
        overlaps = compute_box_iou(candidates, labels, np.ones(len(boxes), bool)).sum(1)
        boxes.append(box._replace(xyxy=candidates[overlaps.argmin()].tolist()))


def write_planted_dataset(source: Path, target: Path, seed: int) -> None:
    """Plant one error in every tenth training image that has boxes."""

    def write_file(path: Path, content: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    dataset, rng, truth = load_dataset(source), np.random.default_rng(seed), dict[str, str]()
    target.mkdir()
    writer = CocoWriter(target, dataset.classes, write_file)
    for split in dataset.splits.values():
        for index, image in enumerate(split.images):
            boxes = [Box(row[:4], int(row[4])) for row in split.get_label_rows(index).tolist()]
            kind = KINDS[len(truth) % len(KINDS)]
            if is_planted := split.name == "train" and index % 10 == seed % 10 and boxes != []:
                plant_error(kind, boxes, split, np.array([image.width, image.height]), rng)
            path, size_hw = Path(image.path), (image.height, image.width)
            name = writer.add_image(split.name, path, path.read_bytes(), size_hw, boxes).name
            truth |= {name: kind} if is_planted else {}
    writer.close()
    (target / TRUTH_FILE).write_text(json.dumps(truth))


def count_found_errors(data: Path, checkpoint: Path) -> dict[str, tuple[int, int]]:
    """Return by kind the planted errors in the first fifth of the training images, and all."""
    truth = json.loads((data / TRUTH_FILE).read_text())
    rows = eyolox.find_label_errors(data, checkpoint)
    names = [*dict.fromkeys(Path(row["image"]).name for row in rows if row["split"] == "train")]
    first_names = names[: len(load_dataset(data).split("train")) // 5]
    found_counts = Counter(map(truth.get, first_names))
    return {kind: (found_counts[kind], count) for kind, count in Counter(truth.values()).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("plant", "score"))
    parser.add_argument("data", type=Path)
    parser.add_argument("path", type=Path, help="the directory to write, or the checkpoint")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.action == "plant":
        write_planted_dataset(args.data, args.path, args.seed)
        return
    for kind, (found_count, count) in count_found_errors(args.data, args.path).items():
        print(f"{kind}: {found_count} of {count}")


if __name__ == "__main__":
    main()
