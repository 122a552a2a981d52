"""From a picture and its labels to the model's input and target."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch import Tensor
from torchvision.transforms import v2

from common.images import IMAGENET_MEAN, IMAGENET_STD

_JITTER = v2.ColorJitter(brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1)


def resize(image: Image.Image, boxes: np.ndarray, size: int) -> tuple[Tensor, Tensor]:
    """Return the picture as [3, size, size] in 0..1, and its boxes [K, 4] in those pixels."""
    scale = np.array([size / image.width, size / image.height] * 2)
    return _stretch(v2.functional.pil_to_tensor(image) / 255, size), torch.from_numpy(boxes * scale).float()


def normalise(image: Tensor) -> Tensor:
    normalised: Tensor = v2.functional.normalize(image, list(IMAGENET_MEAN), list(IMAGENET_STD))
    return normalised


def density_map(points: np.ndarray, object_size: Sequence[float], image_size: tuple[int, int], size: int) -> Tensor:
    """Return a target [1, size, size] that sums to the number of points [N, 2]. Both sizes are (width, height)."""
    scale = size / np.array(image_size)
    columns, rows = np.clip(points * scale, 0, size - 1).astype(int).T
    dots = np.zeros((size, size), np.float32)
    np.add.at(dots, (rows, columns), 1)
    # SciPy's border repeats the edge pixel, which keeps the mass of objects near it.
    return torch.from_numpy(gaussian_filter(dots, (np.asarray(object_size) * scale / 8)[::-1]))[None]


def augment(
    image: Tensor, density: Tensor, boxes: Tensor, tiling: float, jitter: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Jitter and mirror a sample, as a mosaic with probability `tiling`. Shapes stay as they are."""

    def recoloured() -> Tensor:
        return _JITTER(image) if torch.rand(()) < jitter else image

    if torch.rand(()) < tiling:
        flipped, factors = (torch.rand(4) < 0.5).tolist(), (1 + torch.rand(2)).tolist()
        return tile([recoloured() for _ in range(4)], density, boxes, flipped, *factors)
    if torch.rand(()) < 0.5:
        return recoloured().flip(-1), density.flip(-1), _mirror(boxes, image.shape[-1])
    return recoloured(), density, boxes


def tile(
    copies: list[Tensor], density: Tensor, boxes: Tensor, flipped: list[bool], tile_x: float, tile_y: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Shrink the top-left tile_x by tile_y pictures of a 2x2 mosaic to one picture. Its lists run row by row."""
    size = density.shape[-1]

    def mosaic(parts: list[Tensor]) -> Tensor:
        a, b, c, d = (part.flip(-1) if flip else part for part, flip in zip(parts, flipped, strict=True))
        return torch.cat([torch.cat([a, b], 2), torch.cat([c, d], 2)], 1)[:, : int(size * tile_y), : int(size * tile_x)]

    cropped = mosaic([density] * 4)
    shrunk = _stretch(cropped, size)
    shrunk = shrunk * (cropped.sum() / shrunk.sum()) if shrunk.any() else shrunk
    boxes = _mirror(boxes, size) if flipped[0] else boxes
    return _stretch(mosaic(copies), size), shrunk, boxes / torch.tensor([tile_x, tile_y] * 2)


def _stretch(maps: Tensor, size: int) -> Tensor:
    # Released weights depend on the square stretch, without aligned corners and without antialiasing.
    return F.interpolate(maps[None], (size, size), mode="bilinear", align_corners=False, antialias=False)[0]


def _mirror(boxes: Tensor, width: int) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.stack([width - x2, y1, width - x1, y2], -1)
