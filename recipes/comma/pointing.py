"""The pointing game: does a sentence's heat map peak inside its box?"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from common.errors import UserError
from common.results import Picture

from . import clips, heat, packing, pictures
from .checks import boxed_inside
from .library import Segment
from .model import NarrationConfig, NarrationModel

_INTERACTIONS_SIZE = 640, 360
_PART = (
    8  # the most windows that one sample has labels in, so that a long segment takes no more memory
)


@dataclass
class Segments:
    """A sample is a part of a segment, with its squashed frames as `windows` [W, T, S, S, 3], or its `problem`.

    YouCook2-Interactions labels the frame after those that the released evaluation feeds. With `released` that label is
    judged on black, or by the point of the frame before; otherwise its frame is fed too.
    """

    segments: Sequence[Segment]
    config: NarrationConfig
    released: bool
    fingerprint: str = ""

    def __post_init__(self) -> None:
        # Each part is a segment's number, and the numbers of some of its labels.
        self.parts: list[tuple[int, list[int]]] = []
        for number, segment in enumerate(self.segments):
            labels = defaultdict(list)
            for label, position in enumerate(self._timing(segment)[2]):
                labels[position // (_PART * self.config.num_frames)].append(label)
            self.parts += [(number, part) for part in labels.values()]

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, index: int) -> dict[str, Any]:
        number, labels = self.parts[index]
        try:
            return {"segment": number, "labels": labels} | self._read(self.segments[number], labels)
        except UserError as error:
            return {"problem": str(error)}

    def _timing(self, segment: Segment) -> tuple[float, float, list[int]]:
        """Return the time of a segment's first frame, the frames' rate, and which frame each label is on."""
        start, fps = segment.caption.start, self.config.fps
        if segment.interactions:
            start, fps = max(start - 1, 0), 1.0
        return start, fps, [int((time - start) * fps + 1e-6) for time in segment.times]

    def _read(self, segment: Segment, labels: list[int]) -> dict[str, Any]:
        start, fps, positions = self._timing(segment)
        window = self.config.num_frames
        end = segment.caption.end - segment.interactions
        if math.isinf(end):
            end = clips.length(segment.path, fps)
        total = max(1, round((end - start) * fps))
        if not (self.released and segment.interactions):
            total = max(total, max(positions) + 1)
        positions = [
            min(positions[label], math.ceil(total / window) * window - 1) for label in labels
        ]

        # A frame's heat map blends with the windows on either side, and with no others.
        first = max(0, min(positions) // window - 1) * window
        count = min(total, (max(positions) // window + 2) * window) - first
        clip = clips.read(
            segment.path, start + first / fps, fps, count, self.config.image_size, "squash"
        )
        windows = F.pad(clip.frames, (0, 0) * 3 + (0, -count % window)).unflatten(0, (-1, window))

        if not segment.interactions:
            boxed_inside(segment, clip.size)
        return {
            "windows": windows,
            "positions": [position - first for position in positions],
            "size": tuple(map(min, clip.size, _INTERACTIONS_SIZE))
            if segment.interactions
            else clip.size,
            "shown": start + positions[0] / fps,
            "fps": fps,
        }


def points_at(
    maps: Tensor, frames_per_window: int, positions: Sequence[int], size: tuple[int, int]
) -> list[tuple[int, int]]:
    """Return the peaks of heat maps [windows, t, h, w] in the frames at `positions`. Only those are enlarged."""
    stack = heat.over_frames(maps, frames_per_window)
    return [heat.peak(stack[position], size) for position in positions]


def play(
    model: NarrationModel, segment: Segment, sample: dict[str, Any], any_case: bool
) -> dict[str, Any]:
    """Return a row: the sample without its frames, and with the points of its sentence and of its rival."""
    frames = model.config.num_frames
    sentences = [segment.caption.text, *([segment.rival] if segment.rival else [])]
    maps = model.locate(model.watch(sample.pop("windows")), *model.read(sentences, any_case))
    points = [
        points_at(of_sentence, frames, sample["positions"], sample["size"]) for of_sentence in maps
    ]
    cells = heat.over_frames(maps[0], frames)[sample["positions"][0]]
    return sample | {"points": points, "cells": packing.pack(cells)}


def join(segments: Sequence[Segment], parts: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a row for each segment whose parts are all there, with its points in the order of its labels."""
    rows = []
    for number, group in itertools.groupby(parts, lambda part: part["segment"]):
        own = list(group)
        by_label = {
            label: points
            for part in own
            for label, *points in zip(part["labels"], *part["points"], strict=True)
        }
        if len(by_label) == len(segments[number].times):
            in_order = [by_label[label] for label in sorted(by_label)]
            rows.append(own[0] | {"points": list(zip(*in_order, strict=True))})
    return rows


def score(
    segments: Sequence[Segment], played: Sequence[dict[str, Any]]
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the metrics, pooled over all labelled frames, and those of always pointing at the centre."""
    from .metrics import pointing_accuracy  # `evaluate` takes seconds to import

    metrics, baseline = {}, {}
    for which, name in enumerate(("pointing_accuracy", "pointing_with_another_sentence")):
        if rows := [row for row in played if len(row["points"]) > which]:
            boxes = [box for row in rows for box in segments[row["segment"]].boxes]
            metrics[name] = pointing_accuracy(
                [point for row in rows for point in row["points"][which]], boxes
            )
            baseline[name] = pointing_accuracy(
                [[side // 2 for side in row["size"]] for row in rows for _ in row["points"][0]],
                boxes,
            )
    return metrics, baseline


def describe(segment: Segment, row: dict[str, Any]) -> dict[str, Any]:
    from .metrics import hits

    found = hits(row["points"][0], segment.boxes).tolist()
    frames = zip(segment.times, row["points"][0], segment.boxes, found, strict=True)
    return {
        "video": segment.name,
        "text": segment.caption.text,
        "accuracy": sum(found) / len(found),
        "frames": [
            dict(zip(("time", "point", "box", "hit"), frame, strict=True)) for frame in frames
        ],
    }


def picture(section: str, segment: Segment, row: dict[str, Any]) -> Picture:
    frame = pictures.frame_at(segment.path, row["shown"], row["fps"]).resize(tuple(row["size"]))
    image = pictures.overlay(frame, packing.unpack(row["cells"]), segment.boxes[0])
    return Picture(section, segment.name, segment.caption.text, image)
