"""Colour jitter in two halves: a loader draws it, and the device applies it to a whole batch.

A sample's draw is a small tensor, with a row for each step in its own order, in which zeros change
nothing. So all samples pass through the same operations, and a GPU never has to tell the host what
to do next.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch
from torch import Tensor
from torchvision.transforms import ColorJitter

from .images import IMAGENET_MEAN, IMAGENET_STD

STEPS = "brightness", "contrast", "saturation", "hue"
_HUE_ROW = 3  # up to three other steps come before it, and up to three after


def normalise(images: Tensor) -> Tensor:
    """Normalise [..., 3, H, W] in 0..1 by ImageNet's statistics."""
    mean, std = _statistics(images.device)
    return (images - mean).div_(std)


@functools.cache
def _statistics(device: torch.device) -> Tensor:
    """Copying them for each batch would make the host wait for the GPU."""
    with torch.inference_mode(False):
        return torch.tensor([IMAGENET_MEAN, IMAGENET_STD], device=device)[..., None, None]


def jitter_of(steps: Iterable[tuple[str, float]] = ()) -> Tensor:
    """Return the draw [7, 3] of steps under torchvision's names. Without hue it has 3 rows."""
    rows, position = [[0.0] * 3 for _ in range(2 * _HUE_ROW + 1)], 0
    for name, amount in steps:
        if name == "hue":
            position = _HUE_ROW
            rows[position][0] = amount
        else:  # how much of the pixel, of its grey and of the picture's mean grey is added to it
            change = amount - 1
            rows[position] = [
                change,
                -change * (name == "saturation"),
                -change * (name == "contrast"),
            ]
        position += 1
    return torch.tensor(rows)


def draw_jitter(ranges: ColorJitter) -> Tensor:
    """Draw as `ranges` would if it were called on a picture."""
    order, *amounts = ranges.get_params(*(getattr(ranges, name) for name in STEPS))
    return jitter_of(
        (STEPS[step], amounts[step]) for step in order.tolist() if amounts[step] is not None
    )


def jitter(images: Tensor, draws: Tensor, inside: Tensor | None = None) -> Tensor:
    """Return images [B, 3, H, W] in 0..1, recoloured by their draws [B, rows, 3].

    `inside` [B, 1, H, W] marks the picture on a canvas, and only that counts towards its mean.
    """
    if not images.is_cpu:
        return _jitter(images, draws, inside, range(draws.shape[1]))
    # A CPU can look at the draws for free, and is faster on one picture at a time.
    result = images.clone()
    for index in draws.flatten(1).any(1).nonzero()[:, 0].tolist():
        one, rows = slice(index, index + 1), draws[index].any(1).nonzero()[:, 0].tolist()
        result[one] = _jitter(
            images[one].contiguous(), draws[one], None if inside is None else inside[one], rows
        )
    return result


def _jitter(images: Tensor, draws: Tensor, inside: Tensor | None, rows: Iterable[int]) -> Tensor:
    for row in rows:
        first, of_grey, of_mean = draws[:, row].T[..., None, None, None]
        if row == _HUE_ROW:
            images = turn_hue(images, first)
            continue
        red, green, blue = images.split(1, 1)
        grey = (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)
        if inside is None:
            mean = grey.mean((2, 3), keepdim=True)
        else:
            mean = (grey * inside).sum((2, 3), keepdim=True) / inside.sum((2, 3), keepdim=True)
        images = torch.addcmul(grey.mul_(of_grey).add_(of_mean * mean), images, 1 + first).clamp_(
            0, 1
        )
    return images if inside is None else images * inside


def turn_hue(images: Tensor, turn: Tensor) -> Tensor:
    """torchvision's `adjust_hue` for [B, 3, H, W], with a turn [B, 1, 1, 1] for each picture."""
    red, green, blue = images.split(1, 1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    others = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, others) / chroma.clamp(min=1e-8) + 6 * turn
    phase = (sixths + torch.arange(5, 0, -2, device=images.device)[:, None, None]).remainder_(6)
    return value - chroma * torch.minimum(phase, 4 - phase).clamp_(0, 1)
