"""Augmentation. Every image of a sample gets the same draw."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common.colour import STEPS, jitter, jitter_of

from .stages import Batch

VIEWS = "image", "previous", "next", "other"


@dataclass(frozen=True)
class Augmentation:
    """depth_estimation.py explains each entry."""

    mirror: str = "flip"
    colour: str = "jitter"
    crop_height: int | None = None
    crop_width: int | None = None
    min_zoom: float = 0.75
    max_zoom: float = 1.5


def draw_crop(
    height: int, width: int, crop: tuple[int, int], zooms: tuple[float, float]
) -> tuple[int, int, int, int]:
    """Return the zoomed image's height and width, and the crop's top and left in it."""
    zoom = random.uniform(*zooms)

    def draw_start(side: int, kept: int) -> int:
        room = side - math.floor(kept / zoom)  # in pixels before the zoom
        start = math.floor(random.randrange(max(1, room)) * zoom)
        return min(start, math.floor(side * zoom) - kept)

    top = draw_start(height, crop[0])
    left = draw_start(width, crop[1])
    return math.floor(height * zoom), math.floor(width * zoom), top, left


class Recolouring(NamedTuple):
    """A sample's draw, which recolours an image when called; or a batch's, for `apply`."""

    jitter: Tensor  # as in common/colour.py
    curve: Tensor  # [5]: an exponent, a gain, and a further gain for each channel

    def __call__(self, image: Image.Image) -> Image.Image:
        pixels = Recolouring(self.jitter[None], self.curve[None]).apply(to_bytes(image)[None] / 255)
        return Image.fromarray((255 * pixels[0]).round().byte().permute(1, 2, 0).numpy())

    def apply(self, images: Tensor) -> Tensor:
        """Recolour [B, 3, H, W] in 0 to 1 by a batch's draws."""
        if not (images.is_cpu and (self.curve == 1).all()):
            exponent, gain, gains = self.curve[..., None, None].split([1, 1, 3], 1)
            images = images.pow(exponent).mul_(gain).clamp_(max=1).mul_(gains).clamp_(max=1)
        return jitter(images, self.jitter)


def draw_colour(style: str) -> Recolouring:
    """Return a recolouring, which does nothing half of the time."""
    if style == "none" or random.random() < 0.5:
        return Recolouring(jitter_of([]), torch.ones(5))

    if style == "gamma":
        exponent = random.uniform(0.8, 1.2)
        gain = random.uniform(0.5, 2)
        channel_gains = [random.uniform(0.8, 1.2) for _ in range(3)]
        return Recolouring(jitter_of([]), torch.tensor([exponent, gain, *channel_gains]))

    steps = []
    for name in STEPS:
        limits = (-0.1, 0.1) if name == "hue" else (0.8, 1.2)
        steps.append((name, random.uniform(*limits)))
    random.shuffle(steps)
    return Recolouring(jitter_of(steps), torch.ones(5))


def move_measurements(depth: Tensor, height: int, width: int) -> Tensor:
    """Resize depth [H, W] without losing sparse points or blending two surfaces.

    Of the measurements that fall into one pixel, the nearest to its middle is kept.
    """
    rows, columns = depth.nonzero().unbind(1)
    y = (rows + 0.5) * (height / depth.shape[0])
    x = (columns + 0.5) * (width / depth.shape[1])
    places = y.long().clamp(max=height - 1) * width + x.long().clamp(max=width - 1)

    off_middle = (y.frac() - 0.5).abs() + (x.frac() - 0.5).abs()
    least = torch.ones(height * width).scatter_reduce(0, places, off_middle, "amin")
    chosen = off_middle == least[places]
    values = depth[rows[chosen], columns[chosen]]
    moved = torch.zeros(height * width).scatter_reduce(0, places[chosen], values, "amax")
    return moved.view(height, width)


def resize_map(values: Tensor, height: int, width: int, to_be_mirrored: bool) -> Tensor:
    """Resize [H, W] by picking pixels, counted from the side that will be the left one."""
    if to_be_mirrored:
        return resize_map(values.flip(-1), height, width, False).flip(-1)
    rows = torch.arange(height) * values.shape[0] // height
    columns = torch.arange(width) * values.shape[1] // width
    return values[rows[:, None], columns]


def to_bytes(image: Image.Image) -> Tensor:
    """Return [3, H, W] in uint8: a quarter of the traffic between loader and device."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()


def to_floats(batch: Batch) -> Batch:
    """Turn the batch's images into floats from 0 to 1, and apply its `recolouring`, in place."""
    for name, values in batch.items():
        if isinstance(values, Tensor) and values.dtype == torch.uint8:
            batch[name] = values / 255

    recolouring = batch.pop("recolouring", None)
    if recolouring is None:
        return batch

    for names in in_passes([name for name in VIEWS if name in batch], batch["image"]):
        draws = Recolouring(*(stacked([draw] * len(names)) for draw in recolouring))
        recoloured = draws.apply(stacked([batch[name] for name in names]))
        for name, view in zip(names, recoloured.chunk(len(names)), strict=True):
            batch[f"{name}_aug"] = view
    return batch


def in_passes(views: list[str], like: Tensor) -> list[list[str]]:
    """Group views: one by one they fit a CPU's cache, and all at once they save a GPU launches."""
    return [[name] for name in views] if like.is_cpu else [views]


def stacked(batches: list[Tensor]) -> Tensor:
    return torch.cat(batches) if len(batches) > 1 else batches[0]
