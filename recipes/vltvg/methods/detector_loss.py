"""Losses on a detector's K candidates for a phrase. Boxes are corners in fractions of the image."""

from __future__ import annotations

import torch
from torch import Tensor
from torchvision.ops import box_convert, sigmoid_focal_loss

from ..boxes import overlap
from .detector_model import Ranked


def ranking_loss(ranked: Ranked, target: Tensor) -> Tensor:
    """Minus the log of the softmax mass on the boxes that match `target` [B, 4].

    Where no box has an IoU above 0.5, the closest counts.
    """
    iou, _ = overlap(ranked.boxes.detach().clamp(0, 1), target[:, None])
    is_right = (iou > 0.5) | (iou == iou.amax(-1, keepdim=True))
    on_right = ranked.ranks.masked_fill(~is_right, -torch.inf)
    return (ranked.ranks.logsumexp(-1) - on_right.logsumexp(-1)).mean()


def detection_losses(
    ranked: Ranked, target: Tensor, l1_weight: float, giou_weight: float
) -> dict[str, Tensor]:
    """DETR's losses for one object: the cheapest candidate learns its box, and to score alone."""
    boxes = box_convert(ranked.boxes, "xyxy", "cxcywh")
    l1 = (boxes - box_convert(target, "xyxy", "cxcywh")[:, None]).abs().sum(-1)
    iou, giou = overlap(ranked.boxes, target[:, None])

    cost = l1_weight * l1 + giou_weight * (1 - giou) - ranked.logits.sigmoid()
    match = cost.argmin(-1, keepdim=True)
    is_match = torch.zeros_like(cost).scatter(-1, match, 1.0)

    # Another good box on the same object is not wrong: suppression removes it.
    focal = sigmoid_focal_loss(ranked.logits, is_match)
    focal = focal.masked_fill((iou > 0.5) & (is_match == 0), 0)
    return {
        "focal": focal.sum(-1).mean(),
        "l1": l1.gather(-1, match).mean(),
        "giou": (1 - giou).gather(-1, match).mean(),
    }
