"""Depth hints (Watson et al., ICCV 2019): disparity by classical matching, made on demand."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common.cache import ArrayCache, stamp

from .frame import Frame
from .geometry import shift_rows
from .lens import opencv
from .loss import ColourError
from .transforms import to_bytes

HEIGHT, WIDTH = 320, 1024  # at which the authors match
REACHES = 64, 96, 128, 160  # the disparities that each matcher searches, at that width
_BLOCKS = 1, 2  # the authors' third size, 3, gives the same maps as 2
_STEPS = 16  # of OpenCV's disparities, in one pixel


def require_opencv() -> Any:
    return opencv("depth hints are made by stereo matching")


def load_hints(frame: Frame, target: Path, other: Path, cache: Path | None) -> Tensor:
    """Return the disparity [h, w] of one of a frame's views in its own pixels, with 0 for holes."""
    is_left = frame.is_left == (target == frame.image)

    def make() -> np.ndarray:
        views = [frame.load(path) for path in (target, other)]
        # Enlarging a smaller image would cost time, and find nothing more.
        size = min(max(views[0].width, 64), WIDTH), min(views[0].height, HEIGHT)
        first, second = (to_bytes(view.resize(size, Image.Resampling.LANCZOS)) for view in views)
        reaches = sorted({16 * math.ceil(reach * size[0] / WIDTH / 16) for reach in REACHES})
        return (_STEPS * fuse(first, second, is_left, reaches)).short().numpy()

    key = f"hints {target.resolve()} {other.resolve()} {is_left}"
    if frame.camera and frame.camera.lenses:
        key += f" {frame.camera} {frame.camera.lenses}"
    return torch.tensor(ArrayCache(cache).get(key, stamp([target, other]), make)) / _STEPS


def fuse(target: Tensor, other: Tensor, is_left: bool, reaches: Sequence[int]) -> Tensor:
    """Two 8-bit views [3, H, W] -> at each pixel, the matchers' disparity that rebuilds it best."""
    source = other[None] / 255
    error_of = ColourError(target[None] / 255)
    direction = torch.tensor([-1.0 if is_left else 1.0])

    best = torch.zeros(1, 1, *target.shape[1:])
    least = torch.full_like(best, math.inf)
    for block in _BLOCKS:
        for reach in reaches:
            disparity = match(target, other, is_left, block, reach)[None, None]
            rebuilt = shift_rows(source, direction * disparity)
            error = error_of(fill_holes(rebuilt, source, disparity > 0, direction))
            best = torch.where(error < least, disparity, best)  # holes compete too
            least = torch.minimum(error, least)
    return best[0, 0]


def match(target: Tensor, other: Tensor, is_left: bool, block: int, reach: int) -> Tensor:
    """Two 8-bit views [3, H, W] -> disparity [H, W] by semi-global matching, with 0 for holes."""
    if not is_left:
        return match(target.flip(-1), other.flip(-1), True, block, reach).flip(-1)

    matcher = require_opencv().StereoSGBM_create(
        minDisparity=0,
        numDisparities=reach,
        blockSize=block,
        P1=36,
        P2=288,
        preFilterCap=63,
        uniquenessRatio=10,
        speckleWindowSize=100,
        speckleRange=16,
    )
    views = [view.permute(1, 2, 0).contiguous().numpy() for view in (target, other)]
    return torch.from_numpy(matcher.compute(*views)).clamp(min=0) / _STEPS


def fill_holes(rebuilt: Tensor, source: Tensor, known: Tensor, baseline: Tensor) -> Tensor:
    """Give holes in a warped view [B, 3, H, W] the colour of the source's top left or right pixel.

    The originals' warp reads that pixel at depth 0, and so it enters the errors beside each hole.
    """
    leftwards = baseline.view(-1, 1, 1, 1) < 0
    corner = torch.where(leftwards, source[..., :1, :1], source[..., :1, -1:])
    return torch.where(known, rebuilt, corner)
