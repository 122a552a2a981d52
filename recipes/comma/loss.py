"""The contrastive loss of both models, with negatives from the whole global batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


def mil_nce(scores: Tensor) -> Tensor:
    """Return the loss of scores [B, B * K], where columns iK to iK + K - 1 are clip i's candidate captions."""
    scores = scores.unflatten(1, (len(scores), -1))
    # Comparable losses depend on the positives standing twice in the denominator, which puts the floor at ln 2.
    everything = torch.cat([scores, scores.transpose(0, 1)], 1).flatten(1).logsumexp(1)
    return (everything - scores.diagonal().T.logsumexp(1)).mean()


@dataclass
class Share:
    """A micro-batch's part of the global loss, and the global loss's gradients at its codes."""

    value: Tensor
    gradients: tuple[Tensor, Tensor]

    def loss(self, clips: Tensor, sentences: Tensor) -> Tensor:
        """Return a number that has this value, and gives these codes those gradients."""
        linear = (clips * self.gradients[0]).sum() + (sentences * self.gradients[1]).sum()
        return self.value + (linear - linear.detach())


def share_out(
    codes: Sequence[Sequence[Tensor]],
    masks: Sequence[Tensor],
    score: Callable[[Tensor, Tensor, Tensor], Tensor],
    concat: Callable[[Tensor], Tensor],
) -> list[Share]:
    """Return a share for each of this process's micro-batches, from their clips' and sentences' codes.

    A process scores its own clips against everyone's sentences. `concat` joins all processes' rows, with gradients.
    """
    if not codes:
        return []
    clips, sentences = (
        torch.cat([pair[side].detach().float() for pair in codes]).requires_grad_()
        for side in (0, 1)
    )
    scores = concat(score(clips, concat(sentences), concat(torch.cat(list(masks)).byte()).bool()))
    loss = (
        mil_nce(scores) * len(clips) / len(scores)
    )  # every process computes it, and the parts must add up to it
    gradients = (
        gradient.chunk(len(codes)) for gradient in torch.autograd.grad(loss, [clips, sentences])
    )
    return [Share(loss.detach() / len(codes), pair) for pair in zip(*gradients, strict=True)]
