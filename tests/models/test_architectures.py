from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from yolox.exp import get_exp
from yolox.models import YOLOPAFPN, YOLOXHead
from yolox.utils import fuse_model

from eyolox.exp.loader import load_exp
from eyolox.models import ARCHITECTURES
from eyolox.models.fusion import fuse

EXPS = Path(__file__).parents[2] / "exps"
EXP_FILES = sorted(file for file in EXPS.rglob("*.py") if file.parent.name != "example")
WEAK_AUGMENTATION, STRONG_AUGMENTATION = ((0.5, 1.5), False), ((0.1, 2), True)


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_eyolox_s_modules_have_expected_parameter_counts():
    with torch.device("meta"):
        model = ARCHITECTURES["eyolox-s"].build(80)
    neck = model.backbone
    assert isinstance(neck, YOLOPAFPN)
    assert isinstance(model.head, YOLOXHead)
    modules = [neck.backbone, neck.backbone.dark5[1], *neck.enhance, *neck.asff, model.head]
    assert list(map(count_parameters, modules)) == [
        *(4_067_776, 512_000, 100_368, 399_392, 816_226, 267_394, 927_874, 6_964_863)
    ]


@pytest.mark.parametrize(
    ("size", "parameters"),
    {
        "nano": 1_252_573,
        "tiny": 7_641_913,
        "s": 13_543_893,
        "m": 33_265_357,
        "l": 64_180_037,
    }.items(),
)
def test_each_size_has_expected_parameter_count(size, parameters):
    with torch.device("meta"):
        assert (
            count_parameters(load_exp(EXPS / f"eyolox_{size}.py", None).get_model()) == parameters
        )


@pytest.mark.parametrize(
    ("row", "expected_parameter_millions", "augmentation"),
    [
        ("table1_2_no_panet", 6.13, WEAK_AUGMENTATION),
        ("table1_3_cspd", 6.95, WEAK_AUGMENTATION),
        ("table1_4_cspfsa", 18.34, WEAK_AUGMENTATION),
        ("table1_5_cspsppf", 18.20, WEAK_AUGMENTATION),
        ("table1_6_simasff", 15.10, WEAK_AUGMENTATION),
        ("table1_7_erdhead", 13.54, WEAK_AUGMENTATION),
        ("table2_a", 13.52, WEAK_AUGMENTATION),
        ("table2_b", 13.47, WEAK_AUGMENTATION),
        ("table2_a_ese", 13.54, WEAK_AUGMENTATION),
        ("table2_b_ese", 13.49, WEAK_AUGMENTATION),
        ("table3_a_ese_weak", 13.54, WEAK_AUGMENTATION),
        ("table3_b_ese_weak", 13.49, WEAK_AUGMENTATION),
        ("table3_a_ese_strong", 13.54, STRONG_AUGMENTATION),
        ("table3_b_ese_strong", 13.49, STRONG_AUGMENTATION),
        ("../eyolox_s", 13.54, STRONG_AUGMENTATION),
    ],
)
def test_ablation_exps_match_paper_size_and_recipe(row, expected_parameter_millions, augmentation):
    exp = load_exp(EXPS / "ablation" / f"{row}.py", None)
    with torch.device("meta"):
        assert round(count_parameters(exp.get_model()) / 1e6, 2) == expected_parameter_millions
    assert (exp.mosaic_scale, exp.enable_mixup) == augmentation
    assert (exp.random_size, exp.max_epoch, exp.pretrained) == ((14, 26), 300, "official")
    assert exp.exp_name == Path(row).name


@pytest.mark.parametrize("name", ["yolox-nano", "yolox-tiny", "yolox-s", "yolox-x"])
def test_yolox_exps_equal_upstream(name):
    actual, upstream = load_exp(None, name), get_exp(exp_name=name)
    assert vars(upstream).items() <= vars(actual).items()
    assert hasattr(actual, "random_size") == hasattr(upstream, "random_size")
    with torch.device("meta"):
        assert actual.get_architecture().matches_model(upstream.get_model(), 80)


def test_baseline_exps_match_paper_settings():
    coco = load_exp(EXPS / "ablation/table1_1_yolox_s.py", None)
    assert (coco.pretrained, coco.neck, hasattr(coco, "random_size")) == ("none", "pafpn", False)
    for file in (EXPS / "voc").glob("*.py"):
        voc = load_exp(file, None)
        assert (voc.pretrained, voc.max_epoch, voc.random_size) == ("official", 165, (14, 26))
        assert (voc.mosaic_scale, voc.enable_mixup) == STRONG_AUGMENTATION


def list_distinct_small_exps():
    exps = [load_exp(file, None, ["width", "0.25", "depth", "0.33"]) for file in EXP_FILES]
    return list(
        {exp.get_architecture(): pytest.param(exp, id=exp.exp_name) for exp in exps}.values()
    )


@pytest.mark.parametrize("exp", list_distinct_small_exps())
def test_every_variant_trains_all_its_parameters_and_fuses(exp):
    torch.manual_seed(0)
    exp.warmup_epochs, exp.basic_lr_per_img = 0, 1e-3
    model = exp.get_model()
    optimizer = exp.get_optimizer(2)
    optimized_parameters = [
        parameter for group in optimizer.param_groups for parameter in group["params"]
    ]
    assert sorted(map(id, optimized_parameters)) == sorted(map(id, model.parameters()))

    images = torch.rand(2, 3, 96, 128) * 255
    sides = torch.tensor([8.0, 16, 32]).repeat(2, 12)[..., None]  # some for each level to learn
    boxes = torch.cat([0 * sides, torch.rand(2, 36, 2) * 96, sides, sides], 2)
    for _ in range(2):
        optimizer.zero_grad()
        model(images, boxes)["total_loss"].backward()
        optimizer.step()
    # A key's bias shifts all of a query's scores alike, so its gradient is only rounding noise.
    unused_parameters = [
        n for n, p in model.named_parameters() if not p.grad.any() and "key.bias" not in n
    ]
    assert not unused_parameters

    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model(images, boxes)
    with torch.no_grad():
        expected = model.eval()(images)
        fused_model = fuse(deepcopy(model))
        assert expected.shape == (2, 12 * 16 + 6 * 8 + 3 * 4, 5 + exp.num_classes)
        assert not any(isinstance(module, nn.BatchNorm2d) for module in fused_model.modules())
        for fused_network in (fused_model, fuse_model(deepcopy(model))):
            torch.testing.assert_close(fused_network(images), expected, atol=0.02, rtol=0.01)


def test_modified_model_does_not_match_architecture():
    architecture = ARCHITECTURES["eyolox-nano"]
    model = architecture.build(3)
    assert architecture.matches_model(model, 3)
    assert not replace(architecture, act="relu").matches_model(model, 3)
    model.backbone.enhance[0] = nn.Sequential(model.backbone.enhance[0])
    assert not architecture.matches_model(model, 3)
