"""The pointing game: does a sentence's heat map peak inside its box?"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from common.errors import UserError
from common.results import Picture

from . import clips, heat, pictures
from .library import Segment
from .model import NarrationConfig, NarrationModel

_INTERACTIONS_SIZE = 640, 360


@dataclass
class Segments:
    """A sample is a segment's squashed frames as `windows` [W, T, S, S, 3], or the `problem` that it has.

    YouCook2-Interactions labels the frame after those that the released evaluation feeds. With `released` that label is
    judged on black, or by the point of the frame before; otherwise its frame is fed too.
    """

    segments: Sequence[Segment]
    config: NarrationConfig
    released: bool

    def __len__(self) -> int:
        return len(self.segments)

    def __getitem__(self, index: int) -> dict[str, Any]:
        segment, config = self.segments[index], self.config
        start, fps = (
            (max(segment.caption.start - 1, 0), 1.0) if segment.interactions else (segment.caption.start, config.fps)
        )
        positions = [int((time - start) * fps + 1e-6) for time in segment.times]
        try:
            end = segment.caption.end - segment.interactions
            count = max(1, round(((clips.length(segment.path, fps) if math.isinf(end) else end) - start) * fps))
            count = count if self.released and segment.interactions else max(count, max(positions) + 1)
            clip = clips.read(segment.path, start, fps, count, config.image_size, "squash")
        except UserError as error:
            return {"index": index, "problem": str(error)}
        windows = F.pad(clip.frames, (0, 0) * 3 + (0, -count % config.num_frames)).unflatten(0, (-1, config.num_frames))
        size = tuple(map(min, clip.size, _INTERACTIONS_SIZE)) if segment.interactions else clip.size
        if any(x1 >= size[0] or y1 >= size[1] for x1, y1, _, _ in segment.boxes) and not segment.interactions:
            return {
                "index": index,
                "problem": f"{segment.path}: a box of `{segment.caption.text}` lies outside its frames",
            }
        positions = [min(position, len(windows) * config.num_frames - 1) for position in positions]
        return {
            "index": index,
            "windows": windows,
            "positions": positions,
            "size": size,
            "shown": start + positions[0] / fps,
            "fps": fps,
        }


def points_at(
    maps: Tensor, frames_per_window: int, positions: Sequence[int], size: tuple[int, int]
) -> list[tuple[int, int]]:
    """Return the peaks of heat maps [windows, t, h, w] in the frames at `positions`. Only those are enlarged."""
    stack = heat.over_frames(maps, frames_per_window)
    return [heat.peak(stack[position], size) for position in positions]


def play(model: NarrationModel, segments: Sequence[Segment], sample: dict[str, Any]) -> dict[str, Any]:
    """Return the sample without its frames, and with the points of its sentence and of its rival."""
    if "problem" in sample:
        return sample
    segment, frames = segments[sample["index"]], model.config.num_frames
    sentences = [segment.caption.text, *([segment.rival] if segment.rival else [])]
    maps = model.locate(model.watch(sample.pop("windows")), *model.read(sentences))
    points = [points_at(of_sentence, frames, sample["positions"], sample["size"]) for of_sentence in maps]
    return sample | {"points": points, "cells": heat.over_frames(maps[0], frames)[sample["positions"][0]].clone()}


def score(segments: Sequence[Segment], played: Sequence[dict[str, Any]]) -> tuple[dict[str, float], dict[str, float]]:
    """Return the metrics, pooled over all labelled frames, and those of always pointing at the centre."""
    from .metrics import pointing_accuracy  # `evaluate` takes seconds to import

    metrics, baseline = {}, {}
    for which, name in enumerate(("pointing_accuracy", "pointing_with_another_sentence")):
        if rows := [row for row in played if len(row["points"]) > which]:
            boxes = [box for row in rows for box in segments[row["index"]].boxes]
            metrics[name] = pointing_accuracy([point for row in rows for point in row["points"][which]], boxes)
            baseline[name] = pointing_accuracy(
                [[side // 2 for side in row["size"]] for row in rows for _ in row["positions"]], boxes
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
        "frames": [dict(zip(("time", "point", "box", "hit"), frame, strict=True)) for frame in frames],
    }


def picture(section: str, segment: Segment, row: dict[str, Any]) -> Picture:
    frame = pictures.frame_at(segment.path, row["shown"], row["fps"]).resize(row["size"])
    return Picture(section, segment.name, segment.caption.text, pictures.overlay(frame, row["cells"], segment.boxes[0]))
