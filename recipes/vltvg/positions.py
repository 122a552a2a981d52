"""How the network knows where a cell is: absolute encodings, and attention over relative offsets."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.nn.attention import Attention

LEARNED_CELLS = 50


def sine(steps: Tensor, period: Tensor | int, channels: int) -> Tensor:
    """[...] -> [..., channels]: sines and cosines in turn, of which the fastest pair repeats after `period` steps."""
    wavelengths = 10000 ** (torch.arange(0, channels, 2, device=steps.device) / channels)
    angles = (steps / (period + 1e-6) * (2 * math.pi))[..., None] / wavelengths
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)


class SinePositions(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.channels = width // 2

    def forward(self, mask: Tensor) -> Tensor:
        """[B, H, W], true on the picture -> [B, H, W, C]. Rows and columns are counted on the picture, from 1."""
        rows, columns = mask.cumsum(1), mask.cumsum(2)
        return torch.cat(
            [
                sine(rows, rows[:, -1:], self.channels),
                sine(columns, columns[..., -1:], self.channels),
            ],
            -1,
        )


class LearnedPositions(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.rows, self.columns = (
            nn.Parameter(torch.rand(LEARNED_CELLS, width // 2)) for _ in range(2)
        )

    def forward(self, mask: Tensor) -> Tensor:
        """[B, H, W] -> [1, H, W, C], the column's half first."""
        height, width = mask.shape[1:]
        return torch.cat(
            torch.broadcast_tensors(self.columns[None, :width], self.rows[:height, None]), -1
        )[None]


class RelativeAttention(Attention):
    """Attention on a grid, where a key also holds its offset from the query.

    The offset's share of a score is one term for the key's row plus one for its column. Each query carries its
    H + W terms as extra channels, and each key picks two with one-hot channels, so a fused kernel does the rest.
    """

    def __init__(self, width: int, heads: int, dropout: float, period: int) -> None:
        super().__init__(width, heads, dropout)
        self.period = period

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None = None
    ) -> Tensor:
        """[B, H * W, C] from query and key [B, H, W, C], value [B, H * W, C] and key_mask [B, H * W]."""
        height, width, channels = query.shape[1:]
        q, k, v = (
            self.split_heads(x)
            for x in (
                self.query(query.flatten(1, 2)),
                self.key(key.flatten(1, 2)),
                self.value(value),
            )
        )
        reach = max(height, width) - 1
        table = sine(torch.arange(-reach, reach + 1, device=q.device), self.period, channels // 2)
        # Released weights depend on offsets passing through the keys' projection. Its bias cancels in the softmax.
        by_row, by_column = self.split_heads(self.key(torch.block_diag(table, table))).chunk(2, 1)
        rows, columns = torch.arange(height, device=q.device), torch.arange(width, device=q.device)
        grid = q.unflatten(2, (height, width))
        row_terms = torch.einsum("bnyxd,nykd->bnyxk", grid, by_row[:, rows[:, None] - rows + reach])
        column_terms = torch.einsum(
            "bnyxd,nxkd->bnyxk", grid, by_column[:, columns[:, None] - columns + reach]
        )
        choices = torch.eye(height + width, device=k.device, dtype=k.dtype)
        places = (
            (choices[:height, None] + choices[height:]).flatten(0, 1).expand(*k.shape[:2], -1, -1)
        )

        q = torch.cat([grid, row_terms, column_terms], -1).flatten(2, 3)
        spare = (0, -q.shape[-1] % 8)  # GPU kernels take widths in eights
        q, k = F.pad(q, spare), F.pad(torch.cat([k, places], -1), spare)
        return self.attend(q * math.sqrt(q.shape[-1] / v.shape[-1]), k, v, key_mask)
