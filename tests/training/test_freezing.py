"""The backbone's early stages freeze in turn, where a whole trained detector is fine-tuned."""

from itertools import pairwise

import pytest
import torch

import eyolox
from eyolox.checkpoints.checkpoint import read_checkpoint
from eyolox.errors import OptionError
from eyolox.models import Architecture
from eyolox.training import stage_freezer
from eyolox.training.fast.model import FastModel
from tests.inference.support import build_random_network
from tests.training.fast.test_fast import make_random_labels
from tests.training.support import assert_same_weights, plan_run, save_yolox, train_small_model

STAGES = "stem", "dark2", "dark3", "dark4", "dark5"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return str(save_yolox(tmp_path_factory.mktemp("weights") / "yolox.pth"))


def list_changed_stages(a, b, suffix):
    keys = [key for key in a if key.endswith(suffix) and key.startswith("backbone.backbone.")]
    names = {key.split(".")[2] for key in keys if not torch.equal(a[key], b[key])}
    return tuple(name for name in STAGES if name in names)


def test_stages_freeze_in_turn_and_the_run_resumes_exactly(shapes, weights, tmp_path, monkeypatch):
    monkeypatch.setattr(stage_freezer, "CALIBRATION_STEP_COUNT", 3)
    states = [read_checkpoint(weights).weights]

    def record_state(epoch):
        entries = read_checkpoint(epoch.folder / "latest_ckpt.pth").entries
        states.append(entries["resume"]["raw_model"])

    options = {"pretrained": weights, "epochs": 5, "batch_size": 6}
    options["overrides"] = {"freeze_fractions": (0, 0.4, 0.8), "eval_interval": 5}
    run = train_small_model(shapes, tmp_path / "a", "yolox-s", callbacks=[record_state], **options)
    for suffix, first_stage_indices in (("weight", (2, 2, 3, 3, 4)), ("var", (0, 0, 2, 2, 3))):
        changes = [list_changed_stages(*pair, suffix) for pair in pairwise(states)]
        assert changes == [STAGES[index:] for index in first_stage_indices]

    callbacks = [lambda epoch: epoch.number == 3]  # while dark3's statistics are measured
    train_small_model(shapes, tmp_path / "b", "yolox-s", callbacks=callbacks, **options)
    assert_same_weights(eyolox.train(out=tmp_path / "b", resume=True).latest, run.latest)


def test_recipe_freezes_only_a_whole_trained_detector(shapes, weights):
    def get_fractions(model="yolox-s", **options):
        options = {"pretrained": weights, "overrides": {"width": 0.125}, **options}
        return plan_run(data=shapes, model=model, **options)[1].freeze_fractions

    assert get_fractions() == get_fractions(pretrained=None, checkpoint=weights) == (0, 0.5, 0.7)
    for options in (
        {"pretrained": "none"},
        {"backbone_only": True},
        {"freeze_backbone": True},
        {"model": "eyolox-s"},
        {"recipe": "paper"},
        {"devices": 2, "device": "cpu"},
        {"overrides": {"width": 0.125, "freeze_fractions": ()}},
    ):
        assert get_fractions(**options) == (), options
    with pytest.raises(OptionError, match="needs trained weights"):
        get_fractions(pretrained="none", overrides={"freeze_fractions": (0,)})
    with pytest.raises(OptionError, match="ascending"):
        get_fractions(overrides={"width": 0.125, "freeze_fractions": (0.5, 0)})


def test_folded_stage_gives_the_same_loss_and_leaves_the_network_unchanged():
    network = build_random_network(Architecture(width=0.125, depthwise=True)).train()
    stage = network.backbone.backbone.dark2.eval().requires_grad_(False)
    model, keys = FastModel(network, torch.float32), network.state_dict().keys()
    batch = 255 * torch.rand(2, 3, 64, 64), make_random_labels([3, 5], 3, (64, 64))
    expected_loss = model(*batch)["total_loss"]
    model.fuse_frozen_stage(stage)
    stage[0].register_forward_hook(lambda *_: pytest.fail("The unfolded stage ran"))
    torch.testing.assert_close(model(*batch)["total_loss"], expected_loss, rtol=1e-3, atol=0)
    assert network.state_dict().keys() == keys and "forward" not in vars(stage)
