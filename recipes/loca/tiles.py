"""Counting in an image of any size, a tile at a time, so that only the image itself is large."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from PIL import Image

from .counts import Count

Box = tuple[int, int, int, int]  # x1, y1, x2, y2

_CORE = 768  # the most zoomed pixels of a tile's side, without its margins
_GRID = 16  # tiles start on the grid of a backbone's features
_FLAT = 2  # grey levels: a tile with no more contrast than this shows nothing
GREY = (124, 116, 104)  # ImageNet's mean

# Cutting


def zoomed_size(image: Image.Image, zoom: float) -> tuple[int, int]:
    return max(1, round(image.width * zoom)), max(1, round(image.height * zoom))


def cut(image: Image.Image, zoom: float, box: Box) -> np.ndarray:
    """Return `box` of the zoomed image as [h, w, 3] bytes. Past the border, its pixels repeat."""
    width, height = zoomed_size(image, zoom)
    columns = np.arange(box[0], box[2]).clip(0, width - 1)
    rows = np.arange(box[1], box[3]).clip(0, height - 1)

    left, right = int(columns[0]), int(columns[-1]) + 1
    top, bottom = int(rows[0]), int(rows[-1]) + 1
    source = (
        left * image.width / width,
        top * image.height / height,
        right * image.width / width,
        bottom * image.height / height,
    )
    inside = image.resize((right - left, bottom - top), Image.Resampling.BICUBIC, source)
    return np.asarray(inside).take(rows - top, 0).take(columns - left, 1)


def paint_outside(tile: np.ndarray, box: Box, size: tuple[int, int]) -> None:
    """Make all of a tile grey that lies past an image of `size`, so that its border shows."""
    columns = np.arange(box[0], box[2])
    rows = np.arange(box[1], box[3])
    tile[:, (columns < 0) | (columns >= size[0])] = GREY
    tile[(rows < 0) | (rows >= size[1])] = GREY


def is_flat(tile: np.ndarray | Image.Image) -> bool:
    image = tile if isinstance(tile, Image.Image) else Image.fromarray(tile)
    extremes = np.array(image.getextrema())  # [3, 2]
    return bool(np.ptp(extremes, axis=1).max() <= _FLAT)


def cores(size: tuple[int, int]) -> list[Box]:
    """Return boxes of one size that cover an image of `size` without overlapping."""

    def spans(length: int) -> list[tuple[int, int]]:
        count = math.ceil(length / _CORE)
        side = _GRID * math.ceil(length / count / _GRID)
        return [(start, start + side) for start in range(0, length, side)]

    return [(x1, y1, x2, y2) for y1, y2 in spans(size[1]) for x1, x2 in spans(size[0])]


def grown(box: Box, margin: int) -> Box:
    return box[0] - margin, box[1] - margin, box[2] + margin, box[3] + margin


# Peaks


def find_peaks(heat: np.ndarray, radius: int) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    """Return the local maxima of heat [h, w]: their x, y [N, 2] in cells, and their indices."""
    window = 2 * radius + 1
    is_highest = heat == scipy.ndimage.maximum_filter(heat, window, mode="nearest")
    is_plateau = heat == scipy.ndimage.minimum_filter(heat, window, mode="nearest")
    rows, columns = np.nonzero(is_highest & ~is_plateau)

    # The top of a parabola through each maximum and its two neighbours.
    def offset(before: np.ndarray, after: np.ndarray) -> np.ndarray:
        curvature = np.maximum(2 * heat[rows, columns] - before - after, 1e-12)
        return np.asarray((after - before) / (2 * curvature))

    padded = np.pad(heat, 1, "edge")
    x = columns + offset(padded[rows + 1, columns], padded[rows + 1, columns + 2])
    y = rows + offset(padded[rows, columns + 1], padded[rows + 2, columns + 1])
    return np.stack([x, y], 1) + 0.5, (rows, columns)


class Findings:
    """The points of all tiles. An object on a seam is taken from both sides, and kept once."""

    def __init__(self, nearest: float) -> None:
        self.nearest = nearest  # two points this close are one object
        self._points = [np.zeros((0, 2))]
        self._confidences = [np.zeros(0)]

    def add(self, points: np.ndarray, confidences: np.ndarray, core: Box) -> None:
        after_start = points >= np.subtract(core[:2], self.nearest)
        before_end = points < np.add(core[2:], self.nearest)
        is_own = (after_start & before_end).all(1)
        self._points.append(points[is_own])
        self._confidences.append(confidences[is_own])

    def merged(self) -> tuple[np.ndarray, np.ndarray]:
        """Return points [N, 2] and confidences [N], the most confident first."""
        confidences = np.concatenate(self._confidences)
        order = np.argsort(-confidences, kind="stable")
        points = np.concatenate(self._points)[order]
        twins = scipy.spatial.KDTree(points).query_pairs(self.nearest, output_type="ndarray")
        weaker = twins.max(1)
        return np.delete(points, weaker, 0), np.delete(confidences[order], weaker).clip(0, 1)


def locate(
    image: Image.Image,
    zoom: float,
    respond: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    threshold: float,
    margin: int,
    radius: int = 1,
    grey_outside: bool = False,
) -> Count:
    """Return the objects that a detector finds in the zoomed image.

    `respond` takes a tile [H, W, 3] and returns a heat map and a confidence map, both [h, w]. An
    object is a maximum of heat within `radius` cells whose confidence is above `threshold`. Tiles
    overlap by twice `margin` zoomed pixels, a multiple of 16.
    """
    size = zoomed_size(image, zoom)
    findings = None
    for core in cores(size):
        box = grown(core, margin)
        tile = cut(image, zoom, box)
        if is_flat(tile):
            continue
        if grey_outside:
            paint_outside(tile, box, size)
        heat, confidence = respond(tile)
        stride = len(tile) // len(heat)

        # The padding has no objects, and must not hide those on the border.
        first = np.maximum(0, np.negative(box[:2])) // stride
        last = -(np.subtract(box[:2], size) // stride)
        inside = np.s_[first[1] : last[1], first[0] : last[0]]
        cells, indices = find_peaks(heat[inside], radius)
        points = (cells + first) * stride + box[:2]
        confidences = confidence[inside][indices]

        is_object = confidences > threshold
        findings = findings or Findings(nearest=radius * stride)
        findings.add(points[is_object], confidences[is_object], core)

    if findings is None:
        return Count()
    points, confidences = findings.merged()
    points = (points * np.divide(image.size, size)).clip(0, image.size)
    return Count(len(points), points, confidences)


# Densities


class _Span(NamedTuple):
    """One side of a tile: where it starts, and the part of the image that it answers for."""

    start: int
    core_start: int
    core_end: int


def _spans(length: int, side: int) -> list[_Span]:
    """Overlap by a quarter or more, and end on the borders, as the images of training did."""
    if length <= side:
        return [_Span(0, 0, length)]
    count = 1 + math.ceil((length - side) / (0.75 * side))
    starts = np.linspace(0, length - side, count).round().astype(int).tolist()
    seams = [(one + other + side) // 2 for one, other in itertools.pairwise(starts)]
    return list(map(_Span, starts, [0, *seams], [*seams, length]))


def cut_view(image: Image.Image, corner: tuple[int, int], view: tuple[int, int]) -> Image.Image:
    """Return a tile of size `view`. An image that is smaller is mirrored to fill it."""
    right = min(corner[0] + view[0], image.width)
    bottom = min(corner[1] + view[1], image.height)
    tile = image.crop((*corner, right, bottom))
    if tile.size == view:
        return tile
    missing = (0, view[1] - tile.height), (0, view[0] - tile.width), (0, 0)
    return Image.fromarray(np.pad(np.asarray(tile), missing, "symmetric"))


class DensitySum:
    """Adds the density maps of an image's tiles up to a count, with a point on each peak."""

    def __init__(
        self, size: tuple[int, int], view: tuple[int, int], threshold: float, keep_density: bool
    ) -> None:
        self.size = size
        self.view = view
        self.threshold = threshold
        self._total = 0.0
        self._findings: Findings | None = None
        self._density = np.zeros(size[::-1], np.float32) if keep_density else None

    def tiles(self) -> Iterator[tuple[tuple[int, int], Box]]:
        """Yield each tile's top left corner and core."""
        for down in _spans(self.size[1], self.view[1]):
            for across in _spans(self.size[0], self.view[0]):
                core = across.core_start, down.core_start, across.core_end, down.core_end
                yield (across.start, down.start), core

    def add(
        self, density: np.ndarray, corner: tuple[int, int], core: Box, object_size: float | None
    ) -> None:
        """Take the density [S, S] of a tile, whose objects have `object_size` image pixels."""
        cell = np.divide(self.view, len(density))  # image pixels across and down
        start = np.subtract(core[:2], corner)
        end = np.subtract(core[2:], corner)
        across = _coverage(len(density), start[0] / cell[0], end[0] / cell[0])
        down = _coverage(len(density), start[1] / cell[1], end[1] / cell[1])
        mass = float(down @ density @ across)
        self._total += mass

        if object_size is None:  # objects can be no larger than the room that each has
            object_size = math.sqrt(math.prod(self.view) / max(2 * density.sum(), 100))
        cells, confidences = _density_peaks(density, object_size / cell[::-1])
        points = cells * cell + corner
        is_object = (confidences > self.threshold) & (points < self.size).all(1)
        self._findings = self._findings or Findings(nearest=object_size / 4)
        self._findings.add(points[is_object], confidences[is_object], core)

        if self._density is not None:
            part = _resampled(density, self.view)[start[1] : end[1], start[0] : end[0]]
            # Resampling moves a little mass across the core's edges.
            part += (mass - part.sum(dtype=float)) / part.size
            self._density[core[1] : core[3], core[0] : core[2]] = part

    def count(self) -> Count:
        if self._findings is None:
            return Count(0.0, density=self._density)
        return Count(self._total, *self._findings.merged(), density=self._density)


