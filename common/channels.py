"""From a scientific image's numbers, of any range and in any number of channels, to 8-bit RGB."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from .errors import UserError

# Red, green, blue, grey, cyan, magenta and yellow, as in ImageJ: the bands that each shows in.
COLOURS = ((0,), (1,), (2,), (0, 1, 2), (1, 2), (0, 2), (0, 1))
# Loader workers that are spawned inherit the environment, and no other state.
_CHOICE = "VISION_RECIPES_CHANNELS"
_NEARLY_BLACK = 1 / 16  # of white


@contextmanager
def choosing_channels(numbers: Sequence[int]) -> Iterator[None]:
    """Apply `--channels`, which count from 1, to every image that is opened meanwhile."""
    if len(numbers) > len(COLOURS) or min(numbers, default=1) < 1:
        raise UserError(f"--channels takes up to {len(COLOURS)} numbers, which count from 1")

    before = os.environ.get(_CHOICE, "")
    os.environ[_CHOICE] = " ".join(map(str, numbers))
    try:
        yield
    finally:
        os.environ[_CHOICE] = before


def chosen_channels() -> list[int]:
    return [int(word) for word in os.environ.get(_CHOICE, "").split()]


def picked(planes: np.ndarray, source: object) -> np.ndarray:
    """Return those of [C, ...] that `--channels` names, or all."""
    numbers = chosen_channels()
    if not numbers:
        return planes
    if max(numbers) > len(planes):
        raise UserError(f"{source}: --channels asks for {max(numbers)}, but it has {len(planes)}")
    return planes[[number - 1 for number in numbers]]


def to_rgb(planes: np.ndarray, is_colour: bool) -> np.ndarray:
    """[C, H, W] -> [H, W, 3] in uint8. One channel is grey, and several take `COLOURS` in turn."""
    if planes.dtype != np.uint8:
        planes = _to_8_bits(planes, is_colour)
    if len(planes) == 1:
        return np.stack([planes[0]] * 3, -1)

    rgb = np.zeros((*planes.shape[1:], 3), np.uint8)
    for number, plane in enumerate(planes):
        for band in COLOURS[number % len(COLOURS)]:
            np.maximum(rgb[..., band], plane, out=rgb[..., band])
    return rgb


def _to_8_bits(planes: np.ndarray, is_colour: bool) -> np.ndarray:
    black, white = _range_of(planes)
    scaled = np.empty(planes.shape, np.uint8)
    for plane, result in zip(planes, scaled, strict=True):
        low, high = black, white
        # One stain may be far weaker than another, while a colour must keep its balance.
        is_stain = len(planes) > 1 and not is_colour
        if is_stain and plane.max() < black + _NEARLY_BLACK * (white - black):
            low, high = _range_of(plane[None])

        with np.errstate(all="ignore"):
            values = plane.astype(np.float32)
            values -= low
            values *= 255 / (high - low)
        np.nan_to_num(values, copy=False)
        result[:] = np.rint(values.clip(0, 255, out=values), out=values)
    return scaled


def _range_of(planes: np.ndarray) -> tuple[float, float]:
    """Return the values of [C, H, W] that show as black and as white."""
    measured = _measured(planes)
    if not measured.size:
        return 0, 1
    low, peak = float(measured.min()), float(measured.max())
    if low < 0:
        return low, peak if peak > low else 0

    is_whole = planes.dtype.kind != "f" or not (measured % 1).any()
    white = _white_for(peak, is_whole)
    if 0 < peak - low < white / 64 and white > 255:  # all that varies sits on a large offset
        return low, low + _white_for(max(peak - low, 255), is_whole)

    # A hot pixel stands alone, so that no square of four pixels is as bright.
    pairs = np.fmin(planes[:, 1:], planes[:, :-1])
    squares = np.fmin(pairs[..., 1:], pairs[..., :-1])
    broad_peak = float(np.fmax.reduce(squares, axis=None, initial=0))
    if low < broad_peak < _NEARLY_BLACK * white and np.mean(measured > 2 * broad_peak) < 0.01:
        white = _white_for(broad_peak, is_whole)
    return 0, white


def _measured(planes: np.ndarray) -> np.ndarray:
    """Return the values without NaN, and without a mark such as -9999 for missing ones."""
    values = planes[np.isfinite(planes)] if planes.dtype.kind == "f" else planes
    if not values.size or values.min() > -9999:
        return values

    rest = values[values > values.min()]
    if rest.size:
        spread = float(rest.max()) - float(rest.min())
        if 0 < 4 * spread < float(rest.min()) - float(values.min()):
            return rest
    return values


def _white_for(peak: float, is_whole: bool) -> float:
    """Return the top of the least usual range that holds `peak`, which is then never dark."""
    if is_whole:  # cameras store 10, 12 or 14 bits in 16
        levels = [1, *(2**bits - 1 for bits in range(2, 17, 2))]
        return next((level for level in levels if peak <= level), peak)
    return next((level for level in (1, 255) if level / 4 <= peak <= level), peak or 1)
