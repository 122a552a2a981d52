"""Pictures of what the model is shown, and of what it confuses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from common.errors import printable

from . import transforms
from .clip import Clip
from .config import ActionMaeConfig
from .data import collate
from .sensors import Sensor

_SIDE = 112  # of a frame's tile
_MOST_FRAMES = 8
_MEDIAPIPE_JOINTS = 33
_DARK = "#1c2330"


def filmstrip(batch: Mapping[str, Any], config: ActionMaeConfig, position: int = 0) -> Image.Image:
    """Draw one clip of a batch as the model gets it: a row for each modality, with time across."""
    columns = min(config.num_frames, _MOST_FRAMES)
    masks = batch["masks"]
    shown = [m for m in batch["frames"] if m not in masks or masks[m][position].any()]
    sheet = Image.new("RGB", (columns * _SIDE, len(shown) * _SIDE), "white")
    draw = ImageDraw.Draw(sheet)

    for row, modality in enumerate(shown):
        top = row * _SIDE
        if config.sensors[modality].kind == "series":
            means = batch["frames"][modality][position].chunk(2, 1)[0]
            sheet.paste(_curves(means.cpu().numpy(), sheet.width - 2), (1, top + 1))
        else:
            for column, tile in enumerate(_tiles(batch, config, position, modality, columns)):
                small = tile.resize((_SIDE - 2, _SIDE - 2), Image.Resampling.BILINEAR)
                sheet.paste(small, (column * _SIDE + 1, top + 1))
        draw.text((5, top + 3), modality, "white", stroke_width=1, stroke_fill="black")
    return sheet


def titled(picture: Image.Image, lines: Sequence[str]) -> Image.Image:
    top = 20 * len(lines) + 6
    sheet = Image.new("RGB", (max(picture.width, 3 * _SIDE), top + picture.height), "white")
    sheet.paste(picture, (0, top))
    text = "\n".join(map(printable, lines))
    ImageDraw.Draw(sheet).multiline_text((4, 2), text, "black", ImageFont.load_default(15))
    return sheet


def draw_sample(sample: dict[str, Any], config: ActionMaeConfig) -> tuple[Image.Image, str]:
    return filmstrip(collate([sample]), config), config.classes[sample["label"]]


def _tiles(
    batch: Mapping[str, Any], config: ActionMaeConfig, position: int, modality: str, count: int
) -> list[Image.Image]:
    """Return up to `count` evenly spaced frames of one modality of one clip."""
    length = config.steps(modality)
    if modality in batch["masks"]:
        length = int(batch["masks"][modality][position].sum())
    shown = transforms.even_frames(length, count)
    frames = batch["frames"][modality][position, shown]
    if config.sensors[modality].kind == "keypoints":
        return _skeleton_tiles(frames.cpu().numpy(), config.sensors[modality])

    colours, style = None, config.style(modality)
    if style == "rgb" and "colours" in batch:
        colours = batch["colours"][None, position, shown]
    images = transforms.to_images(frames[None], style, config.image_size, colours)[0]
    pixels = (images * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    return [Image.fromarray(tile) for tile in pixels]


def _curves(values: np.ndarray, width: int) -> Image.Image:
    """A time series [T, C], with a colour for each channel."""
    image = Image.new("RGB", (2 * width, 2 * _SIDE - 4), _DARK)
    heights = (0.5 - 0.45 * values / max(2, np.abs(values).max())) * image.height
    across = np.linspace(0, image.width, len(values))
    for curve, colour in zip(heights.T, _colours(values.shape[1]), strict=True):
        ImageDraw.Draw(image).line(np.stack([across, curve], 1).flatten().tolist(), colour, 3)
    return image.reduce(2)


def _colours(count: int) -> list[tuple[int, ...]]:
    return list(map(tuple, transforms.jet()[np.linspace(40, 230, count).astype(int)].tolist()))


def _skeleton_tiles(frames: np.ndarray, sensor: Sensor) -> list[Image.Image]:
    """Joints [T, J, 3] from the front, on one scale. Each joint keeps its colour."""
    tracked = np.asarray(frames.any(2))
    points = frames[tracked][:, :2] if tracked.any() else np.zeros((1, 2))
    middle = (points.min(0) + points.max(0)) / 2
    extent = np.ptp(points, axis=0).max() or 1
    is_in_image = sensor.axes == 2 or sensor.joints == _MEDIAPIPE_JOINTS  # where y points down
    places = (frames[..., :2] - middle) / extent * (0.85, 0.85 if is_in_image else -0.85) + 0.5
    colours = _colours(frames.shape[1] // sensor.people) * sensor.people

    tiles = []
    for joints, seen in zip(places, tracked, strict=True):
        tiles.append(Image.new("RGB", (2 * _SIDE, 2 * _SIDE), _DARK))
        draw = ImageDraw.Draw(tiles[-1])
        for joint in np.flatnonzero(seen):
            draw.circle((joints[joint] * 2 * _SIDE).tolist(), 4, colours[joint])
    return tiles


def timeline_chart(rows: Sequence[Mapping[str, Any]], clip: Clip) -> Image.Image:
    """Draw a recording's actions: a lane for each class that occurs, with time across."""
    from matplotlib.ticker import MaxNLocator

    labels = list(dict.fromkeys(row["label"] for row in rows))
    left, width, lane = 190, 690, 22
    bottom = 8 + lane * max(1, len(labels))
    sheet = Image.new("RGB", (left + width + 20, bottom + 44), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)

    lead = next(iter(clip.streams.values()))
    rate = lead.rate or 1
    first, length = lead.first / rate, lead.length / rate
    for tick in MaxNLocator(8, integer=length > 8).tick_values(first, first + length):
        if first <= tick <= first + length:
            x = left + width * (tick - first) / length
            draw.line((x, 4, x, bottom + 4), "#dddddd")
            draw.text((x, bottom + 14), f"{tick:g}", "black", font, "mm")
    unit = "seconds" if lead.rate else "frames"
    draw.text((left + width / 2, bottom + 32), unit, "black", font, "mm")

    for number, label in enumerate(labels):
        middle = 8 + lane * (number + 0.5)
        draw.text((left - 8, middle), printable(label)[:26], "black", font, "rm")
    for row in rows:
        top = 8 + lane * labels.index(row["label"])
        frames = row["start_frame"], row["end_frame"]
        start, end = (left + width * (frame - lead.first) / lead.length for frame in frames)
        draw.rectangle((start, top + 2, max(start, end - 1), top + lane - 3), "#1d4ed8")
        if end - start > 32:
            middle = top + lane / 2
            draw.text(((start + end) / 2, middle), f"{row['probability']:.2f}", "white", font, "mm")
    return sheet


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
