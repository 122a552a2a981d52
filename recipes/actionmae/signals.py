"""Keypoints and time series, which are signals: from any of their files to a clip's numbers."""

from __future__ import annotations

import threading
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from common.errors import UserError

from . import poses, series, skeletons
from .arrays import ARRAY_SUFFIXES, open_array
from .clip import Stream
from .columns import LOG_SUFFIXES, read_log
from .config import ActionMaeConfig
from .sensors import Sensor
from .skeletons import Bodies
from .streams import files_of

_PART = 20_000  # frames of a `.npy` that are in memory at once
_MOST_REMEMBERED = 128_000_000  # bytes

# Parsing a file would take longer than a small model's step, so the last ones are kept.
_remembered: dict[tuple[Any, ...], Signal] = {}
_sizes: Counter[str] = Counter()
_remembering = threading.Lock()


class Signal(NamedTuple):
    values: np.ndarray  # joints [T, P * J, 3], or readings [T, C], of the frames asked for
    length: int  # of the whole file
    rate: float
    faults: dict[str, int]


def open_bodies(stream: Stream, people: int = 1) -> Bodies:
    path = stream.path
    suffix = path.suffix.lower()
    if stream.ending:
        return skeletons.read_nw_ucla(files_of(stream))
    if suffix in ARRAY_SUFFIXES:
        return skeletons.from_array(open_array(path, "skeleton"), path)
    if suffix in LOG_SUFFIXES:
        return poses.from_log(read_log(path), path)
    if suffix == ".json" or path.is_dir():
        return poses.read_json(files_of(stream), path)
    return skeletons.read_ntu(path, people)


def read(stream: Stream, name: str, sensor: Sensor, frames: slice = slice(None)) -> Signal:
    """Return some of a file's frames. Of a `.npy`, no others are read."""
    path = stream.path
    if sensor.kind == "keypoints":
        bodies = open_bodies(stream, sensor.people)
        counts = None if bodies.counts is None else bodies.counts[frames]
        joints, faults = skeletons.to_joints(Bodies(bodies.points[frames], counts), sensor, path)
        return Signal(joints, len(bodies.points), bodies.rate, faults)

    log = series.open_series(path, name, len(sensor.channels))
    values, rate, faults = series.evenly_timed(log, sensor, path)
    part, gaps = series.bridged(values[frames], path)
    return Signal(part, len(values), rate, gaps | faults)


def measure(stream: Stream, name: str, config: ActionMaeConfig) -> dict[str, Any]:
    """Check a whole file, and return what `Stream` keeps of that."""
    sensor = config.sensors[name]
    is_mapped = stream.path.suffix.lower() == ".npy"
    signal = read(stream, name, sensor, slice(_PART)) if is_mapped else whole(stream, name, sensor)

    is_flat = sensor.kind == "keypoints" and signal.values.any() and not signal.values[..., 2].any()
    if is_flat and config.normalise_keypoints and sensor.axes == 3:
        raise UserError(f"{stream.path}: has keypoints in 2D, but the model's are in 3D")

    faults = Counter(signal.faults)
    in_parts = len(signal.values) < signal.length and not signal.rate  # times need all the rows
    for start in range(_PART, signal.length, _PART) if in_parts else []:
        faults.update(read(stream, name, sensor, slice(start, start + _PART)).faults)

    found = {"length": signal.length, "rate": signal.rate, "in_parts": in_parts}
    return found | {"faults": dict(faults)}


def clip_values(stream: Stream, name: str, sensor: Sensor) -> np.ndarray:
    """Return the frames of a checked clip, which may be a stretch of its file."""
    frames = slice(stream.first, stream.first + stream.length)
    if stream.in_parts:
        return read(stream, name, sensor, frames).values
    return whole(stream, name, sensor).values[frames]


def whole(stream: Stream, name: str, sensor: Sensor) -> Signal:
    key = stream.content, name, layout_of(sensor)
    signal = _remembered.get(key)
    if signal is not None:
        return signal

    signal = read(stream, name, sensor)
    with _remembering:
        if _sizes["bytes"] > _MOST_REMEMBERED:
            _remembered.clear()
            _sizes.clear()
        if stream.content:
            _remembered[key] = signal
            _sizes["bytes"] += signal.values.nbytes
    return signal


def layout_of(sensor: Sensor) -> str:
    """Name all that a signal's decoded form depends on."""
    return f"{sensor.kind} {sensor.joints} {sensor.axes} {sensor.people} {sensor.channels}"


def for_model(values: np.ndarray, name: str, config: ActionMaeConfig) -> np.ndarray:
    """Return a clip's values in the model's units."""
    sensor = config.sensors[name]
    if sensor.kind == "series":
        return series.standardised(values, sensor)
    if config.normalise_keypoints:
        return skeletons.normalised(values, sensor.people)
    return skeletons.centred(values) if config.centre_skeleton else values
