"""The examples that use EYOLOX's blocks in other models."""

import torch

from examples import fcos
from eyolox.checkpoints.model_loader import restore_model
from eyolox.data.load import load_dataset
from eyolox.exp.loader import load_exp
from eyolox.models import CSPD
from tests.training.support import CHECKOUT, train_small_model


def test_block_is_added_to_trained_yolox(shapes, tmp_path):
    exp = CHECKOUT / "exps/example/yolox_with_cspd.py"
    baseline_run = train_small_model(shapes, tmp_path / "plain", "yolox-s", epochs=1)
    run = train_small_model(shapes, tmp_path / "run", exp, checkpoint=baseline_run.best, epochs=2)
    model = restore_model(run.latest, load_exp(exp, None, ["width", "0.125"]))
    added_block = model.network.backbone.backbone.dark5[-1]
    assert isinstance(added_block, CSPD)
    assert added_block.merge.bn.bias.any()


def test_neck_learns_inside_fcos(shapes):
    torch.manual_seed(0)
    split = load_dataset(shapes).split("val")
    model = fcos.build_model(3, size=64, pretrained=False)
    assert fcos.compute_ap50(model, split) < 0.1
    list(fcos.train_model(model, split, steps=60))
    assert fcos.compute_ap50(model, split) > 0.5
