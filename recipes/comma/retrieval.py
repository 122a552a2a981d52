"""Text-to-video retrieval: where does a sentence rank its own clip among all the split's clips?"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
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
                    (Stretch(video.name, Path(video.path), start, end), text)
                    for start, end, text in video.captions()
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
    fingerprint: str = ""
    contents: Sequence[str] = ()  # the videos' digests

    def __len__(self) -> int:
        return len(self.stretches)

    def __getitem__(self, index: int) -> dict[str, Any]:
        (_, path, start, end), config = self.stretches[index], self.config
        try:
            end = clips.length(path, config.fps) if math.isinf(end) else end
            starts = np.unique(
                np.linspace(start, max(start, end - config.seconds - _MARGIN), self.count)
            ).tolist()
            found = [
                clips.read(path, at, config.fps, config.num_frames, config.image_size, self.crop)
                for at in starts
            ]
        except UserError as error:
            return {"problem": str(error)}
        windows = torch.stack([clip.frames for clip in found])
        return {"windows": windows, "frames": found[0].count, "size": found[0].size}


def compare(
    model: NarrationModel, sentences: tuple[Tensor, Tensor], samples: Sequence[dict[str, Any]]
) -> Tensor:
    """Return the scores [samples, sentences].

    Grids are averaged over the windows. MIL-NCE's head is linear, so for it that is the mean embedding.
    """
    if not samples:
        return torch.empty(0)
    windows = [sample["windows"] for sample in samples]
    grids = model.watch(torch.cat(windows)).float().split([len(part) for part in windows])
    return model.score(torch.stack([grid.mean(0) for grid in grids]), *sentences).cpu()


def rank(
    queries: Queries, compared: Callable[[], Iterable[tuple[int, np.ndarray]]]
) -> list[dict[str, Any]]:
    """Return a row for each sentence whose clip was compared.

    `compared()` yields each clip's number and its scores [sentences]. It is read twice, a clip at a time.
    """
    from .metrics import counts_ahead  # `evaluate` takes seconds to import

    targets = np.array(queries.targets)
    own, asked = np.zeros(len(targets), np.float32), np.zeros(len(targets), bool)
    for clip, scores in compared():
        own[targets == clip] = scores[targets == clip]
        asked |= targets == clip

    ranks, top, best = np.zeros_like(targets), targets.copy(), np.full(len(targets), -np.inf)
    for clip, scores in compared():
        ranks += counts_ahead(scores, own)
        top[scores > best] = clip
        best = np.fmax(best, scores)

    return [
        {
            "text": queries.sentences[n],
            "rank": int(ranks[n]),
            "own": queries.targets[n],
            "top": int(top[n]),
        }
        for n in np.flatnonzero(asked)
    ]


def describe(queries: Queries, row: dict[str, Any]) -> dict[str, Any]:
    own, top = (place(queries.stretches[row[key]]) for key in ("own", "top"))
    return own | {"text": row["text"], "rank": row["rank"], "top": top}


def place(stretch: Stretch) -> dict[str, Any]:
    return {
        "video": stretch.name,
        "start": stretch.start,
        "end": None if math.isinf(stretch.end) else stretch.end,
    }


def picture(section: str, queries: Queries, row: dict[str, Any], fps: float) -> Picture:
    own, top = (queries.stretches[row[key]] for key in ("own", "top"))
    frames = [pictures.frame_at(stretch.path, stretch.start, fps) for stretch in (own, top)]
    caption = f"{row['text']} (its clip, at rank {row['rank']}, and the first one)"
    return Picture(section, own.name, caption, pictures.side_by_side(frames))
