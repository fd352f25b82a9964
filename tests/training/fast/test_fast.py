"""The fast path selects upstream's anchors and computes upstream's losses."""

from copy import deepcopy
from dataclasses import replace
from functools import wraps

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from yolox.models import YOLOX, YOLOXHead, yolo_head

from eyolox.models import ARCHITECTURES, Architecture
from eyolox.training.fast import attention, simota
from eyolox.training.fast.cuda_graph import WARM_UP_STEP_COUNT, GraphedPass
from eyolox.training.fast.loss import get_anchors
from eyolox.training.fast.model import FastModel, supports_fast
from eyolox.upstream.exp_file import load_exp_file
from tests.training.support import CHECKOUT

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def make_random_labels(counts, class_count, size_hw):
    labels, extent = torch.zeros(len(counts), max(*counts, 1), 5), torch.tensor(size_hw[::-1])
    for rows, count in zip(labels, counts, strict=True):
        rows[:count, 0] = torch.randint(class_count, (count,))
        rows[:count, 1:3] = torch.rand(count, 2) * extent
        rows[:count, 3:] = 2 + torch.rand(count, 1) ** 2 * (0.3 + torch.rand(count, 2)) * extent
    return labels


@given(
    seed=st.integers(0, 10**6),
    counts=st.lists(st.integers(0, 30), min_size=1, max_size=3),
    class_count=st.sampled_from([1, 3, 80]),
    cells=st.tuples(st.integers(1, 5), st.integers(1, 5)),
)
def test_batched_simota_matches_upstream(seed, counts, class_count, cells):
    torch.manual_seed(seed)
    shapes = tuple((cells[0] * factor, cells[1] * factor) for factor in (4, 2, 1))
    anchors = get_anchors(shapes, (8, 16, 32), torch.device("cpu"))
    labels = make_random_labels(counts, class_count, (32 * cells[0], 32 * cells[1]))
    outputs = torch.randn(len(counts), len(anchors.cells), 5 + class_count)
    boxes = (
        torch.cat([outputs[..., :2] + anchors.cells, (outputs[..., 2:4] + 1).exp()], 2)
        * anchors.strides
    )
    assignment = simota.assign_anchors(boxes, outputs[..., 4:], labels, anchors)

    head, costs = YOLOXHead(class_count, in_channels=[]), []
    match_anchors = head.dynamic_k_matching
    head.dynamic_k_matching = lambda cost, *args: costs.append(cost) or match_anchors(cost, *args)
    for image, count in enumerate(counts):
        if count == 0:
            assert not assignment.is_positive[image].any()
            continue
        rows = labels[image, :count]
        _, positive, iou, box, _ = head.get_assignments(
            *(image, count, len(anchors.cells), rows[:, 1:], rows[:, 0], boxes[image]),
            *(
                anchors.strides.T,
                *anchors.cells.T[:, None],
                outputs[..., 5:],
                None,
                outputs[..., 4:5],
            ),
            *(None, None),
        )
        expected = torch.full_like(assignment.box_index[image], -1).masked_scatter(positive, box)
        actual = torch.where(assignment.is_positive[image], assignment.box_index[image], -1)
        if torch.equal(actual, expected):
            torch.testing.assert_close(assignment.iou[image, positive], iou)
        else:  # only where costs tie: beside 100,000, a float32 resolves 1/128
            gaps_by_box = costs[-1].sort(1).values[:, :11].diff(dim=1)
            gaps_by_anchor = costs[-1].sort(0).values[:2].diff(dim=0)
            tie_count = (gaps_by_box < 0.01).sum() + (gaps_by_anchor < 0.01).sum()
            assert (actual != expected).sum() <= min(2 * tie_count, 4)


