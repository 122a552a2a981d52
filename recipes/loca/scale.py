"""How large objects are: measured from labels, remembered by an export, and used on new images."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import scipy

from common import files
from common.errors import UserError
from common.images import open_image
from common.pretrained import Pretrained
from common.weights import fetch_folder

from .scene import Scene, spread
from .tiles import cut

Size = tuple[int, int]  # width, height

_SMALLEST = 3.0  # pixels of an object's side
# An exemplar's side as a fraction of its image's, for a model that does not say: the least, the
# usual and the most.
_FRACTIONS = (1 / 32, 1 / 12, 1.0)


def side_of(boxes: np.ndarray) -> float:
    """Return the median side of boxes [K, 4], each taken as a square of its area."""
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    return float(np.median(np.sqrt(areas)))


def radius_of(scene: Scene) -> float:
    """Return how far from an object a point may be and still be a hit: half of its side."""
    return side_of(scene.boxes) / 2 if len(scene.boxes) else 0.0


def spacing_of(point_sets: Sequence[np.ndarray]) -> float:
    """Return the median distance from a point to the next in its set, or infinity."""
    distances = [np.zeros(0)]
    for points in point_sets:
        distinct = np.unique(points, axis=0)
        if len(distinct) > 1:
            distances.append(scipy.spatial.KDTree(distinct).query(distinct, 2)[0][:, 1])
    joined = np.concatenate(distances)
    return float(np.median(joined)) if len(joined) else math.inf


def size_from_dots(scenes: Sequence[Scene]) -> float:
    """Estimate the side of objects that have only dots, in checked scenes.

    Crowded objects are as large as the distance between them. Scattered ones are smaller: their
    side is the largest at which they still stand out from their surroundings.
    """
    shortest_side = min(min(scene.size or ()) for scene in scenes)
    largest = min(spacing_of([scene.points for scene in scenes]), shortest_side / 2)
    sides = [largest / 2 ** (halving / 2) for halving in range(12)]
    sides = [side for side in sides if side >= _SMALLEST] or [_SMALLEST]

    # A Laplacian of Gaussian, which answers most to a disc of 8 pixels.
    offsets = np.arange(-12, 12) + 0.5
    squares = (offsets[:, None] ** 2 + offsets**2) / 16
    kernel = (1 - squares) * np.exp(-squares)
    kernel -= kernel.mean()

    responses = np.zeros((len(sides), 3))
    for scene in spread(scenes, 8):
        image = open_image(scene.image)
        for number, side in enumerate(sides):
            zoom = 8 / side
            for x, y in np.rint(np.array(spread(list(scene.points), 16)) * zoom).astype(int):
                patch = cut(image, zoom, (x - 12, y - 12, x + 12, y + 12))
                responses[number] += np.tensordot(kernel, patch, 2)

    strengths = np.linalg.norm(responses, axis=1)
    stands_out = strengths >= 0.6 * strengths.max()
    return round(sides[int(stands_out.argmax())], 1)


@dataclass(frozen=True)
class Scale:
    """What a model was trained on, in pixels of those images."""

    object_size: float
    spacing: float  # between neighbours, but no more than `object_size`
    # The least, the usual and the most:
    widths: Sequence[int]
    heights: Sequence[int]
    fractions: Sequence[float]  # an exemplar's side over its image's
    benchmark: bool  # whose images share no magnification

    @classmethod
    def measure(cls, scenes: Sequence[Scene]) -> Scale:
        """The scenes are checked, and some have boxes."""
        boxed = [scene for scene in scenes if len(scene.boxes)]
        object_size = side_of(np.concatenate([scene.boxes for scene in boxed]))
        spacing = min(spacing_of([scene.points for scene in boxed]), object_size)

        sizes = np.array([scene.size for scene in scenes])
        by_area = sizes[np.argsort(sizes.prod(1), kind="stable")]
        widths, heights = np.stack([sizes.min(0), by_area[len(sizes) // 2], sizes.max(0)], 1)
        fractions = [side_of(s.boxes[:3]) / math.sqrt(math.prod(s.size or ())) for s in boxed]
        return cls(
            object_size=round(object_size, 2),
            spacing=round(max(spacing, _SMALLEST), 2),
            widths=widths.tolist(),
            heights=heights.tolist(),
            fractions=np.percentile(fractions, [5, 50, 95]).tolist(),
            benchmark=any(scene.official for scene in scenes),
        )

    def magnification(self, object_size: float | None) -> float:
        """Return how much larger than in training the objects are, if they have `object_size`."""
        return object_size / self.object_size if object_size else 1.0


def view_by_training(size: Size, scale: Scale | None, object_size: float | None) -> Size | None:
    """Return the pixels that a zero-shot LOCA should see at a time, or None for the whole image."""
    if scale is None or scale.benchmark:
        return None
    factor = scale.magnification(object_size)
    width, height = size[0] / factor, size[1] / factor
    if _is_within(width, scale.widths, 1.05) and _is_within(height, scale.heights, 1.05):
        return None
    return _rounded(scale.widths[1] * factor, scale.heights[1] * factor)


def view_by_exemplars(size: Size, scale: Scale | None, exemplar_size: float) -> Size | None:
    """Return the pixels that a few-shot LOCA should see at a time, or None for the whole image."""
    fractions = scale.fractions if scale else _FRACTIONS
    aspect = scale.widths[1] / scale.heights[1] if scale else 1.0
    fraction = exemplar_size / math.sqrt(math.prod(size))
    stretch = size[0] / size[1] / aspect
    if _is_within(fraction, fractions, 1.25) and 1 / 3 <= stretch <= 3:
        return None
    side = exemplar_size / fractions[1]
    return _rounded(side * math.sqrt(aspect), side / math.sqrt(aspect))


def _is_within(value: float, known: Sequence[float], slack: float) -> bool:
    return known[0] / slack <= value <= known[-1] * slack


def _rounded(width: float, height: float) -> Size:
    return max(8, round(width)), max(8, round(height))


class ScaledModel(Pretrained):
    """A model whose export remembers the scale of its training images."""

    scale: Scale | None = None

    @property
    def learned_size(self) -> float | None:
        """The side of the objects that it was trained on, if they shared a magnification."""
        if self.scale is None or self.scale.benchmark:
            return None
        return self.scale.object_size

    def preprocessing(self) -> dict[str, Any]:
        return {"learned_scale": dataclasses.asdict(self.scale)} if self.scale else {}

    @classmethod
    def from_pretrained(cls, source: str | Path, **changes: Any) -> Self:
        model = super().from_pretrained(source, **changes)
        path = fetch_folder(str(source)) / "config.json"
        stored = files.read_json(path).get("preprocessing", {}).get("learned_scale")
        try:
            model.scale = Scale(**stored) if stored else None
        except TypeError as error:
            raise UserError(f"{path}: learned_scale is damaged ({error})") from None
        return model
