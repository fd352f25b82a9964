"""Generated images with the spectrum of a photo, their augmentations, and datasets of them."""

import hashlib

import cv2
import numpy as np

from eyolox.data.hold_out import ensure_validation
from eyolox.data.load import load_dataset


def make_scene(seed, size_hw=(120, 160)):
    rng = np.random.default_rng(seed)
    octaves = [
        cv2.resize(rng.normal(size=(size_hw[0] // n, size_hw[1] // n, 3)), size_hw[::-1])
        for n in (40, 20, 10, 5)
    ]
    return (128 + 25 * sum(octaves)).clip(0, 255).astype(np.uint8)


def rotate_image(image, degrees):
    height, width = image.shape[:2]
    warp = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)
    return cv2.warpAffine(image, warp, (width, height))


AUGMENTATIONS = {
    "resized": lambda image: cv2.resize(image, (100, 100)),
    "recompressed": lambda image: cv2.imdecode(cv2.imencode(".jpg", image, [1, 20])[1], 1),
    "brightened": lambda image: cv2.convertScaleAbs(image, alpha=1.2, beta=20),
    "darkened": lambda image: image // 2,
    "mirrored": lambda image: image[:, ::-1],
    "turned": np.rot90,
    "cropped": lambda image: image[12:, :-20],
    "rotated": lambda image: rotate_image(image, 12),
}


def write_images(directory, images, class_ids=None, salt=""):
    """Write a YOLO dataset whose file names reveal nothing. Return the paths, in order."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for index, image in enumerate(images):
        path = directory / f"{hashlib.sha256(f'{salt}{index}'.encode()).hexdigest()[:8]}.jpg"
        cv2.imwrite(str(path), np.ascontiguousarray(image))
        path.with_suffix(".txt").write_text(f"{class_ids[index] if class_ids else 0} .5 .5 .3 .3")
        paths.append(str(path))
    return paths


def split_dataset(root, fingerprints=None):
    dataset = ensure_validation(load_dataset(root), fingerprints)
    return dataset.split("train"), dataset.split("val")
