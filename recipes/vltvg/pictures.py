"""Drawing an answer: its box, the verification map, and where each decoder stage looked."""

from __future__ import annotations

import functools
import itertools
import math
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from common.images import open_image

from .answer import Scored
from .inference import Answer
from .phrases import mirror
from .query import Query

_SIDE = 512  # pixels of the image's long side
_GAP = 4
_LINE = 22
_FOUND = "#ff2d55"
_COLOURS = (_FOUND, "#00b0ff", "#ffd800", "#c060ff", "#ff8c00", "#00e0c0")
_TRUE = "#20e070"


def draw_sample(sample: dict[str, Any]) -> tuple[Image.Image, str]:
    """Return a dataset's canvas with its box, and its phrase as the model reads it."""
    canvas = Image.fromarray(sample["image"].permute(1, 2, 0).numpy()).resize((_SIDE, _SIDE))
    centre, size = sample["target"].view(2, 2)
    _outline(canvas, [*(centre - size / 2).tolist(), *(centre + size / 2).tolist()], (1, 1), _TRUE)
    return canvas, mirror(sample["phrase"]) if sample["mirrored"] else sample["phrase"]


def draw_boxes(query: Query, boxes: Tensor, scores: Tensor | None) -> Image.Image:
    """Return the image under its phrase, with boxes [N, 4] in red and any ground truth in green."""
    original = open_image(query.image)
    picture = _with_boxes(original, query, boxes, _scaled(original.size, _SIDE))

    if scores is not None:
        _label(picture, boxes, [f"{score:.2g}" for score in scores.tolist()], original.size)

    title = query.phrase if len(boxes) else f"not found: {query.phrase}"
    sheet, top = _titled(title, picture.width, picture.height)
    sheet.paste(picture, (0, top))
    return sheet


def draw_phrases(image: Image.Image, found: Mapping[str, Scored]) -> Image.Image:
    """Return an image under its phrases, with each one's boxes in a colour of their own."""
    picture = image.resize(_scaled(image.size, _SIDE), Image.Resampling.BILINEAR)
    for (phrase, (boxes, scores)), colour in zip(found.items(), itertools.cycle(_COLOURS)):
        for box in boxes.tolist():
            _outline(picture, box, image.size, colour)
        name = textwrap.shorten(phrase, 30) if len(found) > 1 else ""
        numbers = [""] * len(boxes) if scores is None else [f"{s:.2g}" for s in scores.tolist()]
        _label(picture, boxes, [f"{name} {number}".strip() for number in numbers], image.size)

    titles = [key if len(boxes) else f"not found: {key}" for key, (boxes, _) in found.items()]
    sheet, top = _titled("; ".join(titles), picture.width, picture.height)
    sheet.paste(picture, (0, top))
    return sheet


def _label(picture: Image.Image, boxes: Tensor, labels: list[str], size: tuple[int, int]) -> None:
    """Write into the corners of boxes [N, 4] of an image of `size`. The first ends on top."""
    pen = ImageDraw.Draw(picture)
    zoom = picture.width / size[0]
    for box, label in reversed(list(zip(boxes.tolist(), labels, strict=True))):
        room = picture.width - _font(15).getlength(label) - _GAP
        corner = min(box[0] * zoom + _GAP, room), box[1] * zoom + _GAP
        pen.text(corner, label, "white", _font(15), stroke_width=2, stroke_fill="black")


def explain(query: Query, answer: Answer, canvas: int) -> Image.Image:
    """Return the image and its box, under the phrase and beside two rows of VLTVG's maps."""
    original = open_image(query.image)
    small = original.resize(_scaled(original.size, _SIDE // 2), Image.Resampling.BILINEAR)
    large_size = 2 * small.width, 2 * small.height + _GAP
    large = _with_boxes(original, query, answer.boxes[-1:], large_size)

    tiles = [_heat(small, answer.verification, answer.region, canvas, "verification")]
    if answer.attention is not None:
        for stage, weights in enumerate(answer.attention):
            tile = _heat(small, weights, answer.region, canvas, f"stage {stage + 1}")
            _outline(tile, answer.boxes[stage].tolist(), query.size, "white")
            tiles.append(tile)

    columns = math.ceil(len(tiles) / 2)
    width = large.width + columns * (small.width + _GAP)
    sheet, top = _titled(query.phrase, width, large.height)
    sheet.paste(large, (0, top))
    for number, tile in enumerate(tiles):
        row, column = divmod(number, columns)
        x = large.width + _GAP + column * (small.width + _GAP)
        y = top + row * (small.height + _GAP)
        sheet.paste(tile, (x, y))
    return sheet


def _titled(title: str, width: int, height: int) -> tuple[Image.Image, int]:
    """Return a sheet with room of this size under a title, and where that room starts."""
    lines = textwrap.wrap(title, max(20, width // 10), max_lines=3)
    top = _LINE * len(lines) + _GAP
    sheet = Image.new("RGB", (width, top + height), "#202020")
    ImageDraw.Draw(sheet).multiline_text((_GAP, 2), "\n".join(lines), "white", _font(16))
    return sheet, top


def _scaled(size: tuple[int, int], long_side: int) -> tuple[int, int]:
    width, height = (max(1, round(side * long_side / max(size))) for side in size)
    return width, height


def _with_boxes(
    original: Image.Image, query: Query, boxes: Tensor, size: tuple[int, int]
) -> Image.Image:
    picture = original.resize(size, Image.Resampling.BILINEAR)
    if query.box:
        _outline(picture, list(query.box), query.size, _TRUE)
    for box in boxes.tolist():
        _outline(picture, box, query.size, _FOUND)
    return picture


def _heat(
    picture: Image.Image, values: Tensor, region: Tensor, canvas: int, title: str
) -> Image.Image:
    """Lay the image's part of a map [H, W] of the canvas over it, scaled to the map's own range."""
    from matplotlib import colormaps

    grid = np.nan_to_num(values.float().numpy())
    grid = (grid - grid.min()) / max(np.ptp(grid), 1e-12)
    top, left, height, width = (region / canvas).tolist()
    rows, columns = grid.shape
    window = (
        left * columns,
        top * rows,
        min(1, left + width) * columns,
        min(1, top + height) * rows,
    )
    heat = np.asarray(Image.fromarray(grid).resize(picture.size, Image.Resampling.BILINEAR, window))
    colours = Image.fromarray(colormaps["inferno"](heat, bytes=True)[..., :3])
    tile = Image.blend(picture.convert("L").convert("RGB"), colours, 0.65)
    ImageDraw.Draw(tile).text(
        (_GAP, 2), title, "white", _font(13), stroke_width=2, stroke_fill="black"
    )
    return tile


def _outline(picture: Image.Image, box: list[float], size: tuple[int, int], colour: str) -> None:
    scaled = np.nan_to_num(box) * np.tile(np.divide(picture.size, size), 2)
    ImageDraw.Draw(picture).rectangle(
        scaled.tolist(), outline=colour, width=1 + max(picture.size) // 200
    )


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    from matplotlib import font_manager

    path = font_manager.findfont("DejaVu Sans")  # it comes with matplotlib
    return ImageFont.truetype(path, size)
