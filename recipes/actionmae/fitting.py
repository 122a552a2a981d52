"""What the data tells about each sensor: its layout at first, and its statistics once checked."""

from __future__ import annotations

import dataclasses
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from common.errors import UserError
from common.samples import attempt_all

from . import formats, motion, series, signals, skeletons
from .clip import NONE, Clip, Stream
from .config import ActionMaeConfig
from .decoding import Decoder
from .sensors import IMAGE_KINDS, KINDS, Kind, Sensor

log = logging.getLogger(__name__)

Found = TypeVar("Found")

# The reader of this kind then says what is wrong with a file.
_BY_SUFFIX: dict[str, Kind] = {".csv": "series", ".tsv": "series", ".json": "keypoints"}
_PROBED = 9  # files that tell a layout
_MOST_SIGNALS, _MOST_VIDEOS = 500, 24  # that tell a statistic
_STILL = 0.3  # of the motion in the calmest actions


def sensors_of(
    clips: Sequence[Clip], names: Sequence[str], kinds: Mapping[str, Kind], asked: Mapping[str, Any]
) -> dict[str, Sensor]:
    """Return each sensor's layout: that of most of its files, unless the user has `asked`."""
    sensors = {}
    for name in names:
        having = [clip for clip in clips if name in clip.streams]
        if not having and KINDS.get(name, "series") == "series":
            others = sorted({other for clip in clips for other in clip.streams})
            raise UserError(f"no clip has the sensor `{name}`; they have {', '.join(others)}")

        # Files that are scored decide nothing.
        having = [clip for clip in having if clip.split in (None, "train")] or having
        streams = list({clip.streams[name].path: clip.streams[name] for clip in having}.values())
        kind = KINDS.get(name) or kinds.get(name) or _commonest(_probe(streams, _kind_of))
        if kind == "keypoints":
            sensors[name] = _keypoints(streams, asked)
        elif kind == "series":
            sensors[name] = _series(streams, name)
        else:
            sensors[name] = Sensor(kind)
        log.info(f"{name}: {_describe(sensors[name])}")
    return sensors


def fitted(decoder: Decoder, clips: Sequence[Clip], anew: bool) -> ActionMaeConfig:
    """Return the config with the training clips' statistics. A series keeps any that it has."""
    config = decoder.config
    sensors = dict(config.sensors)
    for name in config.of_kind("series"):
        streams = _streams(clips, name)
        if streams and not sensors[name].mean:
            sensors[name] = _with_moments(sensors[name], streams, name)
    decoder = dataclasses.replace(decoder, config=dataclasses.replace(config, sensors=sensors))

    actions = [clip for clip in clips if clip.label != NONE]
    for name, sensor in decoder.config.sensors.items():
        streams = _streams(actions, name)
        if streams and (anew or not sensor.frames):
            sensors[name] = dataclasses.replace(
                sensor,
                frames=_range([stream.length for stream in streams]),
                seconds=_range([stream.length / stream.rate for stream in streams if stream.rate]),
                stillness=_stillness(actions, name, decoder),
            )
    return dataclasses.replace(config, sensors=sensors)


def _keypoints(streams: Sequence[Stream], asked: Mapping[str, Any]) -> Sensor:
    """The paper's keypoints are the first body's, as they are. One's own are looked at."""
    if not streams:
        return Sensor("keypoints")
    is_own = asked.get("normalise_keypoints")

    def look(stream: Stream) -> tuple[int, int, bool]:
        points = np.nan_to_num(signals.open_bodies(stream, 2).points[:5000])
        pairs = points.any((2, 3)).sum(1) > 1
        return points.shape[2], skeletons.axes_of(points), bool(pairs.mean() > 0.25)

    found = _probe(streams, look, _MOST_SIGNALS if is_own and not asked.get("people") else _PROBED)
    joints, axes, pairs = zip(*found, strict=True)
    return Sensor(
        "keypoints",
        joints=_commonest(joints),
        axes=asked.get("keypoint_axes") or (_commonest(axes) if is_own else 3),
        people=asked.get("people") or (2 if is_own and any(pairs) else 1),
    )


def _series(streams: Sequence[Stream], name: str) -> Sensor:
    found = _probe(
        streams, lambda stream: series.channels_of(series.open_series(stream.path, name))
    )
    return Sensor("series", channels=_commonest(found))


def _kind_of(stream: Stream) -> Kind:
    kind = formats.kind_of(stream.path) or _BY_SUFFIX.get(stream.path.suffix.lower())
    if kind is None:
        cause = "holds no video, depth, keypoints or time series that can be read"
        raise UserError(f"{stream.path}: {cause if stream.path.exists() else 'no such file'}")
    return kind


def _probe(
    streams: Sequence[Stream], look: Callable[[Stream], Found], most: int = _PROBED
) -> list[Found]:
    """Return what some readable files show. The check names the others."""
    results = attempt_all(_spread(streams, most), look)
    if all(isinstance(result, UserError) for result in results):
        results = attempt_all(_spread(streams, _MOST_SIGNALS), look)
    found = [result for result in results if not isinstance(result, UserError)]
    if not found:
        raise UserError(str(results[0]))
    return found


def _with_moments(sensor: Sensor, streams: Sequence[Stream], name: str) -> Sensor:
    """Each clip counts alike, whatever its length and rate."""
    means, variances = [], []
    for stream in _spread(streams, 10 * _MOST_SIGNALS):
        values = signals.clip_values(stream, name, sensor).astype(float)
        means.append(values.mean(0))
        variances.append(values.var(0))
    std = np.sqrt(np.mean(variances, 0) + np.var(means, 0))
    mean = np.mean(means, 0)
    std[std <= 1e-6 * np.abs(mean)] = 1  # a constant channel
    return dataclasses.replace(sensor, mean=mean.tolist(), std=std.tolist())


def _stillness(clips: Sequence[Clip], name: str, decoder: Decoder) -> float:
    """The calmest class sets it, so that one in which people keep still is still found."""
    by_class: dict[str | None, list[Stream]] = {}
    for clip in clips:
        if name in clip.streams:
            by_class.setdefault(clip.label, []).append(clip.streams[name])

    most = _MOST_VIDEOS if decoder.config.sensors[name].kind in IMAGE_KINDS else _MOST_SIGNALS
    usual = []
    for streams in by_class.values():
        chosen = _spread(streams, max(1, most // len(by_class)))
        usual.append(np.median([motion.amount(stream, name, decoder) for stream in chosen]))
    return float(f"{_STILL * min(usual):.3g}")


def _streams(clips: Sequence[Clip], name: str) -> list[Stream]:
    return [clip.streams[name] for clip in clips if name in clip.streams]


def _spread(streams: Sequence[Stream], most: int) -> list[Stream]:
    count = min(most, len(streams))
    return [streams[number * len(streams) // count] for number in range(count)]


def _range(lengths: Sequence[float]) -> tuple[float, ...]:
    return tuple(np.percentile(lengths, [2, 50, 98]).round(3).tolist()) if lengths else ()


def _commonest(values: Iterable[Found]) -> Found:
    return Counter(values).most_common(1)[0][0]


def _describe(sensor: Sensor) -> str:
    if sensor.kind == "series":
        return f"a time series with the channels {', '.join(sensor.channels)}"
    if sensor.kind == "keypoints":
        people = "one person" if sensor.people == 1 else "two people"
        return f"{sensor.joints} keypoints in {sensor.axes}D, of {people}"
    return sensor.kind
