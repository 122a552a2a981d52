"""Drawing a density map over its image."""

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
    """Return the image under density [H, W] as a heat map, with its first `exemplars` boxes."""
    image = open_image(scene.image)
    shown = for_viewing(image)
    boxes = scene.boxes[:exemplars] * shown.width / image.width
    return _paint(shown, density, boxes.tolist())


def draw_sample(sample: dict[str, Any]) -> tuple[Image.Image, str]:
    """Return one of LOCA's samples under its target, with a caption."""
    boxes = [] if "reference" in sample else sample["boxes"].tolist()
    picture = _paint(unnormalised(sample["image"]), sample["target"][0], boxes)
    return picture, f"{sample['target'].sum():.1f} objects"


def _paint(image: Image.Image, density: Tensor, boxes: list[list[float]]) -> Image.Image:
    values = density.float().clamp(min=0).cpu().numpy()
    # Without the floor, the noise in an empty image would light up as brightly as objects do.
    brightest = max(values.max(), 4 / values.size)
    small = Image.fromarray(np.nan_to_num(values / brightest))
    heat = np.asarray(small.resize(image.size, Image.Resampling.BILINEAR)).clip(0, 1)

    colours = Image.fromarray(colormaps["turbo"](0.3 + 0.65 * heat, bytes=True)[..., :3])
    opacity = Image.fromarray((230 * np.minimum(1, 2.5 * heat)).astype(np.uint8))
    dimmed = image.point(lambda value: 0.7 * value)
    picture = Image.composite(colours, dimmed, opacity)

    line = max(1, min(image.size) // 200)
    for box in boxes:
        ImageDraw.Draw(picture).rectangle(box, outline="white", width=line)
    return picture
