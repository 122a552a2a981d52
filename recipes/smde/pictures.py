"""Drawing depth and the maps that training makes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from common.results import for_viewing

from .geometry import back_project
from .metrics import resize
from .stages import Batch

TILES = ["image", "depth", "rebuilt", "error", "mask", "normals"]
_LONGEST = 2048  # pixels of a side
_COLOUR_MAPS = {"depth": "plasma_r", "disparity": "magma", "error": "inferno", "signed": "coolwarm"}


def draw(style: str, values: Tensor, top: float | None = None) -> Image.Image:
    """Draw [C, H, W]. `top` is the value of the last colour, by default the 95th percentile."""
    from matplotlib import colormaps
    from matplotlib.colors import hsv_to_rgb

    array = np.nan_to_num(values.float().cpu().numpy())
    if style in ("rgb", "normals", "mask"):
        if style == "normals":
            array = (array + 1) / 2
        colours = np.broadcast_to(array, (3, *array.shape[1:])).transpose(1, 2, 0)
    elif style == "vectors":  # hue is the direction, and saturation the length
        hue = np.arctan2(array[1], array[0]) / math.tau % 1
        length = np.hypot(*array)
        saturation = length / max(length.max(), 1e-9)
        colours = hsv_to_rgb(np.dstack([hue, saturation, np.ones_like(hue)]))
    else:
        top = top or float(np.percentile(np.abs(array), 95))
        scaled = array[0] / max(top, 1e-9)
        if style == "signed":
            scaled = (scaled + 1) / 2
        colours = colormaps[_COLOUR_MAPS[style]](scaled.clip(0, 1))[..., :3]
    return Image.fromarray(np.rint(255 * colours.clip(0, 1)).astype(np.uint8))


def coloured_depth(depth: Tensor, size: tuple[int, int]) -> Image.Image:
    """Draw depth [h, w] in the shape of an image of (width, height), no larger than for viewing."""
    shrink = min(1, _LONGEST / max(size))
    width, height = (max(1, round(side * shrink)) for side in size)
    return draw("depth", depth[None]).resize((width, height), Image.Resampling.BILINEAR)


def normals(depth: Tensor, intrinsics: Tensor) -> Tensor:
    """Depth [H, W] -> unit vectors [3, H, W]."""
    down, right = torch.gradient(back_project(depth, intrinsics), dim=(1, 2))
    return F.normalize(torch.linalg.cross(right, down, dim=0), dim=0, eps=1e-20)


def training_grid(batch: Batch, names: Sequence[str]) -> Image.Image:
    """Return the named inputs and maps of a batch's first sample. One not made yet is grey."""
    tiles = {}  # name -> a style and [C, H, W]
    for name, values in batch.items():
        if isinstance(values, Tensor) and values.ndim == 4 and values.shape[1] == 3:
            tiles[name] = "rgb", values[0]
    tiles |= batch.get("tiles", {})
    if "depth" in tiles:
        _, depth = tiles["depth"]
        tiles["normals"] = "normals", normals(depth[0].float(), batch["intrinsics"][0])

    wanted = {*names, "image", "depth"}
    drawn = {name: draw(*tile) for name, tile in tiles.items() if name in wanted}
    if "depth" in drawn:
        drawn["overlay"] = Image.blend(drawn.get("seen", drawn["image"]), drawn["depth"], 0.6)
    return _grid({name: drawn.get(name) for name in names}, drawn["image"].size)


def draw_sample(sample: Mapping[str, Tensor]) -> tuple[Image.Image, str]:
    """Return a dataset's image beside another view of it, or under its ground truth."""
    views = [name for name in ("image", "other", "previous", "next") if name in sample]
    tiles = {name: draw("rgb", sample.get(f"{name}_aug", sample[name]) / 255) for name in views[:2]}
    image = tiles["image"]

    truth = sample.get("truth")
    if truth is not None and truth.any():
        truth = F.adaptive_max_pool2d(truth[None], (image.height, image.width))
        measured = draw("mask", truth > 0).convert("L")
        tiles["truth"] = Image.composite(draw("depth", truth, float(truth.max())), image, measured)
    return _grid(tiles, image.size), ", ".join(views)


def comparison(image: Tensor, depth: Tensor, truth: Tensor | None) -> Image.Image:
    """Return an image [3, h, w] and its depth [h, w], with any ground truth [H, W] and error."""
    picture = draw("rgb", image)
    if truth is None:
        top = float(np.percentile(depth.numpy(), 95))
        tiles = {"image": picture, "depth": draw("depth", depth[None], top)}
        return _with_scales(_grid(tiles, picture.size), [("depth", top)])

    top = float(np.percentile(truth[truth > 0].numpy(), 95))
    error = torch.where(truth > 0, (resize(depth, truth.shape) - truth).abs() / truth, 0)

    # Pooling, unlike resizing, keeps the isolated points of a laser scan.
    truth = F.adaptive_max_pool2d(truth[None], image.shape[1:])
    error = F.adaptive_max_pool2d(error[None], image.shape[1:])

    measured = draw("mask", truth > 0).convert("L")
    dark = picture.point(lambda value: value // 3)
    tiles = {
        "image": picture,
        "depth": draw("depth", depth[None], top),
        "ground truth": Image.composite(draw("depth", truth, top), dark, measured),
        "relative error": Image.composite(draw("error", error, 0.5), dark, measured),
    }
    return _with_scales(_grid(tiles, picture.size), [("depth", top), ("error", 0.5)])


def beside_image(image: Image.Image, depth: Tensor) -> Image.Image:
    """Return an image and its depth [H, W], each no larger than for viewing."""
    small = for_viewing(image, _LONGEST // 2)
    pixels = torch.from_numpy(np.array(small)).permute(2, 0, 1) / 255
    return comparison(pixels, resize(depth.float(), (small.height, small.width)), None)


def _with_scales(sheet: Image.Image, scales: Sequence[tuple[str, float]]) -> Image.Image:
    """Add a bar below for each style, with the values that its colours stand for."""
    result = ImageOps.expand(sheet, (0, 0, 0, 32), "white")
    pen = ImageDraw.Draw(result)
    width = sheet.width // 2 - 16
    for number, (style, top) in enumerate(scales):
        left = 8 + number * sheet.width // 2
        ramp = torch.linspace(0, top, width).expand(1, 12, -1)
        result.paste(draw(style, ramp, top), (left, sheet.height + 4))
        labels = {0: ("0", "la"), width // 2: (f"{style} {top / 2:.3g}", "ma")}
        for x, (text, anchor) in (labels | {width: (f"{top:.3g}", "ra")}).items():
            pen.text((left + x, sheet.height + 18), text, "black", anchor=anchor)
    return result


def _grid(tiles: Mapping[str, Image.Image | None], size: tuple[int, int]) -> Image.Image:
    width, height = (side * max(1, 400 // size[0]) for side in size)
    sheet = Image.new("RGB", (2 * width, math.ceil(len(tiles) / 2) * height), "grey")
    for number, (name, tile) in enumerate(tiles.items()):
        x, y = number % 2 * width, number // 2 * height
        if tile is not None:
            sheet.paste(tile.resize((width, height), Image.Resampling.NEAREST), (x, y))
        ImageDraw.Draw(sheet).text(
            (x + 4, y + 2), name, "white", stroke_width=1, stroke_fill="black"
        )
    return sheet
