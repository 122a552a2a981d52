"""Generated scenes in FSC147's layout: count the shapes that look like the exemplars, and not the others."""

from __future__ import annotations

import colorsys
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from .readers import FSC147_IMAGES, FSC147_LABELS, FSC147_SPLITS

_HEIGHT, _SPACING = 160, 32


def generate(folder: Path, train: int, held_out: int) -> None:
    """Write `train` training scenes, and `held_out` each for validation and test."""
    (folder / FSC147_IMAGES).mkdir(parents=True)
    records, splits = {}, {}
    for stream, (split, count) in enumerate(
        {"train": train, "val": held_out, "test": held_out}.items()
    ):
        splits[split] = [f"{split}_{index}.jpg" for index in range(count)]
        for index, name in enumerate(splits[split]):
            image, records[name] = _scene(np.random.default_rng([stream, index]))
            image.save(folder / FSC147_IMAGES / name, quality=92)
    (folder / FSC147_LABELS).write_text(json.dumps(records))
    (folder / FSC147_SPLITS).write_text(json.dumps(splits))


def _scene(rng: np.random.Generator) -> tuple[Image.Image, dict[str, Any]]:
    width = _SPACING * int(rng.integers(5, 7))
    ground = Image.fromarray(rng.integers(30, 90, (4, 5, 3), dtype=np.uint8))
    image = ground.resize((width, _HEIGHT), Image.Resampling.BICUBIC)
    cells = np.stack(
        np.meshgrid(np.arange(0, width, _SPACING), np.arange(0, _HEIGHT, _SPACING)), -1
    ).reshape(-1, 2)
    places = rng.permutation(cells) + _SPACING / 2 + rng.uniform(-3, 3, cells.shape)
    wanted = int(rng.integers(3, 26))
    others = int(rng.integers(0, 10))
    hue, radius = rng.random(), rng.uniform(11, 13)
    _draw(
        image,
        places[wanted : wanted + others],
        hue + rng.uniform(0.3, 0.7),
        rng.uniform(11, 13),
        rng,
    )
    _draw(image, places[:wanted], hue, radius, rng)
    corners = (
        1.5 * radius * np.array([[-1, -1], [-1, 1], [1, 1], [1, -1]])
    )  # loose boxes: smoother targets
    boxes = (places[:3, None] + corners).clip(0, [width, _HEIGHT])
    return image, {
        "points": places[:wanted].round(2).tolist(),
        "box_examples_coordinates": boxes.round(2).tolist(),
    }


def _draw(
    image: Image.Image, places: np.ndarray, hue: float, radius: float, rng: np.random.Generator
) -> None:
    canvas, sides = ImageDraw.Draw(image), int(rng.choice([4, 5, 24]))
    for x, y in places.tolist():
        colour = tuple(
            int(255 * part) for part in colorsys.hsv_to_rgb(hue % 1, 0.8, rng.uniform(0.8, 1))
        )
        canvas.regular_polygon(
            (x, y, radius * rng.uniform(0.9, 1.1)), sides, rng.uniform(0, 360), fill=colour
        )
