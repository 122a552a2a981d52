"""The contrastive loss of both models, with negatives from the whole global batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from common.step import Step

Score = Callable[[Tensor, Tensor, Tensor], Tensor]  # clips, sentences and their mask -> [B, N]
Loss = Callable[[Tensor], Tensor]  # the global batch's scores [B, B * K] -> a number


def mil_nce(scores: Tensor) -> Tensor:
    """Return the loss of scores [B, B * K]. Columns iK to iK + K - 1 are clip i's candidates."""
    scores = scores.unflatten(1, (len(scores), -1))  # [B, B, K]

    # As in the paper, the positives stand twice in the denominator, which puts the floor at ln 2.
    everything = torch.cat([scores, scores.transpose(0, 1)], 1).flatten(1).logsumexp(1)
    positives = scores.diagonal().T.logsumexp(1)
    return (everything - positives).mean()


def micro_batch_losses(
    model: nn.Module, step: Step, score: Score, loss: Loss, video_frozen: bool
) -> Iterator[tuple[dict[str, Any], Tensor]]:
    """Yield each micro-batch with its part of `loss`. Their gradients add up to the global one.

    The loss needs the whole global batch at once. With several micro-batches, a first pass makes
    their embeddings without a graph, and a second carries the loss's gradient into the model.
    """
    one_pass = len(step.batches) == 1
    with torch.set_grad_enabled(one_pass):
        outputs = [model(**batch["inputs"]) for batch in step]

    masks = [batch["inputs"]["mask"] for batch in step.batches]
    shares = share_out(outputs, masks, score, step.concat, loss)

    for batch, (clips, sentences, grid), share in zip(step, outputs, shares, strict=True):
        if not one_pass:
            inputs = dict(batch["inputs"])
            if video_frozen:  # the encoder would only compute the same again
                inputs["grid"] = grid
            clips, sentences, _ = model(**inputs)
        yield batch, share.loss(clips, sentences)


@dataclass
class Share:
    """A micro-batch's part of the global loss, and that loss's gradients at its embeddings."""

    value: Tensor
    clip_gradient: Tensor
    sentence_gradient: Tensor

    def loss(self, clips: Tensor, sentences: Tensor) -> Tensor:
        """Return a number that has this value, and gives these embeddings those gradients."""
        linear = (clips * self.clip_gradient).sum() + (sentences * self.sentence_gradient).sum()
        return self.value + (linear - linear.detach())


def share_out(
    outputs: Sequence[Sequence[Tensor]],
    masks: Sequence[Tensor],
    score: Score,
    concat: Callable[[Tensor], Tensor],
    loss: Loss = mil_nce,
) -> list[Share]:
    """Return a share for each of this process's micro-batches.

    outputs: for each micro-batch, the embeddings of its clips and then those of its sentences.
    concat: joins the rows of all processes, with gradients.
    """
    if not outputs:
        return []
    clips = torch.cat([output[0].detach().float() for output in outputs]).requires_grad_()
    sentences = torch.cat([output[1].detach().float() for output in outputs]).requires_grad_()

    # A process scores its own clips against everyone's sentences.
    all_sentences = concat(sentences)
    all_masks = concat(torch.cat(list(masks)).byte()).bool()
    scores = concat(score(clips, all_sentences, all_masks))

    # Every process computes the whole loss, and their parts must add up to it.
    own_part = loss(scores) * len(clips) / len(scores)
    at_clips, at_sentences = torch.autograd.grad(own_part, [clips, sentences])

    count = len(outputs)
    gradients = zip(at_clips.chunk(count), at_sentences.chunk(count), strict=True)
    return [Share(own_part.detach() / count, *pair) for pair in gradients]
