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

_SIDE, _MOST_FRAMES = 112, 8


def filmstrip(batch: Mapping[str, Any], config: ActionMaeConfig, position: int = 0) -> Image.Image:
    """Draw one clip of a batch exactly as the model gets it: a row for each modality, with time running right."""
    columns = min(config.num_frames, _MOST_FRAMES)
    sheet = Image.new("RGB", (columns * _SIDE, len(batch["frames"]) * _SIDE), "white")
    for row, (modality, frames) in enumerate(batch["frames"].items()):
        length = (
            int(batch["masks"][modality][position].sum())
            if modality in batch["masks"]
            else config.num_frames
        )
        shown = transforms.even_frames(length, columns)
        frames = frames[position, shown]
        if modality == "skeleton":
            tiles = _skeleton_tiles(frames.cpu().numpy())
        else:
            colours = (
                batch["colours"][None, position, shown]
                if modality == "rgb" and "colours" in batch
                else None
            )
            images = transforms.to_images(frames[None], modality, config.image_size, colours)[0]
            tiles = [
                Image.fromarray(tile)
                for tile in (images * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
            ]
        for column, tile in enumerate(tiles):
            sheet.paste(
                tile.resize((_SIDE - 2,) * 2, Image.Resampling.BILINEAR),
                (column * _SIDE + 1, row * _SIDE + 1),
            )
        ImageDraw.Draw(sheet).text(
            (5, row * _SIDE + 3), modality, "white", stroke_width=1, stroke_fill="black"
        )
    return sheet


def draw_sample(sample: dict[str, Any], config: ActionMaeConfig) -> tuple[Image.Image, str]:
    return filmstrip(collate([sample]), config), config.classes[sample["label"]]


def _skeleton_tiles(frames: np.ndarray) -> list[Image.Image]:
    """Joints [T, J, 3] from the front, on one scale. Each joint keeps its colour."""
    tracked = np.asarray(frames.any(2))
    points = frames[tracked][:, :2] if tracked.any() else np.zeros((1, 2))
    middle, extent = (points.min(0) + points.max(0)) / 2, np.ptp(points, axis=0).max() or 1
    colours = transforms.jet()[np.linspace(40, 230, frames.shape[1]).astype(int)].tolist()
    tiles = []
    for joints, seen in zip(
        (frames[..., :2] - middle) / extent * (0.85, -0.85) + 0.5, tracked, strict=True
    ):
        tiles.append(Image.new("RGB", (2 * _SIDE,) * 2, "#1c2330"))
        draw = ImageDraw.Draw(tiles[-1])
        for joint in np.flatnonzero(seen):
            draw.circle((joints[joint] * 2 * _SIDE).tolist(), 4, tuple(colours[joint]))
    return tiles


def confusion_matrix(counts: np.ndarray, classes: Sequence[str]) -> Image.Image:
    """Rows are true classes and columns predicted ones, numbered as in the table of classes. Shades are row shares."""
    cell = max(12, min(48, 660 // len(classes)))
    font, left, top = ImageFont.load_default(min(15, cell - 2)), 220, 24
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    shades = (
        (245 - shares[..., None] * (216, 167, 29)).astype(np.uint8).repeat(cell, 0).repeat(cell, 1)
    )
    sheet = Image.new("RGB", (left + len(shades) + 4, top + len(shades) + 4), "white")
    sheet.paste(Image.fromarray(shades), (left, top))
    draw = ImageDraw.Draw(sheet)
    for row, name in enumerate(classes):
        middle = (row + 0.5) * cell
        draw.text(
            (left - 6, top + middle), f"{printable(name)[:24]}  {row + 1}", "black", font, "rm"
        )
        if cell >= 20 or row % 5 == 4:
            draw.text((left + middle, top / 2), str(row + 1), "black", font, "mm")
        for column in np.flatnonzero(counts[row]) if cell >= 20 else []:
            ink = "white" if shares[row, column] > 0.5 else "black"
            draw.text(
                (left + (column + 0.5) * cell, top + middle),
                str(counts[row, column]),
                ink,
                font,
                "mm",
            )
    return sheet
