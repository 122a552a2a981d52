"""From a picture and its labels to the model's input and target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch import Tensor
from torchvision.transforms import ColorJitter, v2

from common import colour

_JITTER = ColorJitter(brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1)


def resize(image: Image.Image, boxes: np.ndarray, size: int) -> tuple[Tensor, Tensor]:
    """Return the picture as [3, size, size] in 0..1, and its boxes [K, 4] in those pixels."""
    scale = np.array([size / image.width, size / image.height] * 2)
    # A huge image goes channel by channel, as its floats would take gigabytes.
    parts = map(image.getchannel, range(3)) if image.width * image.height > 20_000_000 else [image]
    stretched = torch.cat(
        [_stretch(v2.functional.pil_to_tensor(part).float().div_(255), size) for part in parts]
    )
    return stretched, torch.from_numpy(boxes * scale).float()


def normalise(image: Tensor) -> Tensor:
    return colour.normalise(image)


def density_map(
    points: np.ndarray, object_size: Sequence[float], image_size: tuple[int, int], size: int
) -> Tensor:
    """Return a target [1, size, size] that sums to the number of points [N, 2]. Both sizes are (width, height)."""
    scale = size / np.array(image_size)
    columns, rows = np.clip(points * scale, 0, size - 1).astype(int).T
    dots = np.zeros((size, size), np.float32)
    np.add.at(dots, (rows, columns), 1)
    # SciPy's border repeats the edge pixel, which keeps the mass of objects near it.
    return torch.from_numpy(gaussian_filter(dots, (np.asarray(object_size) * scale / 8)[::-1]))[
        None
    ]


@dataclass(frozen=True)
class Layout:
    """How a sample is arranged: one picture, or with `tiles` (see `tile`) a mosaic of four. Each may be flipped."""

    flipped: list[bool]
    tiles: tuple[float, float] | None = None

    def move(self, boxes: Tensor, size: int) -> Tensor:
        boxes = _mirror(boxes, size) if self.flipped[0] else boxes
        return boxes / torch.tensor(self.tiles * 2) if self.tiles else boxes

    def arrange(self, copies: Sequence[Tensor], density: Tensor) -> tuple[Tensor, Tensor]:
        """Return the picture [3, S, S] from a copy for each of `flipped`, and its density [1, S, S]."""
        if self.tiles is None:
            return (
                (copies[0].flip(-1), density.flip(-1)) if self.flipped[0] else (copies[0], density)
            )
        size, (tile_x, tile_y) = density.shape[-1], self.tiles

        def mosaic(parts: Sequence[Tensor]) -> Tensor:
            a, b, c, d = (
                part.flip(-1) if flip else part
                for part, flip in zip(parts, self.flipped, strict=True)
            )
            whole = torch.cat([torch.cat([a, b], 2), torch.cat([c, d], 2)], 1)
            return whole[:, : int(size * tile_y), : int(size * tile_x)]

        cropped = mosaic([density] * 4)
        shrunk = _stretch(cropped, size)
        return _stretch(mosaic(copies), size), shrunk * (
            cropped.sum() / shrunk.sum().clamp(min=1e-20)
        )


def draw(tiling: float, jitter: float, flip: float = 0.5) -> tuple[Layout, Tensor]:
    """Return a layout, which is a mosaic with probability `tiling`, and the colour jitter of each of its pictures."""
    if torch.rand(()) < tiling:
        layout = Layout((torch.rand(4) < flip).tolist(), tuple((1 + torch.rand(2)).tolist()))
    else:
        layout = Layout([bool(torch.rand(()) < flip)])
    draws = [
        colour.draw_jitter(_JITTER) if torch.rand(()) < jitter else colour.jitter_of()
        for _ in layout.flipped
    ]
    return layout, torch.stack(draws)


def augment_batch(
    images: Tensor, densities: Tensor, layouts: list[Layout], colours: Tensor
) -> tuple[Tensor, Tensor]:
    """Carry out the draws of images [B, 3, S, S] in 0..1 and densities [B, 1, S, S]. `colours` are joined."""
    counts = [len(layout.flipped) for layout in layouts]
    copies = torch.cat(
        [image.expand(count, -1, -1, -1) for image, count in zip(images, counts, strict=True)]
    )
    parts = [part.unbind() for part in colour.jitter(copies, colours).split(counts)]
    pictures, targets = zip(*map(Layout.arrange, layouts, parts, densities), strict=True)
    return torch.stack(pictures), torch.stack(targets)


def augment(
    image: Tensor, density: Tensor, boxes: Tensor, tiling: float, jitter: float, flip: float = 0.5
) -> tuple[Tensor, Tensor, Tensor]:
    """Jitter and mirror one sample, as a mosaic with probability `tiling`. Shapes stay as they are."""
    layout, colours = draw(tiling, jitter, flip)
    images, densities = augment_batch(image[None], density[None], [layout], colours)
    return images[0], densities[0], layout.move(boxes, image.shape[-1])


def tile(
    copies: list[Tensor],
    density: Tensor,
    boxes: Tensor,
    flipped: list[bool],
    tile_x: float,
    tile_y: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Shrink the top-left tile_x by tile_y pictures of a 2x2 mosaic to one picture. Its lists run row by row."""
    layout = Layout(flipped, (tile_x, tile_y))
    return *layout.arrange(copies, density), layout.move(boxes, density.shape[-1])


def _stretch(maps: Tensor, size: int) -> Tensor:
    # Released weights depend on the square stretch, without aligned corners and without antialiasing.
    return F.interpolate(
        maps[None], (size, size), mode="bilinear", align_corners=False, antialias=False
    )[0]


def _mirror(boxes: Tensor, width: int) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.stack([width - x2, y1, width - x1, y2], -1)