def test_simota_is_invariant_to_chunking_and_out_of_image_boxes(monkeypatch):
    torch.manual_seed(0)
    anchors = get_anchors(((8, 8), (4, 4), (2, 2)), (8, 16, 32), torch.device("cpu"))
    labels = make_random_labels([5, 0, 9], 3, (64, 64))
    boxes, logits = torch.rand(3, 84, 4) * 64, torch.randn(3, 84, 4)
    expected = simota.assign_anchors(boxes, logits, labels, anchors)
    monkeypatch.setattr(simota, "MAX_PAIRS_PER_CHUNK", 1)
    labels[0, 5] = labels[1, 0] = torch.tensor([1.0, 900, 900, 20, 20])
    torch.testing.assert_close(simota.assign_anchors(boxes, logits, labels, anchors), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("counts", [[4, 0, 9], [0, 0]])
@pytest.mark.parametrize("architecture", [{}, {"neck": "pafpn", "head": "yolox"}])
def test_fast_losses_and_gradients_match_upstream(architecture, counts, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    reference_network = Architecture(width=0.125, **architecture).build(3).to(device)
    reference_network.head.use_l1 = True
    fast = FastModel(deepcopy(reference_network), torch.float32)
    images = torch.rand(len(counts), 3, 96, 128, device=device) * 255
    labels = make_random_labels(counts, 3, (96, 128))
    labels[..., 3:] += 16 * (labels[..., 3:] > 0)  # so that each holds anchors, and none tie
    outputs = [model(images, labels.to(device)) for model in (reference_network, fast)]
    for name, value in outputs[0].items():
        assert outputs[1][name].item() == pytest.approx(torch.as_tensor(value).item(), rel=1e-3)
    gradients = []
    for model, output in zip((reference_network, fast), outputs, strict=True):
        output["total_loss"].backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
    assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[0].norm()


@pytest.mark.parametrize("device", DEVICES)
def test_boxes_stay_exact_in_bf16(device):
    """Where bf16 rounds coordinates by 2 px, a perfect prediction still has no box loss."""
    model = Architecture(width=0.125).build(1).to(device)
    for level, layer in enumerate(model.head.reg_preds):
        torch.nn.init.zeros_(layer.weight)
        layer.bias.data = torch.tensor([0.375, 0.375, 0, 0], device=device) * (level == 0)
    labels = torch.tensor([[[0.0, 603, 11, 8, 8]]], device=device)
    losses = FastModel(model, torch.bfloat16)(torch.rand(1, 3, 64, 640, device=device), labels)
    assert losses["iou_loss"].item() == pytest.approx(0, abs=1e-5)


def test_only_depthwise_blocks_run_in_fp32():
    network, dtypes = Architecture(width=0.125, depthwise=True).build(1), {}
    for name, layer in network.named_modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(lambda _, x, y, name=name: dtypes.update({name: y.dtype}))
    FastModel(network, torch.bfloat16)(torch.rand(2, 3, 64, 64), torch.zeros(2, 1, 5))
    for name, dtype in dtypes.items():
        is_depthwise = ".dconv." in name or ".pconv." in name
        assert dtype == (torch.float32 if is_depthwise else torch.bfloat16), name
    assert len(set(dtypes.values())) == 2
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.cuda
def test_fast_step_does_not_synchronize_with_the_gpu():
    model = FastModel(Architecture(width=0.125).build(3).cuda(), torch.bfloat16)
    model.head.use_l1 = True
    batch = torch.rand(2, 3, 64, 64).cuda(), make_random_labels([3, 5], 3, (64, 64)).cuda()
    model(*batch)  # caches the anchors of this size
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = model(*batch)["total_loss"]
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("pixel_count", [3, 10, 37])
def test_blockwise_attention_matches_reference_values_and_gradients(pixel_count, monkeypatch):
    monkeypatch.setattr(attention, "MAX_SCORES_PER_BLOCK", 200)
    torch.manual_seed(0)
    inputs = [torch.randn(2, 4, pixel_count, width, requires_grad=True) for width in (2, 2, 16)]
    weights = torch.randn(2, 4, pixel_count, 16)
    results = [
        (output, torch.autograd.grad((output * weights).sum(), inputs))
        for output in (
            attention.attend_blockwise(*inputs, scale=0.7),
            torch.nn.functional.scaled_dot_product_attention(*inputs, scale=0.7),
        )
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_standard_models_support_fast(name):
    assert supports_fast(replace(ARCHITECTURES[name], width=0.125, depth=0.33).build(3))


@pytest.mark.parametrize("path", sorted(CHECKOUT.glob("exps/**/*.py")), ids=lambda path: path.stem)
def test_bundled_exps_support_fast(path):
    exp = load_exp_file(path)
    exp.width, exp.depth, exp.num_classes, exp.pretrained = 0.125, 0.33, 3, "none"
    assert supports_fast(exp.get_model())


@pytest.fixture
def network():
    network = YOLOX(torch.nn.Identity(), YOLOXHead(3, 0.125))
    assert supports_fast(network)
    return network


LOSS_ATTRIBUTES = ["head.iou_loss", "head.bcewithlog_loss", "head.l1_loss"]
BYPASSED_MODULES = ["", "head", *LOSS_ATTRIBUTES]
BYPASSED_METHODS = [
    *((path, "forward") for path in BYPASSED_MODULES),
    *(("head", name) for name in ("get_losses", "get_assignments", "get_in_boxes_info")),
    *(("head", name) for name in ("get_output_and_grid", "get_l1_target", "dynamic_k_matching")),
]


def wrap_function(function):
    return wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.mark.parametrize("target", ["instance", "class", "subclass"])
@pytest.mark.parametrize(("path", "name"), BYPASSED_METHODS)
def test_replaced_method_disables_fast(network, path, name, target, monkeypatch):
    module = network.get_submodule(path)
    if target == "subclass":
        module.__class__ = type("Custom", (type(module),), {})
    patch_target = module if target == "instance" else type(module)
    monkeypatch.setattr(patch_target, name, wrap_function(getattr(patch_target, name)))
    assert not supports_fast(network)


@pytest.mark.parametrize("path", LOSS_ATTRIBUTES)
def test_loss_subclass_disables_fast(network, path):
    loss = network.get_submodule(path)
    loss.__class__ = type("Custom", (type(loss),), {})
    assert not supports_fast(network)


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        *((path, "reduction", "sum") for path in LOSS_ATTRIBUTES),
        ("head.iou_loss", "loss_type", "giou"),
        ("head.bcewithlog_loss", "pos_weight", torch.ones(1)),
        ("head.bcewithlog_loss", "weight", torch.ones(3)),
        ("head", "n_anchors", 2),
    ],
)
def test_changed_loss_setting_disables_fast(network, path, name, value):
    setattr(network.get_submodule(path), name, value)
    assert not supports_fast(network)


@pytest.mark.parametrize("name", ["bboxes_iou", "meshgrid"])
def test_monkeypatched_upstream_function_disables_fast(network, name, monkeypatch):
    monkeypatch.setattr(yolo_head, name, wrap_function(getattr(yolo_head, name)))
    assert not supports_fast(network)


@pytest.mark.parametrize("hook_type", ["forward", "forward_pre", "full_backward"])
@pytest.mark.parametrize("path", BYPASSED_MODULES)
def test_hook_on_a_bypassed_module_disables_fast(network, path, hook_type):
    getattr(network.get_submodule(path), f"register_{hook_type}_hook")(lambda *_: None)
    assert not supports_fast(network)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("levels", [[2], [0, 1, 2]], ids=["some anchors", "every anchor"])
def test_gradients_are_finite_when_predicted_sizes_overflow(fast, levels):
    torch.manual_seed(0)
    network = Architecture(width=0.125).build(3).train()
    for level in levels:
        network.head.reg_preds[level].bias.data[2:] = 100
    model = FastModel(network, torch.float32) if fast else network
    model(torch.rand(2, 3, 64, 64) * 255, make_random_labels([2, 1], 3, (64, 64)))[
        "total_loss"
    ].backward()
    assert all(weight.grad.isfinite().all() for weight in network.parameters())


@pytest.mark.cuda
@pytest.mark.parametrize("depthwise", [False, True])
def test_cuda_graph_gives_the_losses_gradients_and_statistics_of_eager_steps(depthwise):
    torch.manual_seed(0)
    network = Architecture(width=0.125, depthwise=depthwise).build(3).cuda()
    eager_model, model = (FastModel(deepcopy(network), torch.float32) for _ in range(2))
    python_pass_count = 0

    def run_pass(images, labels, _, model=model):
        nonlocal python_pass_count
        python_pass_count += model is not eager_model
        (outputs := model(images, labels))["total_loss"].backward()
        return {name: value.detach() for name, value in outputs.items()}

    graphed_pass = GraphedPass(run_pass, model.parameters())
    for box_count in (4, 3, 4, 1, 2, 6, 8, 2, 7, 3):  # the sixth exceeds the graph's capacity
        images = 255 * torch.rand(2, 3, 64, 64).cuda()
        labels = make_random_labels([1, box_count], 3, (64, 64))[:, :box_count].cuda()
        for module in (eager_model, model):
            module.zero_grad()
        results = [
            (outputs, [p.grad for p in module.parameters()], module.state_dict())
            for outputs, module in (
                (graphed_pass(images, labels, 1.0), model),
                (run_pass(images, labels, 1.0, eager_model), eager_model),
            )
        ]
        torch.testing.assert_close(*results, rtol=1e-2, atol=1e-3)
    assert python_pass_count == 2 * (WARM_UP_STEP_COUNT + 1)
