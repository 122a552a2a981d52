"""L1 and generalised IoU on the boxes of every decoder stage."""

from __future__ import annotations

from torch import Tensor
from torchvision.ops import box_convert

from .boxes import overlap


def box_errors(boxes: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Boxes [stages, B, 4] and target [B, 4] as cx, cy, w, h -> L1 and 1 - GIoU, each [stages]."""
    _, giou = overlap(box_convert(boxes, "cxcywh", "xyxy"), box_convert(target, "cxcywh", "xyxy"))
    return (boxes - target).abs().sum(-1).mean(-1), (1 - giou).mean(-1)


def grounding_loss(
    boxes: Tensor, target: Tensor, l1_weight: float, giou_weight: float
) -> dict[str, Tensor]:
    """Return the loss summed over the stages, and for the log its parts.

    Those are the last stage's unweighted `l1` and `giou`, and the other stages' `aux_loss`.
    Every micro-batch has the same size, so the mean of their losses is the global batch's.
    """
    l1, giou = box_errors(boxes, target)
    stages = l1_weight * l1 + giou_weight * giou
    return {"loss": stages.sum(), "l1": l1[-1], "giou": giou[-1], "aux_loss": stages[:-1].sum()}
