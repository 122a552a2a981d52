"""Drawing a density map over its picture."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw
from torch import Tensor

from common.images import open_image, unnormalised
from common.results import for_viewing

from .scene import Scene


def overlay(scene: Scene, density: Tensor, exemplars: int | None) -> Image.Image:
    """Return the picture for viewing, with density [H, W] as a heat map and its first `exemplars` boxes."""
    picture = open_image(scene.image)
    width, picture = picture.width, for_viewing(picture)
    return _paint(picture, density, (scene.boxes[:exemplars] * picture.width / width).tolist())


def draw_sample(sample: dict[str, Any]) -> tuple[Image.Image, str]:
    """Return a dataset's sample under its target, with a caption."""
    boxes = [] if "reference" in sample else sample["boxes"].tolist()
    return _paint(
        unnormalised(sample["image"]), sample["target"][0], boxes
    ), f"{sample['target'].sum():.1f} objects"


def _paint(picture: Image.Image, density: Tensor, boxes: list[list[float]]) -> Image.Image:
    values = density.float().clamp(min=0).cpu().numpy()
    # Without the floor, the noise in an empty picture would light up as brightly as objects do.
    heat = np.nan_to_num(values / max(values.max(), 4 / values.size))
    heat = np.asarray(Image.fromarray(heat).resize(picture.size, Image.Resampling.BILINEAR)).clip(
        0, 1
    )
    colours = Image.fromarray(colormaps["turbo"](0.3 + 0.65 * heat, bytes=True)[..., :3])
    opacity = Image.fromarray((230 * np.minimum(1, 2.5 * heat)).astype(np.uint8))
    result = Image.composite(colours, picture.point(lambda value: 0.7 * value), opacity)
    for box in boxes:
        ImageDraw.Draw(result).rectangle(
            box, outline="white", width=max(1, min(picture.size) // 200)
        )
    return result
