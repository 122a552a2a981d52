"""Cutting clips out of recordings, whose sensors may run at different rates."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from itertools import pairwise
from statistics import median

import numpy as np

from common.errors import UserError
from common.video import is_video

from .clip import NONE, Clip, Span, Stream
from .streams import video_times


def timed(streams: Mapping[str, Stream], rates: Mapping[str, float]) -> dict[str, Stream]:
    """Give streams the user's `rates`. One without a rate lasts as long as one that has it."""
    own = {name: rates.get(name, stream.rate) for name, stream in streams.items()}
    duration = next((streams[name].length / rate for name, rate in own.items() if rate), math.inf)
    return {
        name: dataclasses.replace(stream, rate=own[name] or stream.length / duration)
        for name, stream in streams.items()
    }


def cut(clip: Clip) -> Clip:
    """Return a checked clip whose streams cover only its span."""
    span = clip.span
    if span is None:
        return clip

    lead = next(iter(clip.streams.values()))
    if span.in_seconds and not lead.rate:
        raise UserError(
            f"{clip.where}: `start` and `end` are seconds, but {lead.path} has no times. "
            f"Give --rates {next(iter(clip.streams))}=FRAMES_A_SECOND, "
            "or name the columns start_frame and end_frame"
        )

    start, end = span.start, span.end
    if span.in_seconds:
        start, end = frame_at(lead, start), frame_at(lead, end)
    overrun = math.isfinite(span.end) and end > lead.length + max(2, lead.rate / 2)
    if start >= lead.length or overrun:
        unit, last = ("s", lead.length / lead.rate) if span.in_seconds else ("frames", lead.length)
        raise UserError(
            f"{clip.where}: {span.start:g} to {span.end:g} {unit} reaches past the end of "
            f"{lead.path}, at {last:g}"
        )
    return stretch(clip, start, min(end, lead.length))


def stretch(clip: Clip, start: float, end: float) -> Clip:
    """Return the frames from `start` up to `end` of the first stream, and the others' meanwhile."""
    lead = next(iter(clip.streams.values()))
    streams = {}
    for name, stream in clip.streams.items():
        if stream is lead:
            edges = [start, end]
        elif lead.rate:
            edges = [frame_at(stream, time_of(lead, frame)) for frame in (start, end)]
        else:
            edges = [frame * stream.length / lead.length for frame in (start, end)]

        if edges[0] < stream.length:  # a sensor may have stopped before the others
            first = min(max(round(edges[0]), 0), stream.length - 1)
            last = min(max(round(edges[1]), first + 1), stream.length)
            streams[name] = dataclasses.replace(
                stream,
                first=stream.first + first,
                length=last - first,
                whole_length=stream.whole_length or stream.length,
            )
    return dataclasses.replace(clip, streams=streams)


def frame_at(stream: Stream, seconds: float) -> float:
    """Return the frame of a stream, which may be cut, at a time from the start of its file."""
    return _mapped(seconds * stream.rate, stream, to_frames=True) - stream.first


def time_of(stream: Stream, frame: float) -> float:
    return _mapped(stream.first + frame, stream, to_frames=False) / stream.rate


def _mapped(place: float, stream: Stream, to_frames: bool) -> float:
    """Phones record at an uneven rate. Map between frames, and time in frames of the mean rate."""
    length = stream.whole_length or stream.length
    if not is_video(stream.path) or not 0 < place < length - 1:
        return place
    times = video_times(stream.path, stream.content)
    if len(times) != length:
        return place

    step = (times[-1] - times[0]) / (length - 1)
    if to_frames:
        time = times[0] + place * step
        before = min(int(np.searchsorted(times, time, "right")) - 1, length - 2)
        return float(before + (time - times[before]) / (times[before + 1] - times[before]))
    before = int(place)
    time = times[before] + (place - before) * (times[before + 1] - times[before])
    return float((time - times[0]) / step)


def between(clips: list[Clip]) -> list[Clip]:
    """Return clips of the class `none`, each as long as an action, from between the rows."""
    recordings: dict[str, list[tuple[Span, Clip]]] = {}
    for clip in clips:
        if clip.span:
            recordings.setdefault(files_key(clip), []).append((clip.span, clip))
    rows = [row for of_one in recordings.values() for row in of_one]
    lengths = [span.end - span.start for span, _ in rows if math.isfinite(span.end)]
    if not lengths:
        return []
    usual = median(lengths)

    found = []
    for of_one in recordings.values():
        of_one.sort(key=lambda row: row[0].start)
        reached = 0.0
        for (before, clip), (after, _) in pairwise(of_one):
            reached = max(reached, before.end)
            gap = after.start - reached
            if gap < usual / 4:
                continue
            edges = np.linspace(reached, after.start, max(1, round(gap / usual)) + 1).tolist()
            for start, end in pairwise(edges):
                span = Span(start, end, before.in_seconds)
                name = f"{start:g} to {end:g}, after {clip.name}"
                found.append(dataclasses.replace(clip, name=name, label=NONE, span=span))

    # Hours of waiting must not swamp the actions.
    return found[:: math.ceil(len(found) / len(rows)) or 1]


def files_key(clip: Clip) -> str:
    return " ".join(sorted(str(stream.path) for stream in clip.streams.values()))
