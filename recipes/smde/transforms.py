"""Augmentation. Every picture of a sample gets the same draw."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torchvision.transforms.functional as TF
from PIL import Image
from torch import Tensor

from .stages import Batch


@dataclass(frozen=True)
class Augmentation:
    """depth_estimation.py explains each entry."""

    mirror: str = "flip"
    colour: str = "jitter"
    crop_height: int | None = None
    crop_width: int | None = None
    min_zoom: float = 0.75
    max_zoom: float = 1.5


def draw_crop(height: int, width: int, crop: tuple[int, int], zooms: tuple[float, float]) -> tuple[int, int, int, int]:
    """Return the zoomed picture's height and width, and the crop's top and left in it."""
    zoom = random.uniform(*zooms)
    sides = [math.floor(side * zoom) for side in (height, width)]
    top, left = (
        min(math.floor(random.randrange(max(1, side - math.floor(part / zoom))) * zoom), zoomed - part)
        for side, part, zoomed in zip((height, width), crop, sides, strict=True)
    )
    return sides[0], sides[1], top, left


def draw_colour(style: str) -> Callable[[Image.Image], Image.Image]:
    """Return a recolouring, which does nothing half of the time."""
    if style == "none" or random.random() < 0.5:
        return lambda image: image
    if style == "gamma":
        curve = (np.linspace(0, 1, 256) ** random.uniform(0.8, 1.2) * random.uniform(0.5, 2)).clip(max=1)
        table = np.concatenate([(curve * random.uniform(0.8, 1.2)).clip(max=1) for _ in range(3)])
        return lambda image: image.point(np.rint(255 * table).astype(int).tolist())
    steps = [(f, random.uniform(0.8, 1.2)) for f in (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation)]
    steps.append((TF.adjust_hue, random.uniform(-0.1, 0.1)))
    random.shuffle(steps)

    def jitter(image: Image.Image) -> Image.Image:
        for adjust, amount in steps:
            image = adjust(image, amount)
        return image

    return jitter


def to_bytes(image: Image.Image) -> Tensor:
    """Return [3, H, W] in uint8: a quarter of the traffic between loader and device."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()


def to_floats(batch: Batch) -> Batch:
    """Turn the batch's pictures into floats from 0 to 1, in place, on whichever device they are."""
    batch.update({name: v / 255 for name, v in batch.items() if isinstance(v, Tensor) and v.dtype == torch.uint8})
    return batch
