"""Self-attention among pixels, in groups formed from the map's aligned 2×2 cells."""

import torch.nn.functional as F
from torch import Tensor, nn


def to_cells(x: Tensor) -> Tensor:
    """(batch, channel, height, width) → (batch, cell, pixel in the cell, channel), row by row."""
    batch, channels, _, width = x.shape
    # Most edge runtimes allow four axes, so the rows of cells share the batch's axis, and the
    # two pixels side by side in a cell share the channels'.
    rows = x.permute(0, 2, 3, 1).reshape(-1, 2, width // 2, 2 * channels)
    return rows.transpose(1, 2).reshape(batch, -1, 4, channels)


def from_cells(cells: Tensor, height: int, width: int) -> Tensor:
    """The inverse of `to_cells`."""
    channels = cells.shape[3]
    rows = cells.reshape(-1, width // 2, 2, 2 * channels).transpose(1, 2)
    return rows.reshape(-1, height, width, channels).permute(0, 3, 1, 2)


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Attention over (batch, group, pixel, channel) tensors."""
    return ((query * scale) @ key.transpose(2, 3)).softmax(-1) @ value


class GroupedAttention(nn.Module):
    """`x + attention(x)`, with one head, where pixels attend within their group alone."""

    def __init__(self, channels: int, group_axis: int) -> None:
        super().__init__()
        self.group_axis = group_axis  # the axis of `to_cells` that numbers the groups
        self.query = nn.Conv2d(channels, channels // 8, 1)
        self.key = nn.Conv2d(channels, channels // 8, 1)
        self.value = nn.Conv2d(channels, channels, 1)
        for parameter in self.value.parameters():  # the block starts as the identity
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        layers = (self.query, self.key, self.value)
        groups = (to_cells(layer(x)).transpose(1, self.group_axis) for layer in layers)
        return x + from_cells(self.attend(*groups).transpose(1, self.group_axis), *x.shape[2:])

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attend(query, key, value, self.scale)

    @property
    def scale(self) -> float:
        return self.query.out_channels**-0.5


class CellAttention(GroupedAttention):
    """The expensive exchange (B): attention among the four pixels of each cell."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, group_axis=1)


class FocusAttention(GroupedAttention):
    """Attention inside each of the four maps that taking every second pixel gives."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, group_axis=2)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # The fused kernels, whose memory is linear in the pixels, require contiguous inputs of
        # one width. Zeros added to Q and K change no dot product.
        padding = (0, self.value.out_channels - self.query.out_channels)
        query, key = F.pad(query, padding).contiguous(), F.pad(key, padding).contiguous()
        return F.scaled_dot_product_attention(query, key, value.contiguous(), scale=self.scale)
