"""Random substitutes for trained models, and upstream's demo to run them."""

import runpy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cv2
import torch
from loguru import logger

from benchmarks.synthetic_images import make_photo
from eyolox import upstream

upstream.activate()

from yolox.data.data_augment import preproc  # noqa: E402

from eyolox.checkpoints.checkpoint import make_checkpoint_metadata  # noqa: E402
from eyolox.checkpoints.model_loader import restore_model  # noqa: E402
from eyolox.exporters.verify import make_probe_images  # noqa: E402
from eyolox.inference.engines.protocol import Thresholds  # noqa: E402
from eyolox.models import architecture_named  # noqa: E402
from eyolox.models.architecture import get_default_input_size  # noqa: E402
from eyolox.upstream.checkpoints import write_checkpoint  # noqa: E402

SIZE, CLASS_COUNT = (640, 640), 80
CONF, NMS = Thresholds.conf, Thresholds.nms
CANDIDATE_COUNT = 150  # anchors above CONF: some 15 objects, each seen by 10 anchors
SHAPES_HW = (960, 1280), (1280, 1280), (720, 1280)


@torch.no_grad()
def build_random_network(name: str) -> Any:
    """Return a random network, calibrated to output enough candidates to exercise NMS."""
    torch.manual_seed(0)
    network: Any = architecture_named(name).build(CLASS_COUNT).eval()
    size = get_default_input_size(name)
    images = torch.stack([torch.from_numpy(preproc(make_photo(hw), size)[0]) for hw in SHAPES_HW])
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1.0  # takes these images' statistics
            layer.weight.fill_(0.3)  # at 1, a deep random network amplifies rounding errors
        elif isinstance(layer, torch.nn.Conv2d) and not layer.weight.any():
            layer.reset_parameters()  # an engine may skip a layer of zeros
    stem = network.backbone.backbone.stem.conv.conv.weight.view(-1, 4, 3, 9)
    stem[:] = stem.mean((1, 3), keepdim=True)  # a blur, so noise cannot affect the count
    # The probe images keep activations in range during an export's verification.
    network(torch.cat([images, torch.from_numpy(make_probe_images(1, *size)).permute(0, 3, 1, 2)]))
    for class_layer, box_layer in zip(network.head.cls_preds, network.head.reg_preds, strict=True):
        class_layer.bias.fill_(4.0)
        box_layer.bias[2:] = 2.0
    logits = network.eval()(images)[..., 4].logit()
    logit_threshold = logits.flatten().topk(CANDIDATE_COUNT * len(images)).values[-1]
    for objectness in network.head.obj_preds:
        objectness.bias += torch.tensor(CONF).logit() - logit_threshold
    return network


def save_random_checkpoint(name: str, directory: Path) -> Path:
    if not (path := directory / f"{name}.pth").exists():
        metadata = make_checkpoint_metadata(
            architecture_named(name), None, get_default_input_size(name)
        )
        write_checkpoint(
            {"model": build_random_network(name).state_dict(), "eyolox": metadata}, [path]
        )
    return path


def load_upstream_demo(checkpoint: Path, on_gpu: bool = False) -> tuple[dict[str, Any], Any]:
    """Return the namespace of upstream's `tools/demo.py` and a `Predictor`, in fp16 on a GPU."""
    logger.remove()
    cv2.waitKey = lambda delay=0: -1  # it would wait for a key after each image
    demo = runpy.run_path(str(upstream.ROOT / "tools" / "demo.py"))
    loaded_model = restore_model(checkpoint, None)
    network, size = loaded_model.network.eval(), loaded_model.input_size
    exp = SimpleNamespace(num_classes=CLASS_COUNT, test_conf=CONF, nmsthre=NMS, test_size=size)
    options = {"device": "gpu", "fp16": True} if on_gpu else {}
    return demo, demo["Predictor"](network.cuda().half() if on_gpu else network, exp, **options)
