"""Each block against its definition."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from eyolox import EyoloxError
from eyolox.models import CBAM, CSPD, CSPFSA, CSPSPPF, ERDHead, SimASFF
from eyolox.models.attention import CellAttention, FocusAttention, from_cells, to_cells
from eyolox.models.cspfsa import ESE, CheapExchange


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def randomize_parameters(block):
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.3)
    return block.eval()


def compute_masked_attention(block, x, get_group):
    height, width = x.shape[2:]
    groups = torch.tensor(
        [get_group(row, column) for row in range(height) for column in range(width)]
    )
    q, k, v = (layer(x).flatten(2).mT for layer in (block.query, block.key, block.value))
    scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(groups[:, None] != groups, -torch.inf)
    return x + (scores.softmax(-1) @ v).mT.reshape(x.shape)


@pytest.mark.parametrize("size", [(2, 2), (6, 10), (8, 4)])
@pytest.mark.parametrize(
    ("attention_class", "get_group"),
    [
        (FocusAttention, lambda row, column: row % 2 * 2 + column % 2),
        (CellAttention, lambda row, column: row // 2 * 100 + column // 2),
    ],
)
def test_grouped_attention_equals_masked_attention(attention_class, get_group, size):
    block, x = (
        randomize_parameters(attention_class(16)),
        torch.randn(2, 16, *size, requires_grad=True),
    )
    actual, expected = block(x), compute_masked_attention(block, x, get_group)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    weights = torch.randn_like(actual)
    gradients = [torch.autograd.grad((y * weights).sum(), x)[0] for y in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_to_cells_is_row_major_and_invertible():
    assert to_cells(torch.arange(16).reshape(1, 1, 4, 4))[0, ..., 0].tolist() == [
        [0, 1, 4, 5],
        [2, 3, 6, 7],
        [8, 9, 12, 13],
        [10, 11, 14, 15],
    ]
    x = torch.randn(2, 3, 6, 10)
    assert torch.equal(from_cells(to_cells(x), 6, 10), x)


def test_attention_memory_is_linear_in_pixel_count():
    block = FocusAttention(16)

    def measure_peak_allocation(size_px):
        x = torch.randn(1, 16, size_px, size_px, requires_grad=True)
        with torch.profiler.profile(profile_memory=True) as profile:
            block(x).sum().backward()
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert measure_peak_allocation(160) < 6 * measure_peak_allocation(80)


def test_cheap_exchange_adds_summary_to_each_cell():
    block, x = randomize_parameters(CheapExchange(8)), torch.randn(1, 8, 4, 6)
    summary = block.summary(x).repeat_interleave(2, 2).repeat_interleave(2, 3)
    torch.testing.assert_close(block(x), x + summary)
    assert block.summary.conv.padding == (0, 0)


def test_ese_is_a_hard_sigmoid_gate_on_the_channel_means():
    block, x = randomize_parameters(ESE(8)), torch.randn(2, 8, 3, 5)
    logits = x.mean((2, 3)) @ block.gate.weight[..., 0, 0].T + block.gate.bias
    torch.testing.assert_close(block(x), x * ((logits + 3) / 6).clamp(0, 1)[..., None, None])


def test_cbam_gates_channels_then_pixels():
    block, x = randomize_parameters(CBAM(32)), torch.randn(2, 32, 5, 7)
    reduction_weight, expansion_weight = (block.channel_gate[i].weight[..., 0, 0] for i in (0, 2))
    logits = sum(
        (pool @ reduction_weight.T).relu() @ expansion_weight.T
        for pool in (x.mean((2, 3)), x.amax((2, 3)))
    )
    y = x * logits.sigmoid()[..., None, None]
    gate = F.conv2d(torch.stack([y.mean(1), y.amax(1)], 1), block.pixel_gate.weight, padding=3)
    assert reduction_weight.shape == (2, 32)
    torch.testing.assert_close(block(x), y * gate.sigmoid())


def test_cspd_receptive_field_radius_is_20():
    main = CSPD(64).main.eval().double()
    x = torch.randn(1, 32, 45, 45, dtype=torch.double, requires_grad=True)
    main(x)[0, :, 22, 22].sum().backward()
    receptive_columns = x.grad.abs().sum((0, 1, 2)).nonzero()[:, 0]
    assert receptive_columns.tolist() == list(range(2, 43, 2))


def test_csp_merges_main_and_side_halves():
    block, x = randomize_parameters(CSPFSA(32)), torch.randn(1, 32, 4, 4)
    main = block.main
    y = main.ese(main.exchange(main.attention(main.bottleneck(block.to_main(x)))))
    torch.testing.assert_close(block(x), block.merge(torch.cat([y, block.to_side(x)], 1)))


def test_every_group_of_cspsppf_depends_on_every_pool_and_both_paths():
    block, outputs = CSPSPPF(64), []
    for module in (block.before_pools, block.pool):
        module.register_forward_hook(lambda _, __, output: outputs.append(output))
    inputs_by_name = {}
    for name, module in {"pools": block.after_pools[0], "paths": block.merge}.items():
        module.register_forward_pre_hook(
            lambda _, args, name=name: inputs_by_name.update({name: args[0]})
        )
    x = torch.randn(2, 64, 15, 15)
    block(x)

    for pooled_map, size in zip(outputs[1:], (5, 9, 13), strict=True):
        assert torch.equal(pooled_map, F.max_pool2d(outputs[0], size, 1, size // 2))
    paths = [block.after_pools(inputs_by_name["pools"]), block.side(x)]
    for inputs, sources in (
        (inputs_by_name["pools"], outputs[:4]),
        (inputs_by_name["paths"], paths),
    ):
        for group in inputs.chunk(4, 1):
            for source in sources:
                assert (group[:, :, None] == source[:, None]).all((0, 3, 4)).any()


@pytest.mark.parametrize("level", [0, 1])
def test_simasff_equals_its_equation(level):
    block = randomize_parameters(SimASFF([8, 16, 32], level))
    maps = [torch.randn(2, 8 << i, 8 >> i, 12 >> i) for i in range(3)]
    resampled_maps = []
    for source_level, resample in zip(block.others, block.resample, strict=True):
        if source_level > level:  # in the paper's order: upsample, then project
            resampled_maps.append(
                resample[0](F.interpolate(maps[source_level], maps[level].shape[2:]))
            )
        else:
            resampled_maps.append(resample(maps[source_level]))
    logits = block.weigh(
        torch.cat([c(m) for c, m in zip(block.compress, resampled_maps, strict=True)], 1)
    )
    alpha = (logits[:, :1] - logits[:, 1:]).sigmoid()
    expected = block.refine(
        maps[level] + alpha * resampled_maps[0] + (1 - alpha) * resampled_maps[1]
    )
    torch.testing.assert_close(block(maps), expected, atol=1e-4, rtol=1e-4)


def test_erdhead_branches_are_residual():
    head = ERDHead(3, [8, 16, 32]).eval()
    for branch in (*head.cls_convs, *head.reg_convs):
        nn.init.zeros_(branch.conv2.bn.weight)
    head.decode_in_inference = False
    maps = [torch.randn(1, 8 << i, 4 >> i, 4 >> i) for i in range(3)]
    output = head(maps)[0, :16].T.reshape(8, 4, 4)
    torch.testing.assert_close(output[:4], head.reg_preds[0](maps[0])[0])
    torch.testing.assert_close(output[5:], head.cls_preds[0](maps[0])[0].sigmoid())


def test_new_branches_start_near_the_identity():
    x = torch.randn(2, 16, 8, 8)
    assert torch.equal(FocusAttention(16)(x), x)
    assert torch.equal(CellAttention(16)(x), x)
    torch.testing.assert_close(ESE(16)(x), 0.75 * x)
    for branch in (CheapExchange(16), CSPD(32).main[0]):
        assert 0 < (branch(x) - x).std() < 0.1


@pytest.mark.parametrize("build_block", [lambda: CSPFSA(24), lambda: CSPSPPF(36), lambda: CSPD(12)])
def test_invalid_channel_counts_are_rejected(build_block):
    with pytest.raises(EyoloxError, match="needs a multiple of"):
        build_block()
