import os

import numpy as np
import pytest
import torch

from eyolox import EyoloxError
from eyolox.checkpoints.checkpoint import make_checkpoint_metadata, read_checkpoint
from eyolox.checkpoints.model_loader import restore_model
from eyolox.errors import CheckpointError
from eyolox.exp.loader import load_exp
from eyolox.inference.legacy import apply_legacy_preprocessing
from eyolox.models import ARCHITECTURES, Architecture
from eyolox.upstream.checkpoints import write_checkpoint

ARCHITECTURE = Architecture(width=0.125, exchange="expensive")


def save_checkpoint(path, architecture=ARCHITECTURE, classes=("cat", "dog"), **overrides):
    model = architecture.build(len(classes))
    metadata = make_checkpoint_metadata(architecture, classes, (96, 64)) | overrides
    write_checkpoint({"model": model.state_dict(), "eyolox": metadata}, [path])
    return model.eval()


def test_checkpoint_restores_its_model_without_an_exp(tmp_path):
    model, images = save_checkpoint(tmp_path / "a.pth"), torch.rand(1, 3, 96, 64)
    loaded_model = restore_model(tmp_path / "a.pth")
    assert (loaded_model.class_names, loaded_model.input_size) == (("cat", "dog"), (96, 64))
    assert torch.equal(loaded_model.network(images), model(images))


def test_yolox_checkpoint_infers_its_model_and_coco_classes(tmp_path):
    state = ARCHITECTURES["yolox-nano"].build(80).state_dict()
    ddp_state_dict = {f"module.{key}": value for key, value in state.items()}
    torch.save({"model": ddp_state_dict, "best_ap": np.float64(0.3)}, tmp_path / "a.pth")
    assert read_checkpoint(tmp_path / "a.pth").entries["best_ap"] == 0.3
    with pytest.raises(EyoloxError, match="another model"):
        restore_model(tmp_path / "a.pth", "eyolox-nano")
    model = restore_model(tmp_path / "a.pth")
    assert (model.class_names[2], model.input_size) == ("car", (416, 416))


@pytest.mark.parametrize(("is_legacy", "max_level"), [(False, 255), (False, 8), (True, 255)])
def test_weights_for_normalized_rgb_are_converted(tmp_path, log, is_legacy, max_level):
    torch.manual_seed(0)
    network = ARCHITECTURES["yolox-nano"].build(1)
    images = torch.nn.functional.interpolate(
        torch.rand(4, 3, 4, 4) * max_level, 64, mode="bilinear"
    )
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    inputs = (images.flip(1) / 255 - mean) / std if is_legacy else images
    stem = network.backbone.backbone.stem.train()
    stem.conv.bn.momentum = None
    stem(inputs)
    torch.save({"model": network.state_dict()}, path := tmp_path / "a.pth")
    actual = restore_model(path).network.backbone.backbone.stem(images)
    interior = np.s_[..., 1:-1, 1:-1]
    torch.testing.assert_close(actual[interior], stem.eval()(inputs)[interior], atol=1e-3, rtol=0)
    assert any("before YOLOX 0.1.1" in line for line in log) == is_legacy
    exp = apply_legacy_preprocessing(load_exp(None, "yolox-nano"))
    torch.testing.assert_close(restore_model(path, exp).network.state_dict(), network.state_dict())


def test_upstream_checkpoint_with_numpy_scalar_loads(shared_directory):
    assert (
        read_checkpoint(shared_directory / "cases/numpy_best_ap/latest_ckpt.pth").entries["best_ap"]
        == 0.3
    )


def test_model_name_conflicting_with_the_checkpoint_is_rejected(tmp_path):
    save_checkpoint(tmp_path / "a.pth", Architecture(0.33, 0.25, depthwise=True, act="relu"))
    with pytest.raises(CheckpointError, match="other settings"):
        restore_model(tmp_path / "a.pth", "eyolox-nano")


def test_finetuning_copies_class_weights_by_name(tmp_path):
    source, target = save_checkpoint(tmp_path / "a.pth"), ARCHITECTURE.build(3)
    initial_weight = target.head.cls_preds[1].weight.clone()
    read_checkpoint(tmp_path / "a.pth").load_for_finetuning(target, ("dog", "fox", "cat"))
    source_weight = source.head.cls_preds[1].weight
    assert torch.equal(
        target.head.cls_preds[1].weight,
        torch.stack([source_weight[1], initial_weight[1], source_weight[0]]),
    )
    assert torch.equal(target.head.reg_preds[1].weight, source.head.reg_preds[1].weight)


@pytest.mark.parametrize(
    "other_architecture",
    [
        Architecture(width=0.25),
        Architecture(depth=1.0, width=0.125, exchange="expensive"),
        Architecture(width=0.125, neck="pafpn", head="yolox", cspsppf=False),
    ],
)
def test_finetuning_from_another_architecture_is_rejected(tmp_path, other_architecture):
    save_checkpoint(tmp_path / "a.pth", other_architecture)
    with pytest.raises(EyoloxError, match="another model"):
        read_checkpoint(tmp_path / "a.pth").load_for_finetuning(ARCHITECTURE.build(2))


def test_invalid_file_error_states_the_reason(tmp_path):
    class PicklePayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_checkpoint(tmp_path / "newer.pth", version=99)
    (tmp_path / "truncated.pth").write_bytes((tmp_path / "newer.pth").read_bytes()[:5000])
    contents = bytearray((tmp_path / "newer.pth").read_bytes())
    contents[len(contents) // 2 : len(contents) // 2 + 4000] = bytes(4000)
    (tmp_path / "zeroed.pth").write_bytes(contents)
    torch.save({"model": PicklePayload()}, tmp_path / "code.pth")
    torch.save([1, 2], tmp_path / "list.pth")
    messages = {
        "newer": "Upgrade",
        "truncated": "truncated",
        "code": "was not run",
        "list": "no weights",
    }
    for name, message in {**messages, "zeroed": "damaged", "missing": "no checkpoint at"}.items():
        with pytest.raises(EyoloxError, match=message):
            read_checkpoint(tmp_path / f"{name}.pth")
    assert not (tmp_path / "ran").exists()
