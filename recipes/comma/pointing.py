"""The pointing game: does a sentence's heat map peak inside its box?"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from common.errors import UserError

from . import clips, heat, packing, pictures
from .checks import boxed_inside
from .contract import Grounder, WindowFormat
from .library import Segment

_INTERACTIONS_SIZE = 640, 360
_PART = 8  # the most windows that a sample has labels in, so that memory stays flat with length


@dataclass
class Segments:
    """A sample is a part of a segment, as squashed `windows` [W, T, S, S, 3], or its `problem`.

    YouCook2-Interactions labels the frame after those that the released evaluation feeds. With
    `released` that label is judged on black, or by the point of the frame before; otherwise its
    frame is fed too.
    """

    segments: Sequence[Segment]
    config: WindowFormat
    released: bool
    fingerprint: str = ""

    def __post_init__(self) -> None:
        # Each part is a segment's number, and the numbers of some of its labels.
        self.parts: list[tuple[int, list[int]]] = []
        for number, segment in enumerate(self.segments):
            _, _, positions = self._timing(segment)
            labels = defaultdict(list)
            for label, position in enumerate(positions):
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
        """Return the time of a segment's first frame, the frame rate, and each label's frame."""
        start, fps = segment.caption.start, self.config.fps
        if segment.interactions:
            start, fps = max(start - 1, 0), 1.0
        return start, fps, [int((time - start) * fps + 1e-6) for time in segment.times]

    def _read(self, segment: Segment, labels: list[int]) -> dict[str, Any]:
        start, fps, positions = self._timing(segment)
        window = self.config.num_frames

        # The frames of the whole segment, and the ones that this part has labels on
        end = segment.caption.end
        if segment.interactions:
            end -= 1
        if math.isinf(end):
            end = clips.length(segment.path, fps)
        total = max(1, round((end - start) * fps))
        if not (self.released and segment.interactions):
            total = max(total, max(positions) + 1)
        last_fed = math.ceil(total / window) * window - 1
        positions = [min(positions[label], last_fed) for label in labels]

        # A frame's heat map blends with the windows on either side, and with no others.
        first = max(0, min(positions) // window - 1) * window
        count = min(total, (max(positions) // window + 2) * window) - first
        shape = fps, count, self.config.image_size
        resample = self.config.resample
        clip = clips.read(segment.path, start + first / fps, *shape, "squash", resample=resample)
        padded = F.pad(clip.frames, (0, 0) * 3 + (0, -count % window))

        size = clip.size
        if segment.interactions:
            size = min(size[0], _INTERACTIONS_SIZE[0]), min(size[1], _INTERACTIONS_SIZE[1])
        else:
            boxed_inside(segment, size)
        return {
            "windows": padded.unflatten(0, (-1, window)),
            "positions": [position - first for position in positions],
            "size": size,
            "shown": start + positions[0] / fps,
            "fps": fps,
        }


def points_at(
    maps: Tensor, frames_per_window: int, positions: Sequence[int], size: tuple[int, int]
) -> list[tuple[int, int]]:
    """Return the peaks of heat maps [windows, t, h, w] in the frames at `positions`."""
    stack = heat.over_frames(maps, frames_per_window)
    return [heat.peak(stack[position], size) for position in positions]


def play(
    model: Grounder, segment: Segment, sample: dict[str, Any], any_case: bool
) -> dict[str, Any]:
    """Return a row: the sample without its frames, and the points of its sentence and rival."""
    sentences = [segment.caption.text]
    if segment.rival:
        sentences.append(segment.rival)
    grids = model.watch(sample.pop("windows"))
    maps = model.locate(grids, *model.read(sentences, any_case))  # [sentences, windows, t, h, w]

    frames, positions = model.config.num_frames, sample["positions"]
    points = [points_at(of_sentence, frames, positions, sample["size"]) for of_sentence in maps]
    cells_to_draw = heat.over_frames(maps[0], frames)[positions[0]]
    return sample | {"points": points, "cells": packing.pack(cells_to_draw)}


def join(segments: Sequence[Segment], parts: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a row for each segment whose parts are all there, with its points in label order."""
    rows = []
    for number, group in itertools.groupby(parts, lambda part: part["segment"]):
        own = list(group)
        by_label = {}
        for part in own:
            for label, *points in zip(part["labels"], *part["points"], strict=True):
                by_label[label] = points

        if len(by_label) == len(segments[number].times):
            in_order = [by_label[label] for label in sorted(by_label)]
            rows.append(own[0] | {"points": list(zip(*in_order, strict=True))})
    return rows


def score(
    segments: Sequence[Segment], played: Sequence[dict[str, Any]]
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the metrics, pooled over all labelled frames, and those of pointing at the centre."""
    from .metrics import pointing_accuracy  # `evaluate` takes seconds to import

    metrics, baseline = {}, {}
    for which, name in enumerate(("pointing_accuracy", "pointing_with_another_sentence")):
        points, centres, boxes = [], [], []
        for row in played:
            if which < len(row["points"]):  # not every segment has a rival sentence
                width, height = row["size"]
                points += row["points"][which]
                centres += [(width // 2, height // 2)] * len(row["points"][which])
                boxes += segments[row["segment"]].boxes

        if boxes:
            metrics[name] = pointing_accuracy(points, boxes)
            baseline[name] = pointing_accuracy(centres, boxes)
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


def picture(segment: Segment, row: dict[str, Any]) -> Image.Image:
    frame = pictures.frame_at(segment.path, row["shown"], row["fps"]).resize(tuple(row["size"]))
    return pictures.overlay(frame, packing.unpack(row["cells"]), segment.boxes[0])