def _coverage(count: int, start: float, end: float) -> np.ndarray:
    """Return the fraction of each of `count` cells that lies between `start` and `end`."""
    edges = np.arange(count + 1.0).clip(start, end)
    return np.diff(edges)


def _density_peaks(density: np.ndarray, object_cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the peaks [N, 2] in cells, and the density that an object's box holds around each."""
    # Eight cells across an object are enough, and much cheaper than all pixels.
    sides = object_cells.clip(3, len(density))
    pool = max(1, int(sides.min() / 8))
    starts = np.arange(0, len(density), pool)
    density = np.add.reduceat(np.add.reduceat(density, starts, 0), starts, 1)
    sides = sides / pool

    smooth = scipy.ndimage.uniform_filter(density, np.round(sides / 8).astype(int) * 2 + 1)
    cells, indices = find_peaks(smooth, radius=round(sides.min() / 4))

    window = (sides // 2).astype(int) * 2 + 1
    masses = scipy.ndimage.uniform_filter(density, window, mode="constant") * window.prod()
    return cells * pool, masses[indices]


def _resampled(density: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return the density at `size`, with the same sum."""
    maps = torch.from_numpy(density)[None, None]
    resized = F.interpolate(maps, size[::-1], mode="bilinear", antialias=True)[0, 0]
    return resized.mul_(density.size / math.prod(size)).numpy()
