"""Finding the actions in a whole recording, with a model that was trained on single ones.

The recording is divided into steps, a sixth of a typical training clip long. Windows of several
lengths are classified wherever something moves, and the best set that does not overlap is kept.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device

from . import motion, spans, streams, transforms
from .clip import NONE, Clip, Stream
from .config import ActionMaeConfig
from .contract import Recogniser
from .data import ClipDataset, collate_mixed
from .decoding import Decoder
from .sensors import IMAGE_KINDS

log = logging.getLogger(__name__)

Row = dict[str, Any]

_STEPS_IN_CLIP = 6
_FAR_LONGER = 2.5  # times a long training clip
_UNKNOWN_FRAMES = 40.0, 64.0, 100.0  # for a model that does not know its training clips' lengths
_BATCH = 16
# In steps of sure motion: what an action must earn, and what a cut through motion costs.
_ACTION_COST, _CUT_COST = 0.6, 0.4


class Window(NamedTuple):
    start: int  # in steps
    end: int
    label: int
    probability: float
    margin: float  # over the probability of `none`


@dataclass
class Inputs(ClipDataset):
    """Clips to predict on. The sample of a recording, which gets a timeline, has no frames."""

    timeline: bool | None = None  # None decides by a clip's length

    def __post_init__(self) -> None:
        super().__post_init__()
        config = self.decoder.config
        self.is_recording = [
            _is_far_longer(clip, config) if self.timeline is None else self.timeline
            for clip in self.clips
        ]
        if self.timeline is None and any(self.is_recording):
            log.warning(
                f"{sum(self.is_recording)} recording(s) are far longer than the training clips, "
                "and get a timeline; --timeline false gives each one label"
            )
        if self.timeline and not any(sensor.frames for sensor in config.sensors.values()):
            log.warning(
                "the model stores neither its clips' lengths nor their motion, so actions are "
                f"taken to last about {_UNKNOWN_FRAMES[1]:g} frames"
                ", and only a frozen scene is still"
            )

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self.is_recording[index]:
            return {"index": index, "frames": {}, "masks": {}, "styles": {}}
        return super().__getitem__(index)


def actions_in(
    clip: Clip, decoder: Decoder, recogniser: Recogniser, device: torch.device
) -> list[Row]:
    """Return a row for each action. Frames are the first sensor's, from the start of its file."""
    config = decoder.config
    lead = next(iter(clip.streams.values()))
    short, usual, long = _usual_frames(clip, config) or _UNKNOWN_FRAMES
    count = max(1, round(lead.length / max(1, usual / _STEPS_IN_CLIP)))
    step = lead.length / count

    def part(start: float, end: float) -> Clip:
        return spans.stretch(clip, max(0, start) * step, min(count, end) * step)

    reader = _Rolling(config, rates=decoder.rates)
    moving = np.array([_moves(part(n - 0.5, n + 1.5), reader) for n in range(count)])

    lengths = np.geomspace(max(short, usual / 3), min(long, 4 * usual), 4)
    sizes = sorted({min(count, max(1, round(length / step))) for length in [*lengths, usual]})
    places = (
        (start, start + size)
        for start in range(count)
        for size in sizes
        if start + size <= count and moving[start : start + size].any()
    )
    reader = _Rolling(config, rates=decoder.rates)
    windows: list[Window] = []
    while batch := list(islice(places, _BATCH)):
        dataset = ClipDataset([part(*place) for place in batch], reader)
        windows += _classify(batch, dataset, recogniser, device)

    rows = []
    for window in _joined(_best_windows(windows, moving), moving):
        frames = round(window.start * step), round(window.end * step)
        rows.append(_row(clip, config.classes[window.label], window.probability, *frames))
    return rows


def no_action(clip: Clip) -> Row:
    """Return the one row of a recording in which nothing was found."""
    return _row(clip, NONE, None, 0, next(iter(clip.streams.values())).length)


def _row(clip: Clip, label: str, probability: float | None, start: int, end: int) -> Row:
    lead = next(iter(clip.streams.values()))
    row: Row = {"clip": clip.name, "label": label, "probability": probability}
    row |= {"start_frame": lead.first + start, "end_frame": lead.first + end}
    if lead.rate:
        row["start"] = round(spans.time_of(lead, start), 3)
        row["end"] = round(spans.time_of(lead, end), 3)
    return row | {"modalities": list(clip.streams)}


