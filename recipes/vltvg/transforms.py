"""From an image to its canvas: centred for evaluation, or augmented for training."""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import ColorJitter

from common.colour import draw_jitter, jitter, jitter_of

_PAPER_CANVAS = 640  # the lengths below are for this side, and scale with another
_LONG_SIDES = range(448, 641, 32)
_SHORT_SIDES = (400, 500, 600)  # before a crop
_CROP_SIDES = (384, 600)  # the least and the most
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


def centre(image: Image.Image, canvas: int) -> tuple[Tensor, Tensor]:
    """Return the uint8 canvas [3, S, S], and the image's top, left, height and width on it."""
    image = image.resize(_fit(*image.size, canvas), Image.Resampling.BILINEAR)
    return _place(image, canvas, (canvas - image.height) // 2, (canvas - image.width) // 2)


class Placed(NamedTuple):
    """An augmented image on its canvas. Its colour jitter has been drawn, but not applied."""

    image: Tensor  # [3, S, S] in uint8
    region: Tensor  # [4], the image's top, left, height and width on the canvas
    box: np.ndarray  # [4] as x1, y1, x2, y2 on the canvas
    mirrored: bool
    colours: Tensor  # [3, 3], for `recolour`

    def recoloured(self) -> Tensor:
        return recolour(self.image[None], self.region[None], self.colours[None])[0]


def arrange(
    image: Image.Image, box: np.ndarray, canvas: int, settings: Augmentation, may_crop: bool
) -> Placed:
    """Crop, scale, mirror and shift an image with its box [4], which is x1, y1, x2, y2."""
    window = np.array([0.0, 0.0, *image.size])
    if may_crop and random.random() < settings.crop:
        window = _crop_window(window, box)
    start = window[:2]
    extent = window[2:] - start

    # One resampling stands for scaling, cropping and scaling again.
    long_side: float = canvas
    if settings.scale:
        long_side = canvas * random.choice(_LONG_SIDES) / _PAPER_CANVAS
    size = _fit(extent[0], extent[1], long_side)
    image = image.resize(size, Image.Resampling.BILINEAR, tuple(window.tolist()))
    corners = (box.reshape(2, 2) - start).clip(0, extent) * (size / extent)

    colours = draw_jitter(_JITTER) if random.random() < settings.jitter else jitter_of()

    mirrored = random.random() < settings.flip
    if mirrored:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        corners[:, 0] = image.width - corners[::-1, 0]

    room = [canvas - side for side in size]
    if settings.shift:
        left, top = (random.randint(0, spare) for spare in room)
    else:
        left, top = (spare // 2 for spare in room)
    pixels, region = _place(image, canvas, top, left)
    corners = corners + np.array([left, top])
    return Placed(pixels, region, corners.ravel(), mirrored, colours[:3])  # without hue, three rows


def recolour(images: Tensor, regions: Tensor, colours: Tensor) -> Tensor:
    """Jitter the images on uint8 canvases [B, 3, S, S], on whichever device they are."""
    if colours.is_cpu and not colours.any():
        return images
    inside = on_picture(regions, *images.shape[-2:])
    return jitter(images / 255, colours, inside).mul_(255).round_().byte()


def on_picture(regions: Tensor, height: int, width: int) -> Tensor:
    """[B, 4] as top, left, height, width -> [B, 1, H, W], true on the image."""
    top, left, rows, columns = regions.T[:, :, None, None, None]
    y = torch.arange(height, device=regions.device)[:, None]
    x = torch.arange(width, device=regions.device)
    return ((y >= top) & (y < top + rows)) & ((x >= left) & (x < left + columns))


def _crop_window(whole: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return a part of the image, as x1, y1, x2, y2, that keeps half of the box, or else all."""
    sides = np.rint(whole[2:] * random.choice(_SHORT_SIDES) / whole[2:].min()).astype(int)
    corners = box.reshape(2, 2)
    for _ in range(_CROP_TRIES):
        extent = np.array(
            [random.randint(_CROP_SIDES[0], min(side, _CROP_SIDES[1])) for side in sides]
        )
        start = np.array([random.randint(0, room) for room in sides - extent])
        window = np.stack([start, start + extent]) / sides * whole[2:]
        kept_area = np.ptp(corners.clip(*window), axis=0).prod()
        if kept_area >= 0.5 * np.ptp(corners, axis=0).prod():
            return window.ravel()
    return whole


def _fit(width: float, height: float, long_side: float) -> tuple[int, int]:
    ratio = long_side / max(width, height)
    return max(1, round(width * ratio)), max(1, round(height * ratio))


def _place(image: Image.Image, canvas: int, top: int, left: int) -> tuple[Tensor, Tensor]:
    pixels = np.zeros((canvas, canvas, 3), np.uint8)
    pixels[top : top + image.height, left : left + image.width] = np.asarray(image)
    region = torch.tensor([top, left, image.height, image.width])
    return torch.from_numpy(pixels).permute(2, 0, 1), region
