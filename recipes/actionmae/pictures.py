"""Pictures of what the model is shown, and of what it confuses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from common.errors import printable

from . import transforms
from .config import ActionMaeConfig
from .data import collate

_SIDE = 112  # of a frame's tile
_MOST_FRAMES = 8


def filmstrip(batch: Mapping[str, Any], config: ActionMaeConfig, position: int = 0) -> Image.Image:
    """Draw one clip of a batch as the model gets it: a row for each modality, with time across."""
    columns = min(config.num_frames, _MOST_FRAMES)
    sheet = Image.new("RGB", (columns * _SIDE, len(batch["frames"]) * _SIDE), "white")
    draw = ImageDraw.Draw(sheet)

    for row, modality in enumerate(batch["frames"]):
        top = row * _SIDE
        for column, tile in enumerate(_tiles(batch, config, position, modality, columns)):
            small = tile.resize((_SIDE - 2, _SIDE - 2), Image.Resampling.BILINEAR)
            sheet.paste(small, (column * _SIDE + 1, top + 1))
        draw.text((5, top + 3), modality, "white", stroke_width=1, stroke_fill="black")
    return sheet


def draw_sample(sample: dict[str, Any], config: ActionMaeConfig) -> tuple[Image.Image, str]:
    return filmstrip(collate([sample]), config), config.classes[sample["label"]]


def _tiles(
    batch: Mapping[str, Any], config: ActionMaeConfig, position: int, modality: str, count: int
) -> list[Image.Image]:
    """Return up to `count` evenly spaced frames of one modality of one clip."""
    length = config.num_frames
    if modality in batch["masks"]:
        length = int(batch["masks"][modality][position].sum())
    shown = transforms.even_frames(length, count)
    frames = batch["frames"][modality][position, shown]
    if modality == "skeleton":
        return _skeleton_tiles(frames.cpu().numpy())

    colours = None
    if modality == "rgb" and "colours" in batch:
        colours = batch["colours"][None, position, shown]
    images = transforms.to_images(frames[None], modality, config.image_size, colours)[0]
    pixels = (images * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    return [Image.fromarray(tile) for tile in pixels]


def _skeleton_tiles(frames: np.ndarray) -> list[Image.Image]:
    """Joints [T, J, 3] from the front, on one scale. Each joint keeps its colour."""
    tracked = np.asarray(frames.any(2))
    points = frames[tracked][:, :2] if tracked.any() else np.zeros((1, 2))
    middle = (points.min(0) + points.max(0)) / 2
    extent = np.ptp(points, axis=0).max() or 1
    places = (frames[..., :2] - middle) / extent * (0.85, -0.85) + 0.5  # from 0 to 1, y downwards
    colours = transforms.jet()[np.linspace(40, 230, frames.shape[1]).astype(int)].tolist()

    tiles = []
    for joints, seen in zip(places, tracked, strict=True):
        tiles.append(Image.new("RGB", (2 * _SIDE, 2 * _SIDE), "#1c2330"))
        draw = ImageDraw.Draw(tiles[-1])
        for joint in np.flatnonzero(seen):
            draw.circle((joints[joint] * 2 * _SIDE).tolist(), 4, tuple(colours[joint]))
    return tiles


def confusion_matrix(counts: np.ndarray, classes: Sequence[str]) -> Image.Image:
    """Rows are true classes and columns predicted ones. A shade is a fraction of its row."""
    cell = max(12, min(48, 660 // len(classes)))
    roomy = cell >= 20
    left, top = 220, 24
    font = ImageFont.load_default(min(15, cell - 2))

    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    colours = (245 - fractions[..., None] * (216, 167, 29)).astype(np.uint8)
    shades = colours.repeat(cell, 0).repeat(cell, 1)
    sheet = Image.new("RGB", (left + len(shades) + 4, top + len(shades) + 4), "white")
    sheet.paste(Image.fromarray(shades), (left, top))

    draw = ImageDraw.Draw(sheet)
    for row, name in enumerate(classes):
        middle = (row + 0.5) * cell
        title = f"{printable(name)[:24]}  {row + 1}"
        draw.text((left - 6, top + middle), title, "black", font, "rm")
        if roomy or row % 5 == 4:
            draw.text((left + middle, top / 2), str(row + 1), "black", font, "mm")
        if roomy:
            for column in np.flatnonzero(counts[row]):
                ink = "white" if fractions[row, column] > 0.5 else "black"
                centre = left + (column + 0.5) * cell, top + middle
                draw.text(centre, str(counts[row, column]), ink, font, "mm")
    return sheet