def _usual_frames(clip: Clip, config: ActionMaeConfig) -> Sequence[float]:
    """Return a short, a typical and a long training clip, in frames of a clip's first sensor."""
    name, lead = next(iter(clip.streams.items()))
    sensors = [config.sensors[name], *config.sensors.values()]
    seconds = next((sensor.seconds for sensor in sensors if sensor.seconds), None)
    if seconds and lead.rate:
        return [duration * lead.rate for duration in seconds]
    return config.sensors[name].frames


def _is_far_longer(clip: Clip, config: ActionMaeConfig) -> bool:
    """A row with a start and an end says that it is one action."""
    usual = _usual_frames(clip, config)
    length = next(iter(clip.streams.values())).length
    return bool(usual) and clip.span is None and length > _FAR_LONGER * usual[-1]


def _moves(clip: Clip, decoder: Decoder) -> bool:
    sensors = decoder.config.sensors
    return any(
        motion.amount(stream, name, decoder) > max(sensors[name].stillness, 1e-5)
        for name, stream in clip.streams.items()
    )


def _classify(
    places: Sequence[tuple[int, int]],
    dataset: ClipDataset,
    recogniser: Recogniser,
    device: torch.device,
) -> Iterator[Window]:
    classes = dataset.decoder.config.classes
    for batch in collate_mixed([dataset[index] for index in range(len(dataset))]):
        probabilities = recogniser.classify(send_to_device(batch, device)).tolist()
        for index, each in zip(batch["index"].tolist(), probabilities, strict=True):
            none = each[classes.index(NONE)] if NONE in classes else 0.0
            label = int(np.argmax(each))
            if classes[label] != NONE:
                start, end = places[index]
                yield Window(start, end, label, each[label], each[label] - none)


def _best_windows(windows: Iterable[Window], moving: np.ndarray) -> list[Window]:
    """Return the windows that explain most motion most surely, without overlapping."""
    cuts_motion = np.pad(moving[:-1] & moving[1:], 1)  # at each edge of a step
    ending_at: dict[int, list[Window]] = {}
    for window in windows:
        ending_at.setdefault(window.end, []).append(window)

    # The best total up to each edge, and the window that ends there in it
    totals = [0.0]
    last: list[Window | None] = [None]
    for end in range(1, len(moving) + 1):
        totals.append(totals[-1])
        last.append(None)
        for window in ending_at.get(end, []):
            cuts = int(cuts_motion[window.start]) + int(cuts_motion[end])
            earned = moving[window.start : end].sum() * window.margin
            total = totals[window.start] + earned - _ACTION_COST - _CUT_COST * cuts
            if total > totals[end]:
                totals[end], last[end] = total, window

    chosen, edge = [], len(moving)
    while edge:
        found = last[edge]
        if found:
            chosen.append(found)
        edge = found.start if found else edge - 1
    return chosen[::-1]


def _joined(windows: Sequence[Window], moving: np.ndarray) -> list[Window]:
    """Trim the stillness off each window. Those of one class with no pause between become one."""
    joined: list[Window] = []
    for window in windows:
        steps = window.start + np.flatnonzero(moving[window.start : window.end])
        window = window._replace(start=int(steps[0]), end=int(steps[-1]) + 1)

        before = joined[-1] if joined else None
        goes_on = before and before.label == window.label and window.start - before.end <= 1
        if before and goes_on and moving[before.end : window.start].all():
            lengths = before.end - before.start, window.end - window.start
            mean = np.average([before.probability, window.probability], weights=lengths)
            joined[-1] = before._replace(end=window.end, probability=float(mean))
        else:
            joined.append(window)
    return joined


@dataclass(frozen=True)
class _Rolling(Decoder):
    """Decodes each video once, for windows whose starts rise, and holds only a window of it."""

    reels: dict[str, tuple[Iterator[tuple[int, np.ndarray]], deque[tuple[int, np.ndarray]]]] = (
        field(default_factory=dict)
    )

    def frames(self, stream: Stream, modality: str, indices: np.ndarray) -> np.ndarray:
        if self.config.sensors[modality].kind not in IMAGE_KINDS:
            return super().frames(stream, modality, indices)

        style = self.config.style(modality)
        if modality not in self.reels:
            where = transforms.geometry(self.config, modality)
            wanted = range(stream.first, stream.whole_length)
            canvases = streams.each_canvas(stream, style, where, wanted)
            self.reels[modality] = enumerate(canvases, stream.first), deque()
        reel, held = self.reels[modality]

        while not held or held[-1][0] < stream.first + indices[-1]:
            held.append(next(reel))
            if held[0][0] < stream.first:
                held.popleft()
        offset = stream.first - held[0][0]
        return streams.stacked([held[offset + index][1] for index in indices], style)
