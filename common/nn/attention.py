"""Multi-head attention that never keeps its probabilities."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cpu.attention import attend_in_blocks


class Attention(nn.Module):
    """The function of `nn.MultiheadAttention`, batch first, with the same initialisation."""

    def __init__(self, width: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))

        # Xavier's bound, for the three projections stacked into one matrix.
        bound = math.sqrt(6 / (4 * width))
        for projection in (self.query, self.key, self.value):
            nn.init.uniform_(projection.weight, -bound, bound)
        for projection in (self.query, self.key, self.value, self.output):
            nn.init.zeros_(projection.bias)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None = None
    ) -> Tensor:
        """query [B, Q, C], key and value [B, K, C] -> [B, Q, C]. key_mask [B, K] marks keys."""
        q, k, v = map(self.split_heads, (self.query(query), self.key(key), self.value(value)))
        return self.attend(q, k, v, key_mask)

    def probabilities(self, query: Tensor, key: Tensor, key_mask: Tensor | None = None) -> Tensor:
        """[B, Q, K]: where `forward` looks, averaged over the heads. This is for pictures."""
        q, k = self.split_heads(self.query(query)), self.split_heads(self.key(key))
        scores = (q @ k.mT).float() * q.shape[-1] ** -0.5
        if key_mask is not None:
            scores = scores.masked_fill(~key_mask[:, None, None], torch.finfo(scores.dtype).min)
        return scores.softmax(-1).mean(1)

    def split_heads(self, projected: Tensor) -> Tensor:
        """[..., N, C] -> [..., heads, N, C / heads]."""
        return projected.unflatten(-1, (self.heads, -1)).transpose(-3, -2)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
        """Projected q [B, H, Q, D], k [B, H, K, D] and v [B, H, K, C / H] -> [B, Q, C].

        D may exceed the values' width. Scores are scaled by 1 / sqrt(D).
        """
        dropout = self.dropout if self.training else 0.0
        if dropout and key_mask is None and q.device.type == "cpu":
            mixed = attend_in_blocks(q, k, v, dropout)
        else:
            mask = None if key_mask is None else key_mask[:, None, None]
            spare = q.shape[-1] - v.shape[-1]  # fused kernels need values as wide as the keys
            widened = F.pad(v, (0, spare)) if spare else v
            mixed = F.scaled_dot_product_attention(q, k, widened, mask, dropout)
        result: Tensor = self.output(mixed[..., : v.shape[-1]].transpose(1, 2).flatten(2))
        return result


def split_stacked_projections(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename the tensors of every `nn.MultiheadAttention` to those of `Attention`."""
    result = {}
    for name, tensor in tensors.items():
        prefix, stacked, kind = name.partition("in_proj_")
        if stacked and tensor.ndim:
            for part, chunk in zip(("query", "key", "value"), tensor.tensor_split(3), strict=True):
                result[f"{prefix}{part}.{kind}"] = chunk
        else:
            result[name.replace(".out_proj.", ".output.")] = tensor
    return result
