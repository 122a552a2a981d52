"""Drawing an answer: its box, the verification map, and where each decoder stage looked."""

from __future__ import annotations

import functools
import math
import textwrap
from typing import Any

import numpy as np
from matplotlib import colormaps, font_manager
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from common.images import open_image

from .inference import Answer
from .phrases import mirror
from .query import Query

_SIDE, _GAP, _LINE = 512, 4, 22
_FOUND, _TRUE = "#ff2d55", "#20e070"


def draw_sample(sample: dict[str, Any]) -> tuple[Image.Image, str]:
    """Return a dataset's canvas with its box, and its phrase as the model reads it."""
    canvas = Image.fromarray(sample["image"].permute(1, 2, 0).numpy()).resize((_SIDE, _SIDE))
    centre, size = sample["target"].view(2, 2)
    _outline(canvas, [*(centre - size / 2).tolist(), *(centre + size / 2).tolist()], (1, 1), _TRUE)
    return canvas, mirror(sample["phrase"]) if sample["mirrored"] else sample["phrase"]


def explain(query: Query, answer: Answer, canvas: int) -> Image.Image:
    """Return the picture with its box (red; the true one is green), and half-size maps beside it."""
    original = open_image(query.image)
    half = [max(1, round(side * _SIDE / 2 / max(original.size))) for side in original.size]
    large = original.resize((2 * half[0], 2 * half[1] + _GAP), Image.Resampling.BILINEAR)
    small = original.resize((half[0], half[1]), Image.Resampling.BILINEAR)
    if query.box:
        _outline(large, list(query.box), query.size, _TRUE)
    _outline(large, answer.boxes[-1].tolist(), query.size, _FOUND)

    tiles = [_heat(small, answer.verification, answer.region, canvas, "verification")]
    for stage, weights in enumerate([] if answer.attention is None else answer.attention):
        tiles.append(_heat(small, weights, answer.region, canvas, f"stage {stage + 1}"))
        _outline(tiles[-1], answer.boxes[stage].tolist(), query.size, "white")

    width = large.width + math.ceil(len(tiles) / 2) * (small.width + _GAP)
    lines = textwrap.wrap(query.phrase, max(20, width // 10), max_lines=3)
    top = _LINE * len(lines) + _GAP
    sheet = Image.new("RGB", (width, top + large.height), "#202020")
    ImageDraw.Draw(sheet).multiline_text((_GAP, 2), "\n".join(lines), "white", _font(16))
    sheet.paste(large, (0, top))
    for number, tile in enumerate(tiles):
        row, column = divmod(number, math.ceil(len(tiles) / 2))
        sheet.paste(
            tile,
            (large.width + _GAP + column * (small.width + _GAP), top + row * (small.height + _GAP)),
        )
    return sheet


def _heat(
    picture: Image.Image, values: Tensor, region: Tensor, canvas: int, title: str
) -> Image.Image:
    """Lay the picture's part of a map [H, W] of the canvas over it, scaled to the map's own range."""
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
    return ImageFont.truetype(
        font_manager.findfont("DejaVu Sans"), size
    )  # it comes with matplotlib
