"""From encoded clips and sentences to scores and heat maps: CoMMA's head, and MIL-NCE's.

A head's parameters act on each clip and each sentence alone, and give it a *code*. Comparing codes
takes no parameter, so it can span processes and micro-batches on any backend.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class DotProductHead(nn.Module):
    """MIL-NCE. A clip's code is its regions' embeddings [R, D] or their mean; a sentence's, [D]."""

    def __init__(
        self, video_channels: int, text_channels: int, width: int, pools_padding: bool
    ) -> None:
        super().__init__()
        self.video, self.text = nn.Linear(video_channels, width), nn.Linear(text_channels, width)
        self.pools_padding = pools_padding

    def encode_clips(self, regions: Tensor, for_locating: bool = False) -> Tensor:
        codes: Tensor = self.video(regions if for_locating else regions.mean(1, keepdim=True))
        return codes

    def encode_sentences(self, words: Tensor, mask: Tensor) -> Tensor:
        if not self.pools_padding:
            words = words.masked_fill(~mask[..., None], -math.inf)
        codes: Tensor = self.text(words.amax(1))
        return codes

    def forward(self, regions: Tensor, words: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return self.encode_clips(regions), self.encode_sentences(words, mask)

    @staticmethod
    def score(clips: Tensor, sentences: Tensor, mask: Tensor) -> Tensor:
        return clips.mean(1) @ sentences.T

    @staticmethod
    def locate(clips: Tensor, sentences: Tensor, mask: Tensor) -> Tensor:
        """A score is the mean of its regions'; this is their softmax [clips, sentences, R]."""
        return (sentences @ clips.mT).softmax(-1)


class AttentionHead(nn.Module):
    """CoMMA: cross-, self- and again cross-attention, on every pair of clip and sentence.

    The first stage makes each region a mixture of words, and each word a mixture of regions.
    Self-attention's projections commute with mixing, so they are applied to the words and regions
    beforehand, and all that is left for a pair is small matrices of mixture weights. This is exact.
    """

    def __init__(self, video_channels: int, text_channels: int, width: int) -> None:
        super().__init__()
        self.video, self.text = nn.Linear(video_channels, width), nn.Linear(text_channels, width)
        self.video_attention = FactoredAttention(width)
        self.text_attention = FactoredAttention(width)

    def encode_clips(self, regions: Tensor, for_locating: bool = False) -> Tensor:
        """[B, R, C] -> [B, R, 2D + R]. It is the text stream that is made of regions."""
        codes: Tensor = self.text_attention(self.video(regions))
        return codes

    def encode_sentences(self, words: Tensor, mask: Tensor) -> Tensor:
        """[N, L, C] -> [N, L, 2D + L]."""
        codes: Tensor = self.video_attention(self.text(words))
        return codes

    def forward(self, regions: Tensor, words: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return self.encode_clips(regions), self.encode_sentences(words, mask)

    @staticmethod
    def score(clips: Tensor, sentences: Tensor, mask: Tensor) -> Tensor:
        """Return [clips, sentences]. Pairs go in blocks, which a large batch computes twice."""
        side = 16 if clips.device.type == "cpu" else 64
        if torch.is_grad_enabled() and len(clips) * len(sentences) > 4 * side**2:
            scores: Tensor = _Recomputed.apply(clips, sentences, mask, side)
            return scores

        # Padding affects no score, so a block can drop its own. A GPU would have to wait to know.
        lengths, order = mask.sum(1).sort(stable=True)
        longest = lengths.tolist() if mask.is_cpu else [mask.shape[1]] * len(mask)
        groups = []
        blocks = zip(sentences[order].split(side), mask[order].split(side), strict=True)
        for number, (codes, real) in enumerate(blocks):
            length = longest[number * side + len(codes) - 1]
            groups.append((*unpack(codes, length), real[:, :length]))

        # Kept apart, small results would fragment the heap.
        scores = clips.new_empty(len(clips), len(sentences))
        for row, block in enumerate(map(unpack, clips.split(side))):
            rows = slice(row * side, (row + 1) * side)
            for column, group in enumerate(groups):
                scores[rows, column * side : (column + 1) * side] = _score(*block, *group)
        return scores[:, order.argsort()]

    @staticmethod
    def locate(clips: Tensor, sentences: Tensor, mask: Tensor) -> Tensor:
        """Return the attention rollout [clips, sentences, R], a distribution over regions."""
        # Published numbers depend on unscaled logits here, and on no term for the residual.
        weights = _attend(*unpack(clips), *unpack(sentences), mask, scale=1.0)
        return (weights.last_words[..., None, :] @ weights.text[..., clips.shape[1] :])[..., 0, :]


class _Recomputed(torch.autograd.Function):
    """`AttentionHead.score` with one block's graph alive at a time.

    `torch.utils.checkpoint` keeps every block's nodes, between which a CPU's heap fragments to many
    gigabytes.
    """

    @staticmethod
    def forward(ctx: Any, clips: Tensor, sentences: Tensor, mask: Tensor, side: int) -> Tensor:
        ctx.save_for_backward(clips, sentences, mask)
        ctx.side = side
        return AttentionHead.score(clips, sentences, mask)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        clips, sentences, mask = (saved.detach() for saved in ctx.saved_tensors)
        by_clips, by_sentences = torch.zeros_like(clips), torch.zeros_like(sentences)
        for columns in mask.sum(1).argsort(stable=True).split(ctx.side):
            for block, total, share in zip(
                *(rows.split(ctx.side) for rows in (clips, by_clips, gradient)), strict=True
            ):
                pair = block.detach().requires_grad_(), sentences[columns].requires_grad_()
                with torch.enable_grad():
                    found = torch.autograd.grad(
                        AttentionHead.score(*pair, mask[columns]), pair, share[:, columns]
                    )
                total += found[0]
                by_sentences[columns] += found[1]
        return by_clips, by_sentences, None, None


class FactoredAttention(nn.Module):
    """Single-head self-attention's parameters, applied to the vectors that its inputs will mix."""

    def __init__(self, width: int) -> None:
        super().__init__()
        stock = nn.MultiheadAttention(width, 1)  # for its initialisation
        self.input_weight, self.input_bias = stock.in_proj_weight, stock.in_proj_bias
        self.output_weight, self.output_bias = stock.out_proj.weight, stock.out_proj.bias

    def forward(self, vectors: Tensor) -> Tensor:
        """[B, N, D] -> [B, N, 2D + N]: each vector, what attending to it adds, and its logits."""
        query, key, value = self.input_weight.chunk(3)
        query_bias, _, value_bias = self.input_bias.chunk(3)

        # The key's bias shifts a whole row of logits, which softmax cannot see.
        queries = _twice(vectors, query, key.T, query_bias @ key)
        logits = queries @ vectors.mT * vectors.shape[-1] ** -0.5

        added_bias = self.output_weight @ value_bias + self.output_bias
        added = _twice(vectors, value, self.output_weight, added_bias)
        return torch.cat([vectors, added, logits], -1)


def _twice(vectors: Tensor, first: Tensor, second: Tensor, bias: Tensor) -> Tensor:
    """Apply two square weights in turn. For many vectors, multiplying them first is cheaper."""
    if torch.compiler.is_exporting() or vectors.shape[:-1].numel() > len(first):
        return F.linear(vectors, second @ first, bias)
    return F.linear(F.linear(vectors, first), second, bias)


def unpack(codes: Tensor, length: int | None = None) -> tuple[Tensor, Tensor]:
    """Return the basis [B, 2n, D] and logits [B, n, n] of the codes' first n = `length` vectors."""
    count = codes.shape[1]
    width = (codes.shape[2] - count) // 2
    basis, logits = codes[:, :length].split([2 * width, count], -1)
    basis = basis.unflatten(-1, (2, width)).transpose(1, 2).flatten(1, 2)
    return basis, logits[..., :length].contiguous()


class _Weights(NamedTuple):
    """Of every pair [clips, sentences, ...]. R counts regions and L words."""

    # [R, 2L]: the video stream after self-attention, as mixtures of the sentence's basis.
    video: Tensor
    text: Tensor  # [L, 2R]: the text stream, of the clip's basis
    last_words: (
        Tensor  # [L]: the second cross stage's attention on the text stream, averaged over regions
    )
    last_logits: Tensor  # [L, R]


def _attend(
    regions: Tensor,
    region_logits: Tensor,
    words: Tensor,
    word_logits: Tensor,
    mask: Tensor,
    scale: float,
) -> _Weights:
    clips, (sentences, length), count = regions.shape[0], mask.shape, region_logits.shape[1]
    padding = torch.zeros_like(mask, dtype=words.dtype).masked_fill(~mask, -math.inf)
    products = (words.flatten(0, 1) * scale) @ regions.flatten(0, 1).T
    # Four [clips, sentences, L, R]: words and what attending to them adds, against regions and what
    # they add.
    quarters = (
        products.view(sentences, 2, length, clips, 2, count).permute(1, 4, 3, 0, 2, 5).contiguous()
    )
    first, by_added_regions, by_added_words, by_both_added = quarters.flatten(0, 1)

    # Released weights depend on the first stage having no residual.
    on_words = (first + padding[..., None]).softmax(-2).mT.contiguous()
    on_regions = first.softmax(-1)
    attended = F.scaled_dot_product_attention(on_words @ word_logits, on_words, on_words, scale=1.0)
    video = torch.cat([on_words, attended], -1)
    logits = (on_regions.flatten(1, 2) @ region_logits).view_as(on_regions) @ on_regions.mT
    mixed = (logits + padding[:, None]).softmax(-1) @ on_regions
    text = torch.cat([on_regions, mixed], -1)

    halves = (first, by_added_regions), (by_added_words, by_both_added)
    parts = [on_regions @ own.mT + mixed @ added.mT for own, added in halves]
    last = torch.cat(parts, -1) @ video.mT
    return _Weights(video, text, (last + padding[..., None]).softmax(-2).mean(-1), last)


def pooled_streams(
    regions: Tensor, region_logits: Tensor, words: Tensor, word_logits: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the means [clips, sentences, D] of the final video stream and of the real words."""
    weights = _attend(regions, region_logits, words, word_logits, mask, regions.shape[-1] ** -0.5)
    mean_word = (mask.to(words.dtype) / mask.sum(1, keepdim=True)).expand_as(weights.last_words)
    on_video = (mean_word[..., None] * weights.last_logits.softmax(-1)).sum(-2)
    mean_region = torch.full_like(on_video, 1 / on_video.shape[-1])

    of_words = torch.stack([mean_region, on_video], -2) @ weights.video
    of_regions = torch.stack([weights.last_words, mean_word], -2) @ weights.text
    from_regions = torch.einsum("csky,cyd->cskd", of_regions, regions)
    pooled = from_regions + torch.einsum("csky,syd->cskd", of_words, words)
    video, text = pooled.unbind(2)
    return video, text


def score_at_once(clips: Tensor, sentences: Tensor, mask: Tensor) -> Tensor:
    """`AttentionHead.score` in one block, of any size."""
    return _score(*unpack(clips), *unpack(sentences), mask)


def _score(*pair: Tensor) -> Tensor:
    return torch.linalg.vecdot(*pooled_streams(*pair))
