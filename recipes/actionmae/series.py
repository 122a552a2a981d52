"""Time series [T, C] of C channels, such as an accelerometer's: from CSV, `.npy` or `.mat`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from common.errors import UserError

from .arrays import ARRAY_SUFFIXES, open_array
from .columns import Log, in_seconds, is_clock, on_even_grid, read_log
from .sensors import Sensor

_MOST_CHANNELS = 1024
_ROWS_FOR_CLOCK = 1000


def open_series(path: Path, name: str, channels: int | None = None) -> Log:
    """Return a file's columns. Where they have no names, a rising first one is the time.

    `channels` is how many the model has. A `.npy` without times stays on the disk.
    """
    if path.suffix.lower() not in ARRAY_SUFFIXES:
        log = read_log(path)
    else:
        values = open_array(path, name)
        log = Log(values[:, None] if values.ndim == 1 else values)

    values = log.values
    if values.ndim != 2 or not values.size or values.shape[1] > _MOST_CHANNELS:
        raise UserError(
            f"{path}: expected a time series of samples x channels, with at most "
            f"{_MOST_CHANNELS} channels, but found the shape {list(values.shape)}"
        )

    could_have_clock = not log.names and values.shape[1] > 1
    if channels is not None:
        could_have_clock &= values.shape[1] == channels + 1
    if could_have_clock and is_clock(values[:_ROWS_FOR_CLOCK, 0]):
        rows = range(1, len(values) + 1)
        times = in_seconds(np.array(values[:, 0], float), "", f"{path}, row", rows)
        return Log(values[:, 1:], times=times)
    return log


def channels_of(log: Log) -> tuple[str, ...]:
    return log.names or _numbered(log.values.shape[1])


def evenly_timed(log: Log, sensor: Sensor, path: Path) -> tuple[np.ndarray, float, dict[str, int]]:
    """Return the sensor's channels in its order, their rate, and counts of what was lost."""
    values, wanted = log.values, sensor.channels
    by_name = bool(log.names) and wanted != _numbered(len(wanted))
    if values.shape[1] != len(wanted) or (by_name and set(log.names) != set(wanted)):
        raise UserError(
            f"{path}: has {_describe(channels_of(log))}, "
            f"but the model's series have {_describe(wanted)}"
        )
    if by_name:
        values = values[:, [log.names.index(name) for name in wanted]]

    faults = {f"file(s) have the column `{name}`, which is no channel": 1 for name in log.unused}
    if log.times is None:
        return values, 0.0, faults
    values, gaps = bridged(values, path, log.times)
    values, rate = on_even_grid(Log(values, times=log.times), path)
    return values, rate, faults | gaps


def bridged(
    values: np.ndarray, path: Path, times: np.ndarray | None = None
) -> tuple[np.ndarray, dict[str, int]]:
    """Return float32 values with each missing reading interpolated, and a count of those."""
    values = np.array(values, np.float32)
    known = np.isfinite(values)
    if times is None:
        times = np.arange(len(values))
    for channel in np.flatnonzero(~known.all(0)):
        rows = known[:, channel]
        if not rows.any():
            raise UserError(f"{path}: channel {channel + 1} holds no numbers")
        values[~rows, channel] = np.interp(times[~rows], times[rows], values[rows, channel])
    return values, {"missing readings were interpolated": int((~known).sum())}


def standardised(values: np.ndarray, sensor: Sensor) -> np.ndarray:
    if not sensor.mean:
        return values
    return (values - np.array(sensor.mean, np.float32)) / np.array(sensor.std, np.float32)


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(str(number + 1) for number in range(count))


def _describe(channels: Sequence[str]) -> str:
    if tuple(channels) == _numbered(len(channels)):
        return f"{len(channels)} channel(s)"
    return f"the channels {', '.join(channels)}"
