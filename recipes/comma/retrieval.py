"""Text-to-video retrieval: where does a sentence rank its own clip among all the split's clips?"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.errors import UserError
from common.results import Picture

from . import clips, pictures
from .library import Video
from .model import NarrationConfig, NarrationModel

_MARGIN = 0.4  # seconds that the last window stays clear of a clip's end


class Stretch(NamedTuple):
    name: str  # of the video
    path: Path
    start: float
    end: float


class Queries:
    """A split's sentences and its distinct clips. `most` thins them evenly; a bad caption file becomes a problem."""

    def __init__(self, videos: Iterable[Video], most: int | None) -> None:
        pairs, self.problems = [], []
        for video in videos:
            try:
                pairs += [
                    (Stretch(video.name, Path(video.path), start, end), text) for start, end, text in video.captions()
                ]
            except UserError as error:
                self.problems.append(str(error))
        if most is not None and len(pairs) > most:
            pairs = [pairs[number * len(pairs) // most] for number in range(most)]
        numbers: dict[Stretch, int] = {}
        self.targets = [numbers.setdefault(stretch, len(numbers)) for stretch, _ in pairs]
        self.stretches, self.sentences = list(numbers), [text for _, text in pairs]


@dataclass
class Windows:
    """A sample is a clip's evenly spaced `windows` [W, T, S, S, 3], or the `problem` that it has."""

    stretches: Sequence[Stretch]
    config: NarrationConfig
    count: int
    crop: clips.Crop = "square"

    def __len__(self) -> int:
        return len(self.stretches)

    def __getitem__(self, index: int) -> dict[str, Any]:
        (_, path, start, end), config = self.stretches[index], self.config
        try:
            end = clips.length(path, config.fps) if math.isinf(end) else end
            starts = np.unique(np.linspace(start, max(start, end - config.seconds - _MARGIN), self.count)).tolist()
            found = [clips.read(path, at, config.fps, config.num_frames, config.image_size, self.crop) for at in starts]
        except UserError as error:
            return {"index": index, "problem": str(error)}
        windows = torch.stack([clip.frames for clip in found])
        return {"index": index, "windows": windows, "frames": found[0].count, "size": found[0].size}


def compare(
    model: NarrationModel, sentences: tuple[Tensor, Tensor], batch: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Return the samples without their frames, and with `scores` [sentences] where there is no problem.

    Grids are averaged over the windows. MIL-NCE's head is linear, so for it that is the mean embedding.
    """
    if usable := [sample for sample in batch if "problem" not in sample]:
        windows = [sample.pop("windows") for sample in usable]
        grids = model.watch(torch.cat(windows)).float().split([len(part) for part in windows])
        scores = model.score(torch.stack([grid.mean(0) for grid in grids]), *sentences).cpu().numpy()
        for sample, row in zip(usable, scores, strict=True):
            sample["scores"] = row
    return batch


def rank(queries: Queries, compared: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a row for each sentence whose clip is among `compared`."""
    from .metrics import ranks  # `evaluate` takes seconds to import

    columns = {sample["index"]: column for column, sample in enumerate(compared)}
    asked = [number for number, target in enumerate(queries.targets) if target in columns]
    scores = np.stack([sample["scores"] for sample in compared], 1)[asked]
    found = ranks(scores, [columns[queries.targets[number]] for number in asked])
    return [
        {
            "text": queries.sentences[number],
            "rank": int(place),
            "own": queries.targets[number],
            "top": compared[top]["index"],
        }
        for number, place, top in zip(asked, found, scores.argmax(1), strict=True)
    ]


def describe(queries: Queries, row: dict[str, Any]) -> dict[str, Any]:
    own, top = (place(queries.stretches[row[key]]) for key in ("own", "top"))
    return own | {"text": row["text"], "rank": row["rank"], "top": top}


def place(stretch: Stretch) -> dict[str, Any]:
    return {"video": stretch.name, "start": stretch.start, "end": None if math.isinf(stretch.end) else stretch.end}


def picture(section: str, queries: Queries, row: dict[str, Any], fps: float) -> Picture:
    own, top = (queries.stretches[row[key]] for key in ("own", "top"))
    frames = [pictures.frame_at(stretch.path, stretch.start, fps) for stretch in (own, top)]
    caption = f"{row['text']} (its clip, at rank {row['rank']}, and the first one)"
    return Picture(section, own.name, caption, pictures.side_by_side(frames))
