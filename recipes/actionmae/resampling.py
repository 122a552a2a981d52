"""Stretching a signal of any length and rate to the model's steps, and varying it in training."""

from __future__ import annotations

import numpy as np
from scipy.spatial.transform import Rotation

from .sensors import Sensor

LEAST_POINTS = 4  # that a step of a time series averages


def random_warp() -> np.ndarray:
    """Return the moments of a clip, from about 0 to 1, that evenly spaced steps are to show.

    A clip may lose its ends, or gain a pause there, and its pace changes along the way.
    """
    start, end = np.random.uniform(-0.15, 0.15, 2)
    paces = np.random.uniform(0.7, 1.3, 4)
    progress = np.concatenate([[0], paces.cumsum() / paces.sum()])
    return np.asarray(start + progress * (1 + end - start))


def to_steps(
    values: np.ndarray, steps: int, sensor: Sensor, warp: np.ndarray | None = None
) -> np.ndarray:
    """Return joints [steps, J, 3], or each step's mean and deviation of a series [steps, 2 * C].

    The deviations keep the strength of what changes faster than the steps, as an EMG does.
    """
    if sensor.kind == "keypoints":
        return _at(values, np.linspace(0, 1, steps), warp)
    points = max(LEAST_POINTS, -(-len(values) // steps))
    middles = (np.arange(steps * points) + 0.5) / (steps * points)
    fine = _at(values, middles, warp).reshape(steps, points, -1)
    return np.concatenate([fine.mean(1), fine.std(1)], 1)


def distorted(values: np.ndarray, sensor: Sensor, strength: float) -> np.ndarray:
    """Return a clip as if from another person, another camera or a loose strap."""
    if sensor.kind == "series":
        count = values.shape[1]
        gains = np.diag(np.random.uniform(-0.3, 0.3, count))
        leaks = np.random.normal(0, 0.25 / np.sqrt(count), (count, count))
        offsets = np.random.normal(0, 0.15, count)
        mixing = np.eye(count) + strength * (gains + leaks)
        return np.asarray(values @ mixing + strength * offsets, np.float32)

    # A body turns about the vertical most. In an image it can only tilt.
    most_angles = (0.15, 0.4, 0.1) if sensor.axes == 3 else (0, 0, 0.1)
    turn = Rotation.from_rotvec(strength * np.random.uniform(-1, 1, 3) * most_angles).as_matrix()
    stretch = 1 + strength * np.random.uniform(-0.15, 0.15, 3)
    build = np.random.normal(0, 0.05 * strength, values.shape[1:]) * (np.arange(3) < sensor.axes)

    tracked = np.asarray(values.any(2, keepdims=True))
    middle = values.sum((0, 1)) / max(1, tracked.sum())
    centred = (values - middle) * tracked
    moved = (centred + build * centred.std() * np.sqrt(3)) @ (turn * stretch) + middle
    if sensor.people == 2 and tracked[:, -1].any() and np.random.random() < 0.5:
        return np.roll(moved * tracked, values.shape[1] // 2, 1).astype(np.float32)
    return np.asarray(moved * tracked, np.float32)


def _at(values: np.ndarray, moments: np.ndarray, warp: np.ndarray | None) -> np.ndarray:
    """Interpolate `values` [T, ...] at `moments` from 0 to 1. Beyond those it stands still."""
    if warp is not None:
        moments = np.interp(moments, np.linspace(0, 1, len(warp)), warp)
    places = moments.clip(0, 1) * (len(values) - 1)
    before = places.astype(int)
    after = np.minimum(before + 1, len(values) - 1)
    weights = (places - before).astype(np.float32).reshape(-1, *[1] * (values.ndim - 1))
    return np.asarray(values[before] + weights * (values[after] - values[before]))
