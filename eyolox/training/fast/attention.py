"""Attention for training in bf16 on a CPU, where torch's fused kernel takes twice as long."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

MAX_SCORES_PER_BLOCK = 2**19  # fits the CPU cache, and keeps memory linear in the pixel count


def attend_blockwise(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """A replacement for `FocusAttention.attend`."""
    groups = (tensor.flatten(0, 1).contiguous() for tensor in (query * scale, key, value))
    return _BlockwiseAttention.apply(*groups).unflatten(0, query.shape[:2])


class _BlockwiseAttention(torch.autograd.Function):
    """`softmax(q @ k.T) @ v` over (group, pixel, channel), a few queries at a time."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(query, key, value)
        output = torch.empty_like(value)
        for groups, rows in _iter_blocks(query):
            weights = (query[groups, rows] @ key[groups].mT).softmax(-1)
            output[groups, rows] = weights @ value[groups]
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, ...]:
        query, key, value = ctx.saved_tensors
        d_output, d_query = d_output.contiguous(), torch.empty_like(query)
        d_key, d_value = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (key, value))
        for groups, rows in _iter_blocks(query):
            q, k, d = query[groups, rows], key[groups], d_output[groups, rows]
            weights = (q @ k.mT).softmax(-1)
            d_scores = torch._softmax_backward_data(d @ value[groups].mT, weights, -1, q.dtype)
            d_query[groups, rows] = d_scores @ k
            d_key[groups] += (q.mT @ d_scores).mT
            d_value[groups] += (d.mT @ weights).mT
        return d_query, d_key.to(key.dtype), d_value.to(value.dtype)


def _iter_blocks(query: Tensor) -> Iterator[tuple[slice, slice]]:
    group_count, pixel_count, _ = query.shape
    group_step = max(MAX_SCORES_PER_BLOCK // pixel_count**2, 1)
    row_step = max(MAX_SCORES_PER_BLOCK // pixel_count, 1)
    for group, row in product(range(0, group_count, group_step), range(0, pixel_count, row_step)):
        yield slice(group, group + group_step), slice(row, row + row_step)
