"""From a coarse heat map to a point in each frame."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor


def over_frames(maps: Tensor, frames_per_window: int) -> Tensor:
    """[windows, t, h, w] -> [windows * frames_per_window, h, w]. Windows are joined first, so they blend."""
    joined = maps.flatten(0, 1).float().cpu()
    size = len(maps) * frames_per_window, *joined.shape[1:]
    return F.interpolate(joined[None, None], size, mode="trilinear", align_corners=False)[0, 0]


def enlarge(cells: Tensor, size: tuple[int, int]) -> Tensor:
    """[h, w] -> [height, width], for a `size` of (width, height)."""
    return F.interpolate(cells[None, None], size[::-1], mode="bilinear", align_corners=False)[0, 0]


def peak(cells: Tensor, size: tuple[int, int]) -> tuple[int, int]:
    """Return x and y of the enlarged map's first maximum."""
    y, x = divmod(int(enlarge(cells, size).argmax()), size[0])
    return x, y
