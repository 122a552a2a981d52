"""Text-to-video retrieval: where does a sentence rank its own clip among a split's clips?"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from common.errors import UserError

from . import clips, packing, pictures
from .contract import Grounder, Sentences, WindowFormat
from .library import Video

_MARGIN = 0.4  # seconds that the last window stays clear of a clip's end


class Stretch(NamedTuple):
    name: str  # of the video
    path: Path
    start: float
    end: float


class Queries:
    """A split's sentences, its distinct clips, and the number of each sentence's clip.

    `most` thins the sentences evenly. A caption file that cannot be read is one of `problems`.
    """

    def __init__(self, videos: Iterable[Video], most: int | None) -> None:
        self.problems = []
        pairs = []
        for video in videos:
            try:
                for start, end, text in video.captions():
                    pairs.append((Stretch(video.name, Path(video.path), start, end), text))
            except UserError as error:
                self.problems.append(str(error))
        if most is not None and len(pairs) > most:
            pairs = [pairs[number * len(pairs) // most] for number in range(most)]

        numbers: dict[Stretch, int] = {}
        self.targets = [numbers.setdefault(stretch, len(numbers)) for stretch, _ in pairs]
        self.stretches = list(numbers)
        self.sentences = [text for _, text in pairs]


@dataclass
class Windows:
    """A sample is a clip's evenly spaced `windows` [W, T, S, S, 3], or its `problem`."""

    stretches: Sequence[Stretch]
    config: WindowFormat
    count: int
    crop: clips.Crop = "square"
    fingerprint: str = ""
    contents: Sequence[str] = ()  # the videos' digests
    decoder: clips.Decoder | None = None  # for stretches that follow one another

    def __len__(self) -> int:
        return len(self.stretches)

    def __getitem__(self, index: int) -> dict[str, Any]:
        try:
            found = self._read(self.stretches[index])
        except UserError as error:
            return {"problem": str(error)}
        windows = torch.stack([clip.frames for clip in found])
        return {"windows": windows, "frames": found[0].count, "size": found[0].size}

    def _read(self, stretch: Stretch) -> list[clips.Clip]:
        config = self.config
        _, path, start, end = stretch
        if math.isinf(end):
            end = clips.length(path, config.fps)

        last_start = max(start, end - config.seconds - _MARGIN)
        starts = np.unique(np.linspace(start, last_start, self.count)).tolist()
        return [
            clips.window(path, time, config, self.crop, decoder=self.decoder) for time in starts
        ]


def compare(
    model: Grounder, sentences: Sentences, samples: Mapping[int, dict[str, Any]]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each clip's index, and a row with its score for each sentence.

    A clip's grids are averaged over its windows. For MIL-NCE's linear head, that is the same as
    averaging embeddings.
    """
    windows = [sample["windows"] for sample in samples.values()]
    grids = model.embed(torch.cat(windows)).float()
    per_clip = grids.split([len(of_clip) for of_clip in windows])
    averaged = torch.stack([of_clip.mean(0) for of_clip in per_clip])

    scores = model.score(averaged, *sentences).cpu()  # [clips, sentences]
    for index, of_clip in zip(samples, scores, strict=True):
        yield index, {"scores": packing.pack(of_clip)}


def rank(
    queries: Queries, compared: Callable[[], Iterable[tuple[int, np.ndarray]]]
) -> list[dict[str, Any]]:
    """Return a row for each sentence whose clip was compared.

    `compared()` yields each clip's number and its scores [sentences]. It is read twice, so that
    the table of all scores is never held.
    """
    from .metrics import counts_ahead  # `evaluate` takes seconds to import

    # Each sentence's score for its own clip
    targets = np.array(queries.targets)
    own = np.zeros(len(targets), np.float32)
    asked = np.zeros(len(targets), bool)
    for clip, scores in compared():
        own[targets == clip] = scores[targets == clip]
        asked |= targets == clip

    # How many clips reach that score, and which one leads
    ranks = np.zeros_like(targets)
    top = targets.copy()
    best = np.full(len(targets), -np.inf)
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


def picture(queries: Queries, row: dict[str, Any], fps: float) -> tuple[str, str, Image.Image]:
    """Return a name, a caption, and the first frames of a sentence's own and its best clip."""
    own, top = queries.stretches[row["own"]], queries.stretches[row["top"]]
    frames = [pictures.frame_at(stretch.path, stretch.start, fps) for stretch in (own, top)]
    caption = f"{row['text']} (its clip, at rank {row['rank']}, and the first one)"
    return own.name, caption, pictures.side_by_side(frames)
