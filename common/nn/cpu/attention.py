"""Attention with dropout. PyTorch's fused CPU kernel has none, and its plain one stores Q x K."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .masks import draws, next_seed, threshold

_BLOCK_ELEMENTS = 1 << 19  # 2 MB of probabilities at a time stay in the cache
_OFFSETS = 1 << 17  # places at which a block's window on a pool of draws may start


@torch.compiler.disable  # tracing would unroll hundreds of blocks
def attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Any:
    return BlockedAttention.apply(q, k, v, dropout, next_seed())


class BlockedAttention(torch.autograd.Function):
    """Works through blocks of queries. The backward pass rebuilds each block and its mask.

    A block is [heads, keys, queries]: the matrix products are a third faster that way round.
    """

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, dropout: float, seed: int) -> Tensor:
        """[B, H, Q, D] from q [B, H, Q, D] and k, v [B, H, K, D]."""
        ctx.heads = q.shape[:2]
        ctx.seed = seed
        ctx.least, ctx.gain = threshold(dropout)

        scale = q.shape[-1] ** -0.5 / math.log(2)  # powers of 2 are cheaper than those of e
        q, k, v = (tensor.flatten(0, 1).contiguous() for tensor in (q * scale, k, v))
        output = q.new_empty(len(q), v.shape[-1], q.shape[1])
        peaks = q.new_empty(len(q), 1, q.shape[1])
        sums = torch.empty_like(peaks)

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
        dq = q.new_empty(q.mT.shape)
        dk = torch.zeros_like(k)
        dv = torch.zeros_like(v)

        keys = k.mT.contiguous()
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
    """Yield a block's heads, query rows, scores and 0/1 mask. The next block reuses the memory."""
    head_count = min(len(q), max(2, _BLOCK_ELEMENTS // (q.shape[1] * k.shape[1])))
    row_count = min(q.shape[1], max(1, _BLOCK_ELEMENTS // (head_count * k.shape[1])))
    most = head_count * row_count * k.shape[1]

    # Fresh draws for each score would take a fifth of the time. A block's draws are instead the
    # XOR of two windows, at random places, on two pools. That is uniform, and independent within
    # the block. Two blocks repeat each other only if their windows are equally far apart.
    generator = np.random.Generator(np.random.SFC64(seed))
    pools = draws(generator.bit_generator, 2 * (most + min(most, _OFFSETS))).view(2, -1)
    buffers = q.new_empty(2, most)
    drawn = torch.empty(most, dtype=torch.int16)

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
