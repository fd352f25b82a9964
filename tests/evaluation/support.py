import numpy as np

from eyolox.data.dataset import ImageRecord, Split


def make_split(images, classes=("cat", "dog"), difficult=(), crowd=()):
    """Each image is a list of [x1, y1, x2, y2, class]. `difficult` and `crowd` are row indices."""
    rows = np.array([row for image in images for row in image], float).reshape(-1, 5)
    row_indices = np.arange(len(rows))
    return Split(
        "val",
        tuple(classes),
        tuple(range(1, len(classes) + 1)),
        tuple(ImageRecord(f"{i}.jpg", 1000, 1000, i + 1) for i in range(len(images))),
        np.cumsum([0, *map(len, images)]),
        rows[:, :4],
        rows[:, 4].astype(int),
        (rows[:, 2:4] - rows[:, :2]).prod(1),
        np.isin(row_indices, crowd),
        np.isin(row_indices, difficult),
    )


def make_perfect_predictions(split):
    detections = np.column_stack([split.boxes_xyxy, np.ones(len(split.class_ids)), split.class_ids])
    return [detections[split.get_box_slice(index)] for index in range(len(split))]


def make_random_case(seed, flag):
    """Return a split with `flag` set on some boxes, and noisy detections with distinct scores."""
    rng = np.random.default_rng(seed)
    images = []
    for box_count in rng.integers(1, 9, 6):
        corners = rng.integers(1, 300, (box_count, 2))
        end_corners = corners + rng.integers(8, 150, (box_count, 2))
        images.append(
            np.column_stack([corners, end_corners, rng.integers(0, 2, box_count)]).tolist()
        )
    split = make_split(images, **{flag: rng.integers(0, 20, 3)})
    predictions = []
    for exact_boxes in make_perfect_predictions(split):
        detections = exact_boxes[rng.integers(0, len(exact_boxes), rng.integers(0, 12))]
        detections[:, :4] += rng.uniform(-3.9, 3.9, (len(detections), 4))
        detections[:, 4] = rng.random(len(detections))
        detections[:, 5] = np.where(
            rng.random(len(detections)) < 0.2, 1 - detections[:, 5], detections[:, 5]
        )
        predictions.append(detections)
    return split, predictions
