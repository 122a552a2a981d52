"""From decoded frames to the model's input.

Loaders choose frames, crop and flip, all in uint8. Colouring, resizing and jitter follow on the device, in batches.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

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
    centred: int | None = (
        None  # that side in the frame's own pixels, where its rounding places the window
    )


def geometry(config: ActionMaeConfig, modality: str) -> Geometry:
    framing, size, side, rgb = (
        config.framing,
        config.image_size,
        config.crop_size,
        modality == "rgb",
    )
    if framing == "whole":
        return Geometry(None, None, None, size, size, size)
    if framing == "stretch":
        return Geometry(None, None, None, size * 8 // 7, size, size)
    if framing == "uwa3d":
        return Geometry(None, 176 if rgb else None, (64, 72) if rgb else None, size, size, size)
    if framing == "utd_mhad":  # people stand in the middle, and low in the frame
        return Geometry(240, 224, (16, 48), size * 8 // 7, size, size)
    window, crop = (side, int(0.8 * side)) if rgb else (int(1.2 * side), side)
    # The authors' NTU 120 scores come from an evaluation without the zoom that training uses.
    centred = window if rgb and framing == "ntu_no_zoom" else crop
    canvas, crop, eval_crop = (
        round(length * min(1, size / side)) for length in (window, crop, centred)
    )
    return Geometry(
        270 if rgb and framing != "nw_ucla" else None,
        window,
        None,
        canvas,
        crop,
        eval_crop,
        centred,
    )


@functools.cache
def jet() -> np.ndarray:
    """Return the colours [256, 3] of depth."""
    from matplotlib import colormaps

    return np.asarray(colormaps["jet"](np.arange(256), bytes=True))[:, :3].copy()


def in_colour(frames: np.ndarray, modality: str) -> np.ndarray:
    """uint8 [..., 1 or 3] -> [..., 3]. One channel is a colour index for depth, and grey otherwise."""
    if frames.shape[-1] == 3:
        return frames
    return jet()[frames[..., 0]] if modality == "depth" else frames.repeat(3, -1)


def to_canvas(
    frame: np.ndarray,
    modality: str,
    where: Geometry,
    depth_range: tuple[float, float] | None = None,
) -> np.ndarray:
    """Return uint8 [canvas, canvas, 1 or 3] from a picture [H, W, 3] or from measurements [H, W]."""
    if frame.ndim == 2:
        frame = (colour_index(frame, depth_range) if modality == "depth" else frame)[..., None]
    if where.height and len(frame) > where.height:
        frame = _resize(
            frame, modality, round(frame.shape[1] * where.height / len(frame)), where.height
        )
    if side := where.window:
        if min(frame.shape[:2]) < side or (
            where.corner and (np.add(where.corner, side) > frame.shape[:2]).any()
        ):
            frame = _pad(in_colour(frame, modality), side, where.corner)
        inner = where.centred or side
        starts = (
            min(round((n - inner) / 2) - round((side - inner) / 2), n - side)
            for n in frame.shape[:2]
        )
        top, left = where.corner or starts
        frame = frame[top : top + side, left : left + side]
    return _resize(frame, modality, where.canvas, where.canvas)


def _pad(frame: np.ndarray, side: int, corner: tuple[int, int] | None) -> np.ndarray:
    lacking = np.maximum(np.add(corner or (0, 0), side) - frame.shape[:2], 0)
    return np.pad(frame, [*((0, n) if corner else (n // 2, n - n // 2) for n in lacking), (0, 0)])


def _resize(frame: np.ndarray, modality: str, width: int, height: int) -> np.ndarray:
    if frame.shape[:2] == (height, width):
        return frame
    frame = (
        in_colour(frame, modality) if modality == "depth" else frame
    )  # colour indices cannot be averaged
    image = Image.fromarray(frame[..., 0] if frame.shape[2] == 1 else frame)
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)).reshape(
        height, width, -1
    )


def even_frames(length: int, count: int) -> np.ndarray:
    return (
        np.arange(length)
        if length <= count
        else np.round(np.arange(count) * length / count).astype(int)
    )


@dataclass(frozen=True)
class Augmentation:
    temporal: bool = True
    per: Literal["frame", "clip"] = "frame"
    flip: float = 0.5
    jitter: float = 1.0

    def frames(self, lengths: Mapping[str, int], count: int) -> dict[str, np.ndarray]:
        """Draw the same moments of every modality, also where their frame rates differ."""
        if not self.temporal:
            return {modality: even_frames(length, count) for modality, length in lengths.items()}
        longest = max(lengths.values())
        drawn = np.sort(np.random.permutation(longest)[:count])
        return {
            m: np.arange(length) if length <= count else drawn * length // longest
            for m, length in lengths.items()
        }

    def crop(self, frames: np.ndarray, side: int) -> np.ndarray:
        """[T, canvas, canvas, C] -> [T, side, side, C], cut at random and perhaps mirrored."""
        draws = self._uniform(len(frames), 3)
        corners = (draws[:, :2] * (frames.shape[1] - side + 1)).astype(int)
        return np.stack(
            [
                frame[top : top + side, left : left + side][:, :: -1 if mirrored else 1]
                for frame, (top, left), mirrored in zip(
                    frames, corners, draws[:, 2] < self.flip, strict=True
                )
            ]
        )

    def colours(self, count: int) -> Tensor:
        """Return [count, 3]: a brightness factor, a turn of the hue and another factor. One factor is 1."""
        brightness, hue, order = (self._uniform(count, 3) - 0.5).T
        brightness, first = brightness * self.jitter, order < 0
        return torch.tensor(
            np.stack([1 + brightness * first, 0.6 * hue * self.jitter, 1 + brightness * ~first], 1)
        )

    def _uniform(self, count: int, columns: int) -> np.ndarray:
        return np.broadcast_to(
            np.random.random((count if self.per == "frame" else 1, columns)), (count, columns)
        )


def centre_crop(frames: np.ndarray, side: int) -> np.ndarray:
    start = round((frames.shape[1] - side) / 2)
    return frames[:, start : start + side, start : start + side]


def model_inputs(batch: Mapping[str, Any], config: ActionMaeConfig) -> dict[str, Any]:
    """Return the model's `inputs` and `masks` for a batch, on the batch's device."""
    inputs = {}
    for modality, frames in batch["frames"].items():
        if modality != "skeleton":
            colours = batch.get("colours") if modality == "rgb" else None
            frames = normalise(to_images(frames, modality, config.image_size, colours))
            if modality in batch["masks"]:
                frames *= batch["masks"][modality][..., None, None, None]
        inputs[modality] = frames
    return {"inputs": inputs, "masks": batch["masks"]}


def to_images(frames: Tensor, modality: str, size: int, colours: Tensor | None = None) -> Tensor:
    """uint8 [N, T, H, W, 1 or 3] -> [N, T, 3, size, size] in [0, 1], jittered by `colours` [N, T, 3]."""
    if frames.shape[-1] == 1 and modality == "depth":
        frames = _jet_on(frames.device)[frames[..., 0].int()]
    images = frames.expand(*frames.shape[:-1], 3).flatten(0, 1).permute(0, 3, 1, 2) / 255
    if images.shape[-1] != size:
        images = F.interpolate(
            images, (size, size), mode="bilinear", antialias=images.shape[-1] > size
        )
    if colours is not None:
        before, turn, after = colours.flatten(0, 1).T[..., None, None, None]
        images = (
            turn_hue(images.contiguous().mul_(before).clamp_(max=1), turn).mul_(after).clamp_(max=1)
        )
    return images.unflatten(0, frames.shape[:2])


@functools.cache
def _jet_on(device: torch.device) -> Tensor:
    return torch.from_numpy(jet()).to(device)
