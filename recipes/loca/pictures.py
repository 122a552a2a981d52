"""Drawing a density map over its picture."""

from __future__ import annotations

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw
from torch import Tensor

from common.images import open_image

from .scene import Scene


def overlay(scene: Scene, density: Tensor, exemplars: int | None) -> Image.Image:
    """Return the picture at its own size, with density [H, W] as a heat map and its first `exemplars` boxes."""
    picture = open_image(scene.image)
    values = density.float().clamp(min=0).cpu().numpy()
    # Without the floor, the noise in an empty picture would light up as brightly as objects do.
    heat = np.nan_to_num(values / max(values.max(), 4 / values.size))
    heat = np.asarray(Image.fromarray(heat).resize(picture.size, Image.Resampling.BILINEAR)).clip(0, 1)
    colours = Image.fromarray(colormaps["turbo"](0.3 + 0.65 * heat, bytes=True)[..., :3])
    opacity = Image.fromarray((230 * np.minimum(1, 2.5 * heat)).astype(np.uint8))
    result = Image.composite(colours, picture.point(lambda value: 0.7 * value), opacity)
    for box in scene.boxes[:exemplars]:
        ImageDraw.Draw(result).rectangle(box.tolist(), outline="white", width=max(1, min(picture.size) // 200))
    return result
