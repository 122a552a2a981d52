"""Multi-head attention that never keeps its probabilities."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_BLOCK_ELEMENTS = 1 << 19  # 2 MB of probabilities at a time stay in the cache
_LEVELS = 1 << 16  # a dropout draw has 16 bits


class Attention(nn.Module):
    """The function of `nn.MultiheadAttention`, batch first, with the same initialisation."""

    def __init__(self, width: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        bound = math.sqrt(6 / (4 * width))  # Xavier's, for the three projections stacked into one matrix
        for projection in (self.query, self.key, self.value):
            nn.init.uniform_(projection.weight, -bound, bound)
        for projection in (self.query, self.key, self.value, self.output):
            nn.init.zeros_(projection.bias)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None = None) -> Tensor:
        """[B, Q, C] from query [B, Q, C], key and value [B, K, C], and key_mask [B, K], true at real keys."""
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
        """[B, Q, C] from projected q [B, heads, Q, D], k [B, heads, K, D] and v [B, heads, K, C / heads].

        D may exceed the values' width. Scores are scaled by 1 / sqrt(D).
        """
        dropout = self.dropout if self.training else 0.0
        if dropout and key_mask is None and q.device.type == "cpu":
            mixed = BlockedAttention.apply(q, k, v, dropout, int(torch.randint(1 << 62, ())))
        else:
            mask = None if key_mask is None else key_mask[:, None, None]
            spare = q.shape[-1] - v.shape[-1]  # fused kernels need values as wide as the keys
            mixed = F.scaled_dot_product_attention(q, k, F.pad(v, (0, spare)) if spare else v, mask, dropout)
        result: Tensor = self.output(mixed[..., : v.shape[-1]].transpose(1, 2).flatten(2))
        return result


def split_stacked_projections(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename the tensors of every `nn.MultiheadAttention` in a state dict to those of `Attention`."""
    result = {}
    for name, tensor in tensors.items():
        prefix, stacked, kind = name.partition("in_proj_")
        if stacked and tensor.ndim:
            for part, chunk in zip(("query", "key", "value"), tensor.tensor_split(3), strict=True):
                result[f"{prefix}{part}.{kind}"] = chunk
        else:
            result[name.replace(".out_proj.", ".output.")] = tensor
    return result


class BlockedAttention(torch.autograd.Function):
    """Attention with dropout on the CPU, where PyTorch's fused kernel has none and the plain one stores Q x K.

    It works through blocks of queries. The backward pass rebuilds each block, with its mask, from the same seed.
    """

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, dropout: float, seed: int) -> Tensor:
        """[B, H, Q, D] from q [B, H, Q, D] and k, v [B, H, K, D]."""
        ctx.heads, ctx.seed = q.shape[:2], seed
        ctx.dropped_levels = min(round(dropout * _LEVELS), _LEVELS - 1)
        ctx.gain = _LEVELS / (_LEVELS - ctx.dropped_levels)
        q, k, v = (tensor.flatten(0, 1).contiguous() for tensor in (q * q.shape[-1] ** -0.5, k, v))
        output = q.new_empty(*q.shape[:2], v.shape[-1])
        for heads, rows, probabilities, kept in _blocks(q, k, ctx.dropped_levels, seed):
            output[heads, rows] = probabilities.mul_(kept) @ v[heads]
        output *= ctx.gain
        ctx.save_for_backward(q, k, v, output)
        return output.unflatten(0, ctx.heads)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output = ctx.saved_tensors
        gradient = gradient.flatten(0, 1).contiguous()
        row_sums = (gradient * output).sum(-1, keepdim=True)
        gradient = gradient * ctx.gain
        dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for heads, rows, probabilities, kept in _blocks(q, k, ctx.dropped_levels, ctx.seed):
            dropped_out = kept.mul_(probabilities)
            dv[heads].baddbmm_(dropped_out.mT, gradient[heads, rows])
            d_scores = (gradient[heads, rows] @ v[heads].mT).mul_(dropped_out)
            d_scores.addcmul_(probabilities, row_sums[heads, rows], value=-1)
            dq[heads, rows] = d_scores @ k[heads]
            dk[heads].baddbmm_(d_scores.mT, q[heads, rows])
        dq *= q.shape[-1] ** -0.5
        return *(tensor.unflatten(0, ctx.heads) for tensor in (dq, dk, dv)), None, None


def _blocks(q: Tensor, k: Tensor, dropped_levels: int, seed: int) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Yield a block's heads, its query rows, its probabilities and its 0/1 mask."""
    bits = np.random.SFC64(seed)  # several times faster than PyTorch's generator
    head_count = max(2, _BLOCK_ELEMENTS // (q.shape[1] * k.shape[1]))
    row_count = max(1, _BLOCK_ELEMENTS // (head_count * k.shape[1]))
    for head in range(0, len(q), head_count):
        for row in range(0, q.shape[1], row_count):
            heads, rows = slice(head, head + head_count), slice(row, row + row_count)
            probabilities = (q[heads, rows] @ k[heads].mT).softmax(-1)
            size = probabilities.numel()
            draws = torch.from_numpy(bits.random_raw(-(-size // 4)).view(np.int16)[:size]).view_as(probabilities)
            # Signed draws start at -2^15. Shifting and clamping is faster than comparing and converting.
            kept = draws.to(q.dtype).add_(_LEVELS // 2 + 1 - dropped_levels).clamp_(0, 1)
            yield heads, rows, probabilities, kept
