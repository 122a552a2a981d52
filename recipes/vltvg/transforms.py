"""From a picture to its canvas: centred for evaluation, or scaled, cropped, jittered and mirrored for training."""

from __future__ import annotations

import random
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import ColorJitter

from common.colour import draw_jitter, jitter, jitter_of

_PAPER_CANVAS = 640  # the lengths below are for this side, and scale with another
_LONG_SIDES, _SHORT_SIDES, _CROP_SIDES = range(448, 641, 32), (400, 500, 600), (384, 600)
_CROP_TRIES = 20
_JITTER = ColorJitter(brightness=0.4, contrast=0.4, saturation=0.4)


@dataclass(frozen=True)
class Augmentation:
    """The probability of each change. Without `scale`, the long side always fills the canvas."""

    crop: float = 0.5
    jitter: float = 0.8
    flip: float = 0.5
    scale: bool = True
    shift: bool = True


def centre(picture: Image.Image, canvas: int) -> tuple[Tensor, Tensor]:
    """Return the uint8 canvas [3, S, S], and the picture's top, left, height and width on it."""
    picture = picture.resize(_fit(*picture.size, canvas), Image.Resampling.BILINEAR)
    return _place(picture, canvas, (canvas - picture.height) // 2, (canvas - picture.width) // 2)


def augment(
    picture: Image.Image, box: np.ndarray, canvas: int, settings: Augmentation, may_crop: bool
) -> tuple[Tensor, Tensor, np.ndarray, bool]:
    """Return what `centre` does, the box [4] as x1, y1, x2, y2 on the canvas, and whether it is mirrored."""
    image, region, box, mirrored, colours = arrange(picture, box, canvas, settings, may_crop)
    return recolour(image[None], region[None], colours[None])[0], region, box, mirrored


def arrange(
    picture: Image.Image, box: np.ndarray, canvas: int, settings: Augmentation, may_crop: bool
) -> tuple[Tensor, Tensor, np.ndarray, bool, Tensor]:
    """`augment` without its colour jitter, and with the draw [3, 3] that `recolour` needs for that."""
    window = np.array([0.0, 0.0, *picture.size])
    if may_crop and random.random() < settings.crop:
        window = _crop_window(window, box)
    start, extent = window[:2], window[2:] - window[:2]
    long_side = canvas * random.choice(_LONG_SIDES) / _PAPER_CANVAS if settings.scale else canvas
    size = _fit(extent[0], extent[1], long_side)
    # One resampling stands for scaling, cropping and scaling again.
    picture = picture.resize(size, Image.Resampling.BILINEAR, tuple(window.tolist()))
    corners = (box.reshape(2, 2) - start).clip(0, extent) * (size / extent)
    colours = (draw_jitter(_JITTER) if random.random() < settings.jitter else jitter_of())[:3]
    if mirrored := random.random() < settings.flip:
        picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        corners[:, 0] = picture.width - corners[::-1, 0]
    left, top = (
        random.randint(0, canvas - side) if settings.shift else (canvas - side) // 2
        for side in size
    )
    return (
        *_place(picture, canvas, top, left),
        (corners + np.array([left, top])).ravel(),
        mirrored,
        colours,
    )


def recolour(images: Tensor, regions: Tensor, colours: Tensor) -> Tensor:
    """Jitter the pictures on uint8 canvases [B, 3, S, S], on whichever device they are."""
    if colours.is_cpu and not colours.any():
        return images
    return (
        jitter(images / 255, colours, on_picture(regions, *images.shape[-2:]))
        .mul_(255)
        .round_()
        .byte()
    )


def on_picture(regions: Tensor, height: int, width: int) -> Tensor:
    """[B, 4] as top, left, height, width -> [B, 1, H, W], true on the picture."""
    top, left, rows, columns = regions.T[:, :, None, None, None]
    y, x = (
        torch.arange(height, device=regions.device)[:, None],
        torch.arange(width, device=regions.device),
    )
    return ((y >= top) & (y < top + rows)) & ((x >= left) & (x < left + columns))


def _crop_window(whole: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return a part of the picture, as x1, y1, x2, y2, that keeps half of the box; failing that, all of it."""
    sides = np.rint(whole[2:] * random.choice(_SHORT_SIDES) / whole[2:].min()).astype(int)
    corners = box.reshape(2, 2)
    for _ in range(_CROP_TRIES):
        extent = np.array(
            [random.randint(_CROP_SIDES[0], min(side, _CROP_SIDES[1])) for side in sides]
        )
        start = np.array([random.randint(0, room) for room in sides - extent])
        window = np.stack([start, start + extent]) / sides * whole[2:]
        if np.ptp(corners.clip(*window), axis=0).prod() >= 0.5 * np.ptp(corners, axis=0).prod():
            return window.ravel()
    return whole


def _fit(width: float, height: float, long_side: float) -> tuple[int, int]:
    ratio = long_side / max(width, height)
    return max(1, round(width * ratio)), max(1, round(height * ratio))


def _place(picture: Image.Image, canvas: int, top: int, left: int) -> tuple[Tensor, Tensor]:
    pixels = np.zeros((canvas, canvas, 3), np.uint8)
    pixels[top : top + picture.height, left : left + picture.width] = np.asarray(picture)
    return torch.from_numpy(pixels).permute(2, 0, 1), torch.tensor(
        [top, left, picture.height, picture.width]
    )
