"""Boxes: scored ones, their overlap, and the way between an image's pixels and its canvas."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_convert


class Detections(NamedTuple):
    boxes: Tensor  # [N, 4] as x1, y1, x2, y2 in the image's pixels, the best first
    scores: Tensor  # [N], from 0 to 1

    def best(self, top: int | None, threshold: float | None) -> Detections:
        """Return at most `top` boxes that reach `threshold`. With neither, return the best one."""
        if threshold is None:
            return Detections(self.boxes[: top or 1], self.scores[: top or 1])
        count = int((self.scores[:top] >= threshold).sum())
        return Detections(self.boxes[:count], self.scores[:count])


def overlap(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU and the GIoU [...] of paired boxes [..., 4] as x1, y1, x2, y2.

    `second` must have an area. torchvision's paired version adds an epsilon, and waits for the GPU.
    """
    start, end = first.chunk(2, -1)
    other_start, other_end = second.chunk(2, -1)
    shared = _area((torch.minimum(end, other_end) - torch.maximum(start, other_start)).clamp(min=0))
    union = _area(end - start) + _area(other_end - other_start) - shared
    hull = _area(torch.maximum(end, other_end) - torch.minimum(start, other_start))
    return shared / union, shared / union - (hull - union) / hull


def to_canvas(boxes: Tensor, sizes: Tensor, regions: Tensor, canvas: int) -> Tensor:
    """Boxes [..., 4] as x1, y1, x2, y2 in pixels -> cx, cy, w, h in fractions of the canvas.

    sizes: [..., 2], the images' width and height.
    regions: [..., 4], their top, left, height and width on the canvas.
    """
    offset, ratio = _placement(sizes, regions)
    fractions: Tensor = box_convert((boxes * ratio + offset) / canvas, "xyxy", "cxcywh")
    return fractions.float()


def to_picture(boxes: Tensor, sizes: Tensor, regions: Tensor, canvas: int) -> Tensor:
    """Undo `to_canvas`, in float64, and clip to the image."""
    offset, ratio = _placement(sizes, regions)
    corners = (box_convert(boxes.double(), "cxcywh", "xyxy") * canvas - offset) / ratio
    return torch.minimum(corners.clamp(min=0), sizes.tile(2))


def _placement(sizes: Tensor, regions: Tensor) -> tuple[Tensor, Tensor]:
    """Each axis has its own ratio, because the resized sides are rounded."""
    extent, offset = regions.double().flip(-1).chunk(2, -1)
    return offset.tile(2), (extent / sizes).tile(2)


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]
