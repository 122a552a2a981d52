"""From an image and its labels to LOCA's input and target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms import ColorJitter, v2

from common import colour

_JITTER = ColorJitter(brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1)
_HUGE = 20_000_000  # pixels, whose floats would take gigabytes


def resize(image: Image.Image, boxes: np.ndarray, size: int) -> tuple[Tensor, Tensor]:
    """Return the image as [3, size, size] in 0..1, and its boxes [K, 4] in those pixels."""

    def stretched(part: Image.Image) -> Tensor:
        return stretch(v2.functional.pil_to_tensor(part).float().div_(255), size)

    if image.width * image.height > _HUGE:
        pixels = torch.cat([stretched(image.getchannel(channel)) for channel in range(3)])
    else:
        pixels = stretched(image)
    scale = np.array([size / image.width, size / image.height] * 2)
    return pixels, torch.from_numpy(boxes * scale).float()


def density_map(
    points: np.ndarray, object_size: Sequence[float], image_size: tuple[int, int], size: int
) -> Tensor:
    """Return a target [1, size, size] that sums to the number of points [N, 2].

    `object_size` and `image_size` are (width, height).
    """
    scale = size / np.array(image_size)
    columns, rows = np.clip(points * scale, 0, size - 1).astype(int).T
    dots = np.zeros((size, size), np.float32)
    np.add.at(dots, (rows, columns), 1)

    # SciPy's border repeats the edge pixel, which keeps the mass of objects near it.
    sigma_x, sigma_y = np.asarray(object_size) * scale / 8
    return torch.from_numpy(scipy.ndimage.gaussian_filter(dots, (sigma_y, sigma_x)))[None]


def blank_image(like: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Return an image with nothing in it: empty glass, a dark field, or one of `like`'s colours."""
    pixels = np.asarray(like.resize((16, 16), Image.Resampling.NEAREST)).reshape(-1, 3)
    shades = [rng.choice(pixels), pixels.max(0), pixels.min(0), np.full(3, rng.uniform(0, 255))]
    shade = shades[rng.integers(len(shades))]

    # Uneven light, and a sensor's noise. An enormous image need not be made at its own size.
    width, height = min(like.width, 1024), min(like.height, 1024)
    light = np.linspace(-1, 1, width)[:, None] * rng.uniform(-10, 10)
    noise = rng.normal(0, rng.uniform(0, 8), (height, width, rng.choice([1, 3])))
    return Image.fromarray((shade + light + noise).clip(0, 255).astype(np.uint8))


@dataclass(frozen=True)
class Layout:
    """How a sample is arranged: as one image, or as a 2x2 mosaic of copies of it.

    `flipped` says of each copy, row by row, whether it is mirrored. `tiles` says how many copies of
    a mosaic stay in view, across and down from the top left: between 1 and 2 each way.
    """

    flipped: list[bool]
    tiles: tuple[float, float] | None = None

    def move(self, boxes: Tensor, size: int) -> Tensor:
        """Return where the boxes [K, 4] of the first copy end up."""
        if self.flipped[0]:
            boxes = _mirror(boxes, size)
        if self.tiles:
            boxes = boxes / torch.tensor(self.tiles * 2)
        return boxes

    def arrange(self, copies: Sequence[Tensor], density: Tensor) -> tuple[Tensor, Tensor]:
        """Return the image [3, S, S] that the copies make, and its density [1, S, S]."""
        if self.tiles is None:
            if self.flipped[0]:
                return copies[0].flip(-1), density.flip(-1)
            return copies[0], density

        size = density.shape[-1]
        width, height = (int(size * count) for count in self.tiles)
        image = stretch(self._mosaic(copies)[:, :height, :width], size)
        in_view = self._mosaic([density] * 4)[:, :height, :width]
        shrunk = stretch(in_view, size)
        return image, shrunk * (in_view.sum() / shrunk.sum().clamp(min=1e-20))

    def _mosaic(self, copies: Sequence[Tensor]) -> Tensor:
        pairs = zip(copies, self.flipped, strict=True)
        parts = [copy.flip(-1) if flip else copy for copy, flip in pairs]
        return torch.cat([torch.cat(parts[:2], 2), torch.cat(parts[2:], 2)], 1)


def draw(tiling: float, jitter: float, flip: float = 0.5) -> tuple[Layout, Tensor]:
    """Return a layout, a mosaic with probability `tiling`, and the colour jitter of each copy."""
    if torch.rand(()) < tiling:
        flipped = (torch.rand(4) < flip).tolist()
        across, down = (1 + torch.rand(2)).tolist()
        layout = Layout(flipped, (across, down))
    else:
        layout = Layout([bool(torch.rand(()) < flip)])

    colours = [
        colour.draw_jitter(_JITTER) if torch.rand(()) < jitter else colour.jitter_of()
        for _ in layout.flipped
    ]
    return layout, torch.stack(colours)


def augment_batch(
    images: Tensor, densities: Tensor, layouts: list[Layout], colours: Tensor
) -> tuple[Tensor, Tensor]:
    """Carry out the draws of images [B, 3, S, S] in 0..1 and densities [B, 1, S, S].

    `colours` has a row for each copy of each image.
    """
    counts = [len(layout.flipped) for layout in layouts]
    copies = [image.expand(count, -1, -1, -1) for image, count in zip(images, counts, strict=True)]
    jittered = colour.jitter(torch.cat(copies), colours).split(counts)

    arranged = [
        layout.arrange(its_copies.unbind(), density)
        for layout, its_copies, density in zip(layouts, jittered, densities, strict=True)
    ]
    new_images, targets = zip(*arranged, strict=True)
    return torch.stack(new_images), torch.stack(targets)


def augment(
    image: Tensor, density: Tensor, boxes: Tensor, tiling: float, jitter: float, flip: float = 0.5
) -> tuple[Tensor, Tensor, Tensor]:
    """Draw and carry out the augmentation of one sample. Shapes stay as they are."""
    layout, colours = draw(tiling, jitter, flip)
    images, densities = augment_batch(image[None], density[None], [layout], colours)
    return images[0], densities[0], layout.move(boxes, image.shape[-1])


def stretch(maps: Tensor, size: int) -> Tensor:
    """[..., C, H, W] -> [..., C, size, size], for one image or a batch."""
    if maps.ndim == 3:
        return stretch(maps[None], size)[0]
    # Released weights depend on the square stretch, without aligned corners or antialiasing.
    return F.interpolate(maps, (size, size), mode="bilinear", align_corners=False, antialias=False)


def _mirror(boxes: Tensor, width: int) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.stack([width - x2, y1, width - x1, y2], -1)
