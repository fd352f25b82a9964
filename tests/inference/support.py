"""Models and scenes for the tests of detection and export."""

import cv2
import numpy as np
import torch
from yolox.data.data_augment import preproc
from yolox.utils import postprocess

from eyolox.checkpoints.checkpoint import make_checkpoint_metadata
from eyolox.models import Architecture
from eyolox.upstream.checkpoints import write_checkpoint

COLOR_CLASSES = ("red", 'grün <"&> 緑')
RANDOM_MODEL_CLASSES = ("cat", "dog", "猫")
RANDOM_MODEL_SIZE = (96, 128)
SMALL_ARCHITECTURE = Architecture(width=0.125)
# Together, these contain every block. Tests that use them share three cached ONNX templates.
TEST_ARCHITECTURES = {
    "eyolox": SMALL_ARCHITECTURE,
    "depthwise_yolox": Architecture(
        width=0.125, depthwise=True, act="lrelu", cspsppf=False, neck="pafpn", head="yolox"
    ),
    "ablation": Architecture(
        width=0.125,
        cspd=False,
        exchange="expensive",
        ese=False,
        simasff=False,
        head="yolox",
        head_widths=(256, 256, 512),
    ),
}


def make_scene(size_hw, red=None, green=None):
    """Return a dark image with a red and a green rectangle (xyxy), for the color detector."""
    image = np.full((*size_hw, 3), 30, np.uint8)
    for box, color in ((red, (0, 0, 255)), (green, (0, 255, 0))):
        if box is not None:
            image[box[1] : box[3], box[0] : box[2]] = color
    return image


def make_blob_image(size_hw, seed=0):
    colors = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    return cv2.resize(colors, size_hw[::-1])


@torch.no_grad()
def build_random_network(architecture=SMALL_ARCHITECTURE, seed=0, class_count=3):
    """Return a random network in which every layer matters, and whose boxes overlap."""
    torch.manual_seed(seed)
    network = architecture.build(class_count).train()
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.fill_(0.3)  # at 1, a deep random network amplifies rounding errors
        elif isinstance(layer, torch.nn.Conv2d) and layer.bias is not None:
            layer.reset_parameters()
    network.head.training = False
    images = np.stack([make_blob_image(RANDOM_MODEL_SIZE, seed) for seed in range(8)])
    network.head(network.backbone(torch.from_numpy(images).permute(0, 3, 1, 2).float()))
    for layer in network.head.reg_preds:
        layer.bias[2:] = 1.0
    for layer in network.head.cls_preds:
        layer.bias.zero_()
    return network.eval()


def save_random_checkpoint(path, architecture=SMALL_ARCHITECTURE, seed=0, fingerprints=None):
    weights = build_random_network(architecture, seed).state_dict()
    metadata = make_checkpoint_metadata(
        architecture, RANDOM_MODEL_CLASSES, RANDOM_MODEL_SIZE, fingerprints
    )
    write_checkpoint({"model": weights, "eyolox": metadata}, [path])
    return path


@torch.no_grad()
def detect_with_upstream(network, image, conf, nms):
    """Return rows of xyxy, score and class from YOLOX's code. `image` must need no padding."""
    pixels, ratio = preproc(image, RANDOM_MODEL_SIZE)
    output = network(torch.from_numpy(pixels)[None])
    # EYOLOX clips before NMS.
    centers, half_sizes = output[..., :2], output[..., 2:4] / 2
    minima, maxima = (
        (centers - half_sizes).relu(),
        (centers + half_sizes).minimum(torch.tensor([128, 96])),
    )
    output[..., :4] = torch.cat([(minima + maxima) / 2, maxima - minima], 2)
    rows = postprocess(output, len(RANDOM_MODEL_CLASSES), conf, nms)[0].numpy()
    return np.column_stack([rows[:, :4] / ratio, rows[:, 4] * rows[:, 5], rows[:, 6]])


@torch.no_grad()
def assert_every_anchor_matches(actual_rows, network, image):
    """`actual_rows` must be detected at conf 0 and nms 1, in an image that needs no padding."""
    output = network(torch.from_numpy(image).permute(2, 0, 1)[None].float())[0].numpy()
    centers, half_sizes = output[:, :2], output[:, 2:4] / 2
    boxes = np.hstack([centers - half_sizes, centers + half_sizes]).clip(0, image.shape[1::-1] * 2)
    scores, class_ids = output[:, 4] * output[:, 5:].max(1), output[:, 5:].argmax(1)
    errors = abs(actual_rows[:, None] - np.column_stack([boxes, scores, class_ids]))
    box_matches = errors[..., :4].max(2) <= 0.02 + 1e-3 * half_sizes.max(1)
    assert (box_matches & (errors[..., 4:] <= [1e-4, 0]).all(2)).any(1).all()
    # Clipping makes some boxes identical, and their IoU may round to more than 1.
    assert len(actual_rows) >= len(np.unique(np.column_stack([boxes, class_ids]), axis=0))


def to_rows(detections):
    return np.column_stack([detections.xyxy, detections.confidence, detections.class_id])


def assert_same_rows(actual, expected):
    """Compare in any order, since scores may nearly tie."""
    assert len(actual) == len(expected) > 0
    tolerances = [0.02] * 4 + [1e-4, 0]
    assert (abs(actual[:, None] - expected[None]) <= tolerances).all(2).any(1).all()
