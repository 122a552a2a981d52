"""Generated scenes in FSC147's layout: count the shapes that look like the exemplars."""

from __future__ import annotations

import colorsys
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from .readers import fsc147

_HEIGHT = 160
_SPACING = 32


def generate(folder: Path, train: int, held_out: int) -> None:
    """Write `train` training scenes, and `held_out` each for validation and test."""
    (folder / fsc147.IMAGES).mkdir(parents=True)
    sizes = {"train": train, "val": held_out, "test": held_out}
    records, splits = {}, {}
    for stream, (split, count) in enumerate(sizes.items()):
        splits[split] = [f"{split}_{index}.jpg" for index in range(count)]
        for index, name in enumerate(splits[split]):
            image, records[name] = _scene(np.random.default_rng([stream, index]))
            image.save(folder / fsc147.IMAGES / name, quality=92)
    (folder / fsc147.LABELS).write_text(json.dumps(records))
    (folder / fsc147.SPLITS).write_text(json.dumps(splits))


def _scene(rng: np.random.Generator) -> tuple[Image.Image, dict[str, Any]]:
    width = _SPACING * int(rng.integers(5, 7))
    ground = Image.fromarray(rng.integers(30, 90, (4, 5, 3), dtype=np.uint8))
    image = ground.resize((width, _HEIGHT), Image.Resampling.BICUBIC)

    # Each shape takes a cell of a grid, so that none hides another.
    grid = np.meshgrid(np.arange(0, width, _SPACING), np.arange(0, _HEIGHT, _SPACING))
    cells = np.stack(grid, -1).reshape(-1, 2)
    places = rng.permutation(cells) + _SPACING / 2 + rng.uniform(-3, 3, cells.shape)
    wanted = int(rng.integers(3, 26))
    others = int(rng.integers(0, 10))

    hue = rng.random()
    radius = rng.uniform(11, 13)
    other_hue = hue + rng.uniform(0.3, 0.7)
    other_radius = rng.uniform(11, 13)
    _draw(image, places[wanted : wanted + others], other_hue, other_radius, rng)
    _draw(image, places[:wanted], hue, radius, rng)

    # Loose boxes give smoother targets.
    corners = 1.5 * radius * np.array([[-1, -1], [-1, 1], [1, 1], [1, -1]])
    boxes = (places[:3, None] + corners).clip(0, [width, _HEIGHT])
    return image, {
        "points": places[:wanted].round(2).tolist(),
        "box_examples_coordinates": boxes.round(2).tolist(),
    }


def _draw(
    image: Image.Image, places: np.ndarray, hue: float, radius: float, rng: np.random.Generator
) -> None:
    canvas = ImageDraw.Draw(image)
    sides = int(rng.choice([4, 5, 24]))
    for x, y in places.tolist():
        shade = colorsys.hsv_to_rgb(hue % 1, 0.8, rng.uniform(0.8, 1))
        colour = tuple(int(255 * part) for part in shade)
        circle = x, y, radius * rng.uniform(0.9, 1.1)
        canvas.regular_polygon(circle, sides, rotation=rng.uniform(0, 360), fill=colour)
