"""What the point head trains on: augmented views of the labelled images, at the model's zoom."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from common.images import open_image

from . import tiles
from .scene import Scene
from .transforms import blank_image

SIDE = 384  # zoomed pixels of a view, without its margin
MARGIN = 32  # features this near to a view's edge lack context, and are dropped


@dataclass
class Views:
    """A view is a window onto a wall of images, which touch or stand apart.

    So the head learns real borders, the seams of stitched scans, and blank areas. The last three
    fields are probabilities.
    """

    scenes: list[Scene]
    zoom: float
    count: int
    seed: int
    flip: float
    jitter: float
    blank: float

    def __post_init__(self) -> None:
        self._recent: dict[Any, Image.Image] = {}  # a dict, as workers may get this pickled

    def _open(self, source: Any) -> Image.Image:
        image = self._recent.pop(source, None) or open_image(source)
        self._recent = dict([*self._recent.items()][-3:]) | {source: image}
        return image

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixels [S, S, 3] of a view with its margin, and its objects' points [N, 2]."""
        rng = np.random.default_rng([self.seed, index])
        side = SIDE + 2 * MARGIN
        zoom = self.zoom * np.exp(rng.uniform(-0.15, 0.15))
        gap = MARGIN * int(rng.integers(2))

        # The images take turns at the middle, which is mostly near one of their objects.
        first = self.scenes[index * len(self.scenes) // self.count]
        size = np.array(tiles.zoomed_size(self._open(first.image), zoom))
        middle = rng.uniform(0, size)
        if len(first.points) and rng.random() < 0.75:
            middle = rng.choice(first.points) * zoom + rng.uniform(-SIDE / 4, SIDE / 4, 2)
        pitch = size + 2 * gap
        origin = (side / 2 - middle - gap).astype(int)  # of the first image's place on the wall

        pixels = np.zeros((side, side, 3), np.uint8)
        points = []
        first_place = -origin // pitch
        last_place = (side - 1 - origin) // pitch
        for place in itertools.product(*map(range, first_place, last_place + 1)):
            scene = first if place == (0, 0) else self.scenes[rng.integers(len(self.scenes))]
            corner = origin + pitch * place
            start = corner.clip(0, side)
            end = (corner + pitch).clip(0, side)
            x1, y1, x2, y2 = np.concatenate([start, end]) - np.tile(corner + gap, 2)
            part, its_points = self._part(scene, zoom, (x1, y1, x2, y2), rng)
            pixels[start[1] : end[1], start[0] : end[0]] = part
            points.append(its_points + start)
        return self._flipped(pixels, np.concatenate(points), rng)

    def _part(
        self, scene: Scene, zoom: float, box: tiles.Box, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixels in a box of a zoomed image, and the points among them."""
        image = self._open(scene.image)
        size = tiles.zoomed_size(image, zoom)
        pixels = tiles.cut(image, zoom, box)
        points = (scene.points * size / image.size).clip(0, np.subtract(size, 0.01))
        points = points[((points >= box[:2]) & (points < box[2:])).all(1)]

        if rng.random() < self.blank:
            pixels = np.array(blank_image(Image.fromarray(pixels), rng))
            points = points[:0]
        elif rng.random() < self.jitter:  # the strength of a stain, and a little of its colour
            gamma = np.exp(rng.uniform(-0.25, 0.25) + rng.uniform(-0.08, 0.08, 3))
            pixels = np.rint(255 * (pixels / 255) ** gamma).astype(np.uint8)
        tiles.paint_outside(pixels, box, size)
        return pixels, points - box[:2]

    def _flipped(
        self, pixels: np.ndarray, points: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give a view one of the seven other orientations, with probability `flip`.

        Each is then rarer than the true one, so objects can still be told by the way they face.
        """
        turn = rng.integers(1, 8) if rng.random() < self.flip else 0
        for axis in (0, 1):
            if turn & (1 << axis):
                pixels = np.flip(pixels, 1 - axis)
                points[:, axis] = len(pixels) - points[:, axis]
        if turn & 4:
            pixels = pixels.swapaxes(0, 1)
            points = points[:, ::-1]
        return np.ascontiguousarray(pixels), points
