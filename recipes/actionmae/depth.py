"""From depth in any unit to the 256 colours that the model sees."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

_NO_READING = 65535  # what many sensors store, as others store 0
_HEADROOM = 256 / 240  # keeps colours for what lies beyond the range
_SIDE = 160  # pixels that are looked at, along a frame's longer side


def colour_index(depth: np.ndarray, depth_range: tuple[float, float] | None) -> np.ndarray:
    """[H, W] -> uint8 [H, W]. Without a range, a frame spans its own, as in the paper."""
    depth = _finite(depth)
    low, high = depth_range or (depth.min(), depth.max())
    return ((depth - low) * 256 / (high - low or 1)).clip(0, 255).astype(np.uint8)


def clip_range(frames: Iterable[np.ndarray]) -> tuple[float, float]:
    """Return one range for all frames, up to the farthest surface. Stray pixels do not count."""
    extremes = []
    for frame in frames:
        if frame.ndim == 2:  # the others have colours already
            stride = max(frame.shape) // _SIDE + 1
            extremes.append(_extremes(_finite(frame[::stride, ::stride])))
    if not extremes:
        return 0.0, 0.0

    lows, highs = np.array(extremes).T
    # In a long clip, a few whole frames may be faulty too.
    low, high = np.percentile(lows, 2, method="lower"), np.percentile(highs, 98, method="higher")
    return float(low), float(low + ((high or highs.max()) - low) * _HEADROOM)


def _extremes(depth: np.ndarray) -> tuple[float, float]:
    """Return the least and greatest reading of a frame's surfaces. They always include 0."""
    depth = np.where(depth == _NO_READING, 0, depth)
    smooth = _median_of_three(_median_of_three(depth).T)
    readings = smooth[smooth != 0] if smooth.any() else depth[depth != 0]
    if not readings.size:
        return 0.0, 0.0
    low, high = np.percentile(readings, [0.1, 99.9], method="nearest").tolist()
    return min(low, 0.0), max(high, 0.0)


def _median_of_three(rows: np.ndarray) -> np.ndarray:
    if len(rows) < 3:
        return rows
    above, middle, below = rows[:-2], rows[1:-1], rows[2:]
    return np.asarray(middle.clip(np.minimum(above, below), np.maximum(above, below)))


def _finite(depth: np.ndarray) -> np.ndarray:
    if depth.dtype.kind != "f":
        return depth.astype(np.float32)
    return np.nan_to_num(depth.astype(np.float32), copy=False, posinf=0, neginf=0)
