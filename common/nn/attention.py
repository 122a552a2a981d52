"""Multi-head attention that never keeps its probabilities."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .dropout import draws, next_seed, threshold

_BLOCK_ELEMENTS = 1 << 19  # 2 MB of probabilities at a time stay in the cache
_OFFSETS = 1 << 17  # places at which a block's window on a pool of draws may start


class Attention(nn.Module):
    """The function of `nn.MultiheadAttention`, batch first, with the same initialisation."""

    def __init__(self, width: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        bound = math.sqrt(
            6 / (4 * width)
        )  # Xavier's, for the three projections stacked into one matrix
        for projection in (self.query, self.key, self.value):
            nn.init.uniform_(projection.weight, -bound, bound)
        for projection in (self.query, self.key, self.value, self.output):
            nn.init.zeros_(projection.bias)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None = None
    ) -> Tensor:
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
            mixed = _attend_in_blocks(q, k, v, dropout)
        else:
            mask = None if key_mask is None else key_mask[:, None, None]
            spare = q.shape[-1] - v.shape[-1]  # fused kernels need values as wide as the keys
            mixed = F.scaled_dot_product_attention(
                q, k, F.pad(v, (0, spare)) if spare else v, mask, dropout
            )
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


@torch.compiler.disable  # tracing would unroll hundreds of blocks
def _attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Any:
    return BlockedAttention.apply(q, k, v, dropout, next_seed())


class BlockedAttention(torch.autograd.Function):
    """Attention with dropout on the CPU, where PyTorch's fused kernel has none and the plain one stores Q x K.

    It works through blocks of queries. The backward pass rebuilds each block, with its mask, from the same seed.
    A block is [heads, keys, queries]: the matrix products are a third faster that way round.
    """

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, dropout: float, seed: int) -> Tensor:
        """[B, H, Q, D] from q [B, H, Q, D] and k, v [B, H, K, D]."""
        ctx.heads, ctx.seed, (ctx.least, ctx.gain) = q.shape[:2], seed, threshold(dropout)
        scale = q.shape[-1] ** -0.5 / math.log(2)  # powers of 2 are cheaper than those of e
        q, k, v = (tensor.flatten(0, 1).contiguous() for tensor in (q * scale, k, v))
        output, peaks, sums = (
            q.new_empty(len(q), width, q.shape[1]) for width in (v.shape[-1], 1, 1)
        )
        values = v.mT.contiguous()
        for heads, rows, scores, kept in _blocks(q, k, ctx.least, seed):
            peaks[heads, :, rows] = peak = scores.amax(1, keepdim=True)
            sums[heads, :, rows] = scores.sub_(peak).exp2_().sum(1, keepdim=True)
            output[heads, :, rows] = values[heads] @ scores.mul_(kept)
        output = output.mul_(ctx.gain / sums).mT.contiguous()
        ctx.save_for_backward(q, k, v, output, peaks + sums.log2())
        return output.unflatten(0, ctx.heads)

    @staticmethod
    @torch.amp.autocast("cpu", enabled=False)
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, log_sums = ctx.saved_tensors
        gradient = gradient.flatten(0, 1).contiguous()
        row_sums = (gradient * output).sum(-1)[:, None]
        gradient = gradient * ctx.gain
        dq, dk, dv, keys = (
            q.new_empty(q.mT.shape),
            torch.zeros_like(k),
            torch.zeros_like(v),
            k.mT.contiguous(),
        )
        for heads, rows, scores, kept in _blocks(q, k, ctx.least, ctx.seed):
            probabilities = scores.sub_(log_sums[heads, :, rows]).exp2_()
            dropped_out = kept.mul_(probabilities)
            dv[heads].baddbmm_(dropped_out, gradient[heads, rows])
            d_scores = dropped_out.mul_(v[heads] @ gradient[heads, rows].mT.contiguous())
            d_scores.addcmul_(probabilities, row_sums[heads, :, rows], value=-1)
            dq[heads, :, rows] = keys[heads] @ d_scores
            dk[heads].baddbmm_(d_scores, q[heads, rows])
        gradients = dq.mT * q.shape[-1] ** -0.5, dk.mul_(math.log(2)), dv
        return *(tensor.unflatten(0, ctx.heads) for tensor in gradients), None, None


def _blocks(
    q: Tensor, k: Tensor, least: int, seed: int
) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Yield a block's heads, its query rows, its scores and its 0/1 mask. The next block overwrites the last two."""
    head_count = min(len(q), max(2, _BLOCK_ELEMENTS // (q.shape[1] * k.shape[1])))
    row_count = min(q.shape[1], max(1, _BLOCK_ELEMENTS // (head_count * k.shape[1])))
    most, generator = (
        head_count * row_count * k.shape[1],
        np.random.Generator(np.random.SFC64(seed)),
    )
    # Fresh draws for each score would take a fifth of the time. A block's draws are instead the XOR of two windows,
    # at random places, on two pools. That is uniform, and independent within the block. Two blocks repeat each other
    # only if their windows are equally far apart.
    pools = draws(generator.bit_generator, 2 * (most + min(most, _OFFSETS))).view(2, -1)
    buffers, drawn = q.new_empty(2, most), torch.empty(most, dtype=torch.int16)
    for head in range(0, len(q), head_count):
        for row in range(0, q.shape[1], row_count):
            heads, rows = slice(head, head + head_count), slice(row, row + row_count)
            queries = q[heads, rows].mT.contiguous()
            size = queries[:, 0].numel() * k.shape[1]
            scores, kept = buffers[:, :size].unflatten(1, (len(queries), k.shape[1], -1))
            first, second = generator.integers(pools.shape[1] - most, size=2).tolist()
            torch.bitwise_xor(
                pools[0, first : first + size], pools[1, second : second + size], out=drawn[:size]
            )
            kept.view(-1).copy_(drawn[:size]).ge_(least)
            yield heads, rows, torch.bmm(k[heads], queries, out=scores), kept
