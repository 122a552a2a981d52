"""From a coarse heat map to a point in each frame."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Window(NamedTuple):
    maps: Tensor  # [t, h, w]
    frames: int  # that are real, and not the black after the video's end
    size: tuple[int, int]  # the video's width and height


def over_frames(maps: Tensor, frames_per_window: int) -> Tensor:
    """[windows, t, h, w] -> [windows * frames_per_window, h, w], with neighbours blended."""
    joined = maps.flatten(0, 1).float().cpu()
    size = len(maps) * frames_per_window, *joined.shape[1:]
    return F.interpolate(joined[None, None], size, mode="trilinear", align_corners=False)[0, 0]


def frame_by_frame(
    windows: Iterable[Window], frames_per_window: int
) -> Iterator[tuple[Tensor, tuple[int, int]]]:
    """Yield each frame's cells [h, w] of `over_frames`, and its size, holding three windows."""
    remaining = iter(windows)
    before, current = None, next(remaining, None)
    while current is not None:
        after = next(remaining, None)
        near = [window.maps for window in (before, current, after) if window is not None]
        first = 0 if before is None else frames_per_window
        count = current.frames if after is None else frames_per_window
        for cells in over_frames(torch.stack(near), frames_per_window)[first : first + count]:
            yield cells, current.size
        before, current = current, after


def enlarge(cells: Tensor, size: tuple[int, int]) -> Tensor:
    """[h, w] -> [height, width], for a `size` of (width, height)."""
    return F.interpolate(cells[None, None], size[::-1], mode="bilinear", align_corners=False)[0, 0]


def peak(cells: Tensor, size: tuple[int, int]) -> tuple[int, int]:
    """Return x and y of the enlarged map's first maximum."""
    y, x = divmod(int(enlarge(cells, size).argmax()), size[0])
    return x, y
