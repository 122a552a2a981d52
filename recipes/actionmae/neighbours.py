"""The baseline: each clip gets the class of the training clip whose outline is nearest."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from common.errors import UserError
from common.inspecting import inspect_all, passed
from common.samples import digest

from .clip import Clip
from .data import ClipDataset
from .decoding import Decoder
from .motion import outline
from .sensors import subsets_of

_MOST_CLIPS = 1000  # that are compared with
_STEPS = {"keypoints": 16, "series": 32, "video": 6, "depth": 6}


class Answers(NamedTuple):
    name: str
    ranked: np.ndarray  # [clips, subsets, 5], the likeliest class first


def nearest_neighbours(dataset: ClipDataset, training: Sequence[Clip]) -> Answers | None:
    """Classify a dataset, unless no training clip can be read. Every process must call this."""
    decoder, config = dataset.decoder, dataset.decoder.config
    subsets = subsets_of(dataset.modalities)
    settings = json.dumps([dataclasses.asdict(config), decoder.rates, list(subsets)])

    def about(clip: Clip) -> list[str]:
        return [settings, str(clip.span), json.dumps(clip.contents), clip.label or ""]

    # In evaluation the training clips have not been checked. One that cannot be used is no answer.
    def describe(clip: Clip) -> dict[str, list[float]]:
        if not any(stream.length for stream in clip.streams.values()):
            clip = decoder.examined(decoder.narrowed(clip, dataset.modalities, True, False))
        return {name: numbers.tolist() for name, numbers in _describe(clip, decoder).items()}

    chosen = _evenly_by_class(training)
    described = inspect_all(chosen, describe, "actionmae outline 1", about)
    known = [
        (config.classes.index(str(clip.label)), outlines)
        for clip, outlines in zip(chosen, described, strict=True)
        if not isinstance(outlines, UserError)
    ]
    if not known:
        return None
    memory = _Memory(known, dataset.modalities, len(config.classes))

    def rank(clip: Clip) -> list[list[int]]:
        distances = memory.distances(_describe(clip, decoder))
        return [
            memory.ranking(sum(distances[name] for name in names)) for names in subsets.values()
        ]

    compared = digest(part for clip in chosen for part in about(clip)[1:])
    ranked = inspect_all(
        dataset.clips, rank, "actionmae neighbour 1", lambda clip: [compared, *about(clip)]
    )
    among = f" among {len(known):,} training clips" if len(known) < len(training) else ""
    return Answers(f"nearest neighbour{among}", np.array([passed(row) for row in ranked]))


class _Memory:
    """The K training clips' classes and outlines."""

    def __init__(
        self, known: list[tuple[int, dict[str, list[float]]]], names: Sequence[str], classes: int
    ) -> None:
        self.labels, self.classes = np.array([label for label, _ in known]), classes
        self.outlines = {}  # name -> which of the K have it, and their outlines
        for name in names:
            having = [number for number, (_, found) in enumerate(known) if name in found]
            self.outlines[name] = having, np.array([known[n][1][name] for n in having], np.float32)

    def distances(self, clip: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return [K] for each sensor, with a mean of 1. It is 1 where either clip lacks it."""
        distances = {name: np.ones(len(self.labels)) for name in self.outlines}
        for name, numbers in clip.items():
            having, outlines = self.outlines[name]
            if having and outlines.shape[1] == len(numbers):
                own = np.linalg.norm(outlines - numbers, axis=1)
                distances[name][having] = own / (own.mean() or 1)
        return distances

    def ranking(self, distances: np.ndarray | int) -> list[int]:
        nearest = np.full(self.classes, np.inf)
        np.minimum.at(nearest, self.labels, distances)
        return list(np.argsort(nearest, kind="stable")[:5].tolist())


def _describe(clip: Clip, decoder: Decoder) -> dict[str, np.ndarray]:
    """Series are compared as they are, and the others by their change since the first frame."""
    described = {}
    for name, stream in clip.streams.items():
        kind = decoder.config.sensors[name].kind
        numbers = outline(stream, name, decoder, _STEPS[kind])
        if kind != "series":
            numbers = numbers[1:] - numbers[0]
        described[name] = numbers.flatten().astype(float).round(3)
    return described


def _evenly_by_class(clips: Sequence[Clip]) -> list[Clip]:
    if len(clips) <= _MOST_CLIPS:
        return list(clips)
    seen: Counter[str | None] = Counter()
    turns = []
    for clip in sorted(clips, key=lambda clip: digest([clip.name])):
        seen[clip.label] += 1
        turns.append((seen[clip.label], clip))
    return [clip for _, clip in sorted(turns, key=lambda turn: turn[0])[:_MOST_CLIPS]]
