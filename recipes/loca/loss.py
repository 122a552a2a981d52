"""LOCA's object-normalised loss."""

from __future__ import annotations

from torch import Tensor


def squared_errors(maps: Tensor, target: Tensor) -> Tensor:
    """[B, heads] from maps [B, heads, H, W] and target [B, 1, H, W]."""
    return (maps.float() - target.float()).square().sum((2, 3))


def counting_loss(errors: Tensor, objects: Tensor, aux_weight: float) -> dict[str, Tensor]:
    """Return the loss and its parts from `squared_errors` [B, heads]; head 0 is the main one.

    `objects` is the count in the global batch, so the losses of its parts add up to its loss.
    """
    per_head = errors.sum(0) / objects.clamp(min=1)  # a batch may hold no object at all
    main = per_head[0]
    aux = aux_weight * per_head[1:].sum()
    return {"loss": main + aux, "main_loss": main, "aux_loss": aux}
