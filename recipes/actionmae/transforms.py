"""From decoded frames to the model's input.

Loaders choose frames, crop and flip, all in uint8. Colouring, resizing and jitter follow on the
device, in batches.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from common.colour import normalise, turn_hue

from .config import ActionMaeConfig
from .depth import colour_index


@dataclass(frozen=True)
class Geometry:
    """The part of a frame that is ever shown. Its `canvas` is what the cache stores."""

    height: int | None  # taller frames are first shrunk to this
    window: int | None  # the side of the square that is cut out; None takes the whole frame
    corner: tuple[int, int] | None  # its top and left; None centres it
    canvas: int  # the side that the window is resized to
    crop: int  # the side of training's random crop of the canvas
    eval_crop: int  # the side of evaluation's centre crop
    centred: int | None = None  # that side in the frame's pixels; its rounding places the window


class InputSize(Protocol):
    """A model's config, or the options that have adopted it."""

    @property
    def image_size(self) -> int: ...


def geometry(config: ActionMaeConfig, modality: str) -> Geometry:
    framing, size = config.framing, config.image_size
    rgb = modality == "rgb"  # the benchmarks' crops are for their own sensors
    if framing == "whole":
        return Geometry(None, None, None, size, size, size)
    if framing == "stretch":
        return Geometry(None, None, None, size * 8 // 7, size, size)
    if framing == "uwa3d" and rgb:
        return Geometry(None, 176, (64, 72), size, size, size)
    if framing == "uwa3d":
        return Geometry(None, None, None, size, size, size)
    if framing == "utd_mhad":  # people stand in the middle, and low in the frame
        return Geometry(240, 224, (16, 48), size * 8 // 7, size, size)

    # NTU and NW-UCLA, first in the frame's own pixels
    side = config.crop_size
    window = side if rgb else int(1.2 * side)
    crop = int(0.8 * side) if rgb else side
    height = 270 if rgb and framing != "nw_ucla" else None
    # The authors' NTU 120 scores come from an evaluation without the zoom that training uses.
    centred = window if rgb and framing == "ntu_no_zoom" else crop

    scale = min(1, size / side)
    return Geometry(
        height,
        window,
        corner=None,
        canvas=round(window * scale),
        crop=round(crop * scale),
        eval_crop=round(centred * scale),
        centred=centred,
    )


@functools.cache
def jet() -> np.ndarray:
    """Return the colours [256, 3] of depth."""
    from matplotlib import colormaps

    return np.asarray(colormaps["jet"](np.arange(256), bytes=True))[:, :3].copy()


def in_colour(frames: np.ndarray, modality: str) -> np.ndarray:
    """uint8 [..., 1 or 3] -> [..., 3]. One channel is a colour index for depth, or else grey."""
    if frames.shape[-1] == 3:
        return frames
    return jet()[frames[..., 0]] if modality == "depth" else frames.repeat(3, -1)


def to_canvas(
    frame: np.ndarray,
    modality: str,
    where: Geometry,
    depth_range: tuple[float, float] | None = None,
) -> np.ndarray:
    """Return uint8 [canvas, canvas, 1 or 3] from an image [H, W, 3] or measurements [H, W]."""
    if frame.ndim == 2:
        if modality == "depth":
            frame = colour_index(frame, depth_range)
        frame = frame[..., None]

    if where.height and len(frame) > where.height:
        width = round(frame.shape[1] * where.height / len(frame))
        frame = _resize(frame, modality, width, where.height)
    if where.window:
        frame = _cut_window(frame, modality, where.window, where)
    return _resize(frame, modality, where.canvas, where.canvas)


def _cut_window(frame: np.ndarray, modality: str, side: int, where: Geometry) -> np.ndarray:
    """Return the square of this side. A frame that is too small for it is padded with black."""
    lacking = np.maximum(np.add(where.corner or (0, 0), side) - frame.shape[:2], 0)
    if lacking.any():
        margins = [(0, n) if where.corner else (n // 2, n - n // 2) for n in lacking]
        frame = np.pad(in_colour(frame, modality), [*margins, (0, 0)])

    def centred_start(length: int) -> int:
        inner = where.centred or side
        return min(round((length - inner) / 2) - round((side - inner) / 2), length - side)

    top, left = where.corner or map(centred_start, frame.shape[:2])
    return frame[top : top + side, left : left + side]


def _resize(frame: np.ndarray, modality: str, width: int, height: int) -> np.ndarray:
    if frame.shape[:2] == (height, width):
        return frame
    if modality == "depth":  # colour indices cannot be averaged
        frame = in_colour(frame, modality)
    image = Image.fromarray(frame[..., 0] if frame.shape[2] == 1 else frame)
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(resized).reshape(height, width, -1)


def even_frames(length: int, count: int) -> np.ndarray:
    if length <= count:
        return np.arange(length)
    return np.round(np.arange(count) * length / count).astype(int)


def stretched_frames(length: int, count: int, warp: np.ndarray | None = None) -> np.ndarray:
    """Return `count` frames, so those of a short clip repeat. `resampling` explains `warp`."""
    if warp is None:
        return np.arange(count) * length // count
    moments = np.interp(np.arange(count) / count, np.linspace(0, 1, len(warp)), warp)
    return np.asarray(moments * length).astype(int).clip(0, length - 1)


@dataclass(frozen=True)
class Augmentation:
    temporal: bool = True
    per: Literal["frame", "clip"] = "frame"
    flip: float = 0.5
    jitter: float = 1.0
    distort: float = 0.0

    def frames(self, lengths: Mapping[str, int], count: int) -> dict[str, np.ndarray]:
        """Draw the same moments of every modality, also where their frame rates differ."""
        if not self.temporal:
            return {modality: even_frames(length, count) for modality, length in lengths.items()}
        longest = max(lengths.values(), default=0)
        drawn = np.sort(np.random.permutation(longest)[:count])
        return {
            m: np.arange(length) if length <= count else drawn * length // longest
            for m, length in lengths.items()
        }

    def crop(self, frames: np.ndarray, side: int) -> np.ndarray:
        """[T, canvas, canvas, C] -> [T, side, side, C], cut at random and perhaps mirrored."""
        draws = self._uniform(len(frames), 3)
        corners = (draws[:, :2] * (frames.shape[1] - side + 1)).astype(int)
        flips = draws[:, 2] < self.flip

        crops = []
        for frame, (top, left), mirrored in zip(frames, corners, flips, strict=True):
            square = frame[top : top + side, left : left + side]
            crops.append(square[:, ::-1] if mirrored else square)
        return np.stack(crops)

    def colours(self, count: int) -> Tensor:
        """Return [count, 3]: a factor on brightness, a turn of the hue, and another factor.

        One factor is 1, so that brightness changes either before the hue or after it.
        """
        brightness, hue, order = (self._uniform(count, 3) - 0.5).T
        brightness = brightness * self.jitter
        before = 1 + brightness * (order < 0)
        after = 1 + brightness * (order >= 0)
        return torch.tensor(np.stack([before, 0.6 * hue * self.jitter, after], 1))

    def _uniform(self, count: int, columns: int) -> np.ndarray:
        rows = count if self.per == "frame" else 1
        return np.broadcast_to(np.random.random((rows, columns)), (count, columns))


def centre_crop(frames: np.ndarray, side: int) -> np.ndarray:
    start = round((frames.shape[1] - side) / 2)
    return frames[:, start : start + side, start : start + side]


def model_inputs(batch: Mapping[str, Any], config: InputSize) -> dict[str, Any]:
    """Return the model's arguments for a batch, on the batch's device."""
    inputs = {}
    for modality, frames in batch["frames"].items():
        if frames.dtype == torch.uint8:  # the others are keypoints, time series or features
            style = batch["styles"][modality]
            colours = batch.get("colours") if style == "rgb" else None
            frames = normalise(to_images(frames, style, config.image_size, colours))
            if modality in batch["masks"]:
                frames *= batch["masks"][modality][..., None, None, None]
        inputs[modality] = frames

    arguments = {"inputs": inputs, "masks": batch["masks"]}
    return arguments | {key: batch[key] for key in ("places", "present") if key in batch}


def to_images(frames: Tensor, modality: str, size: int, colours: Tensor | None = None) -> Tensor:
    """uint8 [N, T, H, W, 1 or 3] -> [N, T, 3, size, size] in 0..1. `colours` is [N, T, 3]."""
    if frames.shape[-1] == 1 and modality == "depth":
        frames = _jet_on(frames.device)[frames[..., 0].int()]
    images = frames.expand(*frames.shape[:-1], 3).flatten(0, 1).permute(0, 3, 1, 2) / 255
    if images.shape[-1] != size:
        shrinks = images.shape[-1] > size
        images = F.interpolate(images, (size, size), mode="bilinear", antialias=shrinks)

    if colours is not None:
        before, turn, after = colours.flatten(0, 1).T[..., None, None, None]
        images = images.contiguous().mul_(before).clamp_(max=1)
        images = turn_hue(images, turn).mul_(after).clamp_(max=1)
    return images.unflatten(0, frames.shape[:2])


@functools.cache
def _jet_on(device: torch.device) -> Tensor:
    return torch.from_numpy(jet()).to(device)
