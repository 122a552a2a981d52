"""Pictures by which a count can be checked: marks on the image, and density maps over it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw
from torch import Tensor

from common import files
from common.images import open_image, unnormalised
from common.results import file_stem, for_viewing

from .counts import match
from .scale import radius_of, spacing_of
from .scene import Scene

_GREEN, _YELLOW, _PINK = "#00f050", "#ffd800", "#ff20e0"
_ROOM = 24  # pixels between marks, below which a small image is enlarged


class _Marks:
    """Small marks with dark edges, which show on any ground. The image itself is not tinted."""

    def __init__(self, image: Image.Image, points: np.ndarray) -> None:
        spacing = spacing_of([points])
        enlargement = int(min(np.ceil(_ROOM / spacing), 1024 // max(image.size)))
        if enlargement > 1 and spacing < _ROOM / 2:
            self.picture = image.resize((enlargement * image.width, enlargement * image.height))
        else:
            self.picture = for_viewing(image).copy()
        self._zoom = self.picture.width / image.width
        largest = max(3, max(self.picture.size) / 150)
        self._radius = float(np.clip(spacing * self._zoom / 7, 1, largest))
        self._line = max(1, round(self._radius / 2))
        self._canvas = ImageDraw.Draw(self.picture)

    def dots(self, points: np.ndarray) -> None:
        edge = "black" if self._radius >= 2 else None
        for centre in (points * self._zoom).tolist():
            self._canvas.circle(centre, self._radius, fill=_GREEN, outline=edge)

    def rings(self, points: np.ndarray) -> None:
        radius = 1.5 * self._radius
        for centre in (points * self._zoom).tolist():
            self._canvas.circle(centre, radius + 1, outline="black", width=self._line + 2)
            self._canvas.circle(centre, radius, outline=_YELLOW, width=self._line)

    def crosses(self, points: np.ndarray) -> None:
        arm = 1.2 * self._radius
        for x, y in (points * self._zoom).tolist():
            for colour, width in {"black": self._line + 2, _PINK: self._line}.items():
                self._canvas.line((x - arm, y - arm, x + arm, y + arm), colour, width)
                self._canvas.line((x - arm, y + arm, x + arm, y - arm), colour, width)

    def boxes(self, boxes: np.ndarray) -> None:
        for box in (boxes * self._zoom).tolist():
            self._canvas.rectangle(box, outline="black", width=self._line + 1)
            self._canvas.rectangle(box, outline="white", width=self._line)


def marked(image: Image.Image, points: ArrayLike, boxes: ArrayLike = ()) -> Image.Image:
    """Return the image with a dot on each of points [N, 2], and exemplar boxes [K, 4]."""
    points = np.reshape(points, (-1, 2))
    marks = _Marks(image, points)
    marks.boxes(np.reshape(boxes, (-1, 4)))
    marks.dots(points)
    return marks.picture


def compared(scene: Scene, points: ArrayLike, exemplars: int) -> Image.Image:
    """Return a labelled image with the hits, misses and false alarms of points [N, 2]."""
    points = np.reshape(points, (-1, 2))
    partners = match(points, scene.points, radius_of(scene))
    is_hit = partners >= 0

    marks = _Marks(open_image(scene.image), scene.points)
    marks.boxes(scene.boxes[:exemplars])
    marks.dots(points[is_hit])
    marks.rings(np.delete(scene.points, partners[is_hit], 0))
    marks.crosses(points[~is_hit])
    return marks.picture


def caption(row: dict[str, Any]) -> str:
    text = f"counted {round(row['count'], 1)}"
    if "true_count" not in row:
        return text
    return (
        f"{text}, true {row['true_count']:.0f}: {row['hits']} hits (green dots), "
        f"{row['misses']} misses (yellow rings), {row['false_alarms']} false alarms (pink crosses)"
    )


def save_density(folder: Path, number: int, scene: Scene, density: np.ndarray) -> str:
    """Write density [H, W] as an array and as a heat map. Return the array's path from `folder`."""
    stem = f"density/{file_stem(number, scene.name)}"
    with files.atomic(folder / f"{stem}.npy") as draft, draft.open("wb") as file:
        np.save(file, density)
    with files.atomic(folder / f"{stem}.jpg") as draft:
        overlay(scene, torch.from_numpy(density), 0).save(draft, "JPEG")
    return f"{stem}.npy"


def overlay(scene: Scene, density: Tensor, exemplars: int | None) -> Image.Image:
    """Return the image under density [H, W] as a heat map, with its first `exemplars` boxes."""
    image = open_image(scene.image)
    shown = for_viewing(image)
    boxes = scene.boxes[:exemplars] * shown.width / image.width
    return _paint(shown, density, boxes.tolist())


def draw_sample(sample: dict[str, Any]) -> tuple[Image.Image, str]:
    """Return one of LOCA's samples under its target, with a caption."""
    boxes = [] if "reference" in sample else sample["boxes"].tolist()
    picture = _paint(unnormalised(sample["image"]), sample["target"][0], boxes)
    return picture, f"{sample['target'].sum():.1f} objects"


def _paint(image: Image.Image, density: Tensor, boxes: list[list[float]]) -> Image.Image:
    from matplotlib import colormaps

    values = density.float().clamp(min=0).cpu().numpy()
    # Without the floor, the noise in an empty image would light up as brightly as objects do.
    brightest = max(values.max(), 4 / values.size)
    small = Image.fromarray(np.nan_to_num(values / brightest))
    heat = np.asarray(small.resize(image.size, Image.Resampling.BILINEAR)).clip(0, 1)

    colours = Image.fromarray(colormaps["turbo"](0.3 + 0.65 * heat, bytes=True)[..., :3])
    opacity = Image.fromarray((230 * np.minimum(1, 2.5 * heat)).astype(np.uint8))
    dimmed = image.point(lambda value: 0.7 * value)
    picture = Image.composite(colours, dimmed, opacity)

    line = max(1, min(image.size) // 200)
    for box in boxes:
        ImageDraw.Draw(picture).rectangle(box, outline="white", width=line)
    return picture
