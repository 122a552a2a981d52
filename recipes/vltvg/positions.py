"""Positional encodings: absolute ones, and attention over relative offsets."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.nn.attention import Attention

LEARNED_CELLS = 50


def sine(steps: Tensor, period: Tensor | int, channels: int) -> Tensor:
    """[...] -> [..., channels]: sines and cosines in turn, the fastest with that `period`."""
    wavelengths = 10000 ** (torch.arange(0, channels, 2, device=steps.device) / channels)
    angles = (steps / (period + 1e-6) * (2 * math.pi))[..., None] / wavelengths
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)


class SinePositions(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.channels = width // 2

    def forward(self, mask: Tensor) -> Tensor:
        """[B, H, W], true on the image -> [B, H, W, C]. Its rows and columns count from 1."""
        rows = mask.cumsum(1)
        columns = mask.cumsum(2)
        by_row = sine(rows, rows[:, -1:], self.channels)
        by_column = sine(columns, columns[..., -1:], self.channels)
        return torch.cat([by_row, by_column], -1)


class LearnedPositions(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.rows = nn.Parameter(torch.rand(LEARNED_CELLS, width // 2))
        self.columns = nn.Parameter(torch.rand(LEARNED_CELLS, width // 2))

    def forward(self, mask: Tensor) -> Tensor:
        """[B, H, W] -> [1, H, W, C], the column's half first."""
        height, width = mask.shape[1:]
        halves = torch.broadcast_tensors(self.columns[None, :width], self.rows[:height, None])
        return torch.cat(halves, -1)[None]


class RelativeAttention(Attention):
    """Attention on a grid, where a key also holds its offset from the query.

    The offset's part of a score is one term for the key's row plus one for its column. Each query
    carries its H + W terms as extra channels, and each key picks two with one-hot channels, so a
    fused kernel does the rest.
    """

    def __init__(self, width: int, heads: int, dropout: float, period: int) -> None:
        super().__init__(width, heads, dropout)
        self.period = period

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None = None
    ) -> Tensor:
        """Query and key [B, H, W, C], value [B, HW, C] and key_mask [B, HW] -> [B, HW, C]."""
        height, width, channels = query.shape[1:]
        q = self.split_heads(self.query(query.flatten(1, 2)))
        k = self.split_heads(self.key(key.flatten(1, 2)))
        v = self.split_heads(self.value(value))

        # An embedding for each offset. Released weights depend on its passing through the keys'
        # projection, whose bias cancels in the softmax.
        reach = max(height, width) - 1
        table = sine(torch.arange(-reach, reach + 1, device=q.device), self.period, channels // 2)
        by_row, by_column = self.split_heads(self.key(torch.block_diag(table, table))).chunk(2, 1)

        # Each query's term for every row [B, heads, H, W, H], and for every column
        rows = torch.arange(height, device=q.device)
        columns = torch.arange(width, device=q.device)
        row_offsets = rows[:, None] - rows + reach
        column_offsets = columns[:, None] - columns + reach
        grid = q.unflatten(2, (height, width))
        row_terms = torch.einsum("bnyxd,nykd->bnyxk", grid, by_row[:, row_offsets])
        column_terms = torch.einsum("bnyxd,nxkd->bnyxk", grid, by_column[:, column_offsets])

        # Each key's row and column, one-hot: [B, heads, HW, H + W]
        one_hot = torch.eye(height + width, device=k.device, dtype=k.dtype)
        places = (one_hot[:height, None] + one_hot[height:]).flatten(0, 1)
        places = places.expand(*k.shape[:2], -1, -1)

        q = torch.cat([grid, row_terms, column_terms], -1).flatten(2, 3)
        spare = (0, -q.shape[-1] % 8)  # GPU kernels take widths in eights
        q = F.pad(q, spare)
        k = F.pad(torch.cat([k, places], -1), spare)

        rescale = math.sqrt(q.shape[-1] / v.shape[-1])  # `attend` divides by the longer width
        return self.attend(q * rescale, k, v, key_mask)
