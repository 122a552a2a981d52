"""The losses, and the baseline's gradient modulation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .model import Modulate, Output


def action_loss(
    output: Output,
    labels: Tensor,
    label_weight: float = 1.0,
    mask_weight: float = 1.0,
    smoothing: float = 0.1,
) -> dict[str, Tensor]:
    """Return each clip's `loss` [N] and its two weighted components."""
    label = label_weight * F.cross_entropy(
        output.logits.float(), labels, reduction="none", label_smoothing=smoothing
    )
    mask = mask_weight * output.reconstruction
    return {"loss": label + mask, "label_loss": label, "mask_loss": mask}


@dataclass
class Modulation:
    """One step's factors on each modality's gradients: below 1 for those that do well alone."""

    alpha: float
    total: Callable[[Tensor], Tensor]  # sums over the processes
    scores: Tensor | None = None  # [M], of this process's clips

    def for_batch(self, labels: Tensor) -> Modulate | None:
        """Return the model's `modulate` argument for a micro-batch. An alpha of 0 has none."""
        return partial(self.factors, labels) if self.alpha else None

    def gather(self, labels: Tensor, own_logits: Tensor) -> Tensor:
        """Count a micro-batch ahead of the step. Only gradient accumulation needs this."""
        clips = torch.arange(len(labels), device=labels.device)
        scores = own_logits.float().softmax(2)[clips, :, labels].sum(0)
        self.scores = scores if self.scores is None else self.scores + scores
        return torch.ones_like(scores)

    def factors(self, labels: Tensor, own_logits: Tensor) -> Tensor:
        """Return the global batch's [M], from `labels` [N] and each modality's logits [N, M, C]."""
        if self.scores is None:
            self.gather(labels, own_logits)
        assert self.scores is not None
        scores = self.total(self.scores)
        return 1 - torch.tanh(self.alpha * (scores / scores.mean() - 1))
