"""L1 and generalised IoU on the boxes of every decoder stage."""

from __future__ import annotations

from torch import Tensor
from torchvision.ops import box_convert

from .boxes import overlap


def box_errors(boxes: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return L1 and 1 - GIoU, each [stages], from boxes [stages, B, 4] and target [B, 4] as cx, cy, w, h."""
    _, giou = overlap(box_convert(boxes, "cxcywh", "xyxy"), box_convert(target, "cxcywh", "xyxy"))
    return (boxes - target).abs().sum(-1).mean(-1), (1 - giou).mean(-1)


def grounding_loss(
    boxes: Tensor, target: Tensor, l1_weight: float, giou_weight: float
) -> dict[str, Tensor]:
    """Return the loss summed over the stages given, the last stage's unweighted terms, and the others' share.

    Every micro-batch has the same size, so the mean of their losses is the global batch's.
    """
    l1, giou = box_errors(boxes, target)
    stages = l1_weight * l1 + giou_weight * giou
    return {"loss": stages.sum(), "l1": l1[-1], "giou": giou[-1], "aux_loss": stages[:-1].sum()}
