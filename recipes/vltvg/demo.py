"""Generated scenes in the benchmarks' index layout: shapes named by colour, kind and position."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw

_COLOURS = {
    "red": (225, 50, 45),
    "green": (50, 190, 70),
    "blue": (60, 100, 240),
    "yellow": (240, 215, 50),
}
_KINDS = ("circle", "square", "triangle")
_WIDTH, _HEIGHT = 128, 120
HELD_OUT_SHAPES = 3  # in each validation and test scene, so picking one blindly scores a third
# Words reach the box only by steering attention, which is of no use until a cell can tell where
# its shape is. DETR brings that skill to a real run. Here, scenes with one shape teach it; on
# crowded ones alone, training stalls.
_TRAINING_SHAPES = (1, 1, 1, 2, 2, 3)
_SPARE_POSITION = 0.15  # the fraction of phrases that name a position without need


class _Shape(NamedTuple):
    colour: str
    kind: str
    sides: tuple[str, str]  # left or right, top or bottom
    box: list[float]  # x, y, w, h


def generate(folder: Path, train: int, held_out: int) -> None:
    """Write `train` training phrases, and `held_out` each for validation and test."""
    (folder / "images").mkdir(parents=True)
    (folder / "split" / "unc").mkdir(parents=True)

    counts = {"train": train, "val": held_out, "test": held_out}
    for stream, (split, count) in enumerate(counts.items()):
        rng = np.random.default_rng(stream)  # so that no scene is in two splits
        rows: list[tuple[object, ...]] = []
        while len(rows) < count:
            shape_count = rng.choice(_TRAINING_SHAPES) if split == "train" else HELD_OUT_SHAPES
            image, shapes = _scene(shape_count, rng)
            name = f"{split}_{len(rows)}.jpg"
            image.save(folder / "images" / name, quality=92)
            rows += [(name, "", shape.box, _name(shape, shapes, rng), []) for shape in shapes]
        torch.save(rows[:count], folder / "split" / "unc" / f"unc_{split}.pth")


def _scene(count: int, rng: np.random.Generator) -> tuple[Image.Image, list[_Shape]]:
    """Each shape lies somewhere in a quarter of its own."""
    image = Image.fromarray(rng.integers(25, 70, (3, 3, 3), dtype=np.uint8))
    image = image.resize((_WIDTH, _HEIGHT), Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(image)

    shapes = []
    for quarter in rng.permutation(4)[:count].tolist():
        column, row = divmod(quarter, 2)
        colour = str(rng.choice(list(_COLOURS)))
        kind = str(rng.choice(_KINDS))
        side = int(rng.integers(36, 53))
        x = column * _WIDTH // 2 + int(rng.integers(1, _WIDTH // 2 - side))
        y = row * _HEIGHT // 2 + int(rng.integers(1, _HEIGHT // 2 - side))

        right, bottom = x + side - 1, y + side - 1
        if kind == "triangle":
            pen.polygon([(x, bottom), (right, bottom), ((x + right) / 2, y)], _COLOURS[colour])
        elif kind == "circle":
            pen.ellipse((x, y, right, bottom), _COLOURS[colour])
        else:
            pen.rectangle((x, y, right, bottom), _COLOURS[colour])

        sides = ("left", "right")[column], ("top", "bottom")[row]
        shapes.append(_Shape(colour, kind, sides, [float(value) for value in (x, y, side, side)]))
    return image, shapes


def _name(target: _Shape, shapes: list[_Shape], rng: np.random.Generator) -> str:
    """Return a phrase that fits the target alone, mostly with the fewest words of position."""

    def is_unique(words: list[str]) -> bool:
        said = set(words) - {"shape"}
        return sum(said <= {shape.colour, shape.kind, *shape.sides} for shape in shapes) == 1

    looks = [[target.colour, "shape"], [target.kind], [target.colour, target.kind]]
    across, down = target.sides
    by_length: list[list[list[str]]] = [[[]], [[across], [down]], [[down, across]]]
    if rng.random() < _SPARE_POSITION:
        del by_length[0]

    for places in by_length:
        candidates = [[*place, *look] for look in looks for place in places]
        fitting = [" ".join(words) for words in candidates if is_unique(words)]
        if fitting:
            break
    return str(rng.choice(fitting))
