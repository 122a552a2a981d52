"""Answering sentences about new videos: the rows of each window, and the points in one video.

`out`, below, is a finished pass of `run.predictions`, with a row for each window.
"""

from __future__ import annotations

import functools
import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.errors import UserError
from common.results import Picture
from common.run import Run

from . import heat, packing, pictures, retrieval
from .captions import require_short
from .contract import Grounder, Sentences
from .cuts import Cuts, VideoScores
from .data import readable_batches
from .model import NarrationModel
from .search import PHRASES_SHOWN, SHOWN, Search, brief

log = logging.getLogger(__name__)

Row = dict[str, Any]
Answer = tuple[Iterable[Row], list[Picture]]

_MOST_PHRASES = 1000


def check_phrases(model: Grounder, phrases: Sequence[str]) -> None:
    if not phrases or not all(map(str.strip, phrases)):
        raise UserError('--mode predict needs --phrase "a sentence", and none may be empty')
    if len(phrases) > _MOST_PHRASES:
        raise UserError(
            f"--phrase: {len(phrases):,} sentences are past the limit of {_MOST_PHRASES:,}"
        )

    losing = 0
    for phrase in phrases:
        if isinstance(model, NarrationModel):  # any other model cuts a phrase of any length
            require_short(phrase, "--phrase")
        if not model.knows_a_word(phrase):
            raise UserError(f"--phrase: the model knows no word of `{brief(phrase)}`")
        dropped = model.dropped_words(phrase)
        if dropped:
            losing += 1
            log.warning(
                f"`{brief(phrase)}` loses words that are unknown or past --max_words: "
                + brief(" ".join(dropped))
            )
    if losing:
        log.warning(f"{losing} of {len(phrases)} phrase(s) are cut, or have unknown words")


def locate(
    model: Grounder, sentences: Sentences, samples: Mapping[int, Row]
) -> Iterator[tuple[int, Row]]:
    """Yield each window's index, and a row with each sentence's heat map [t, h, w] and score."""
    grids = model.watch(torch.cat([sample["windows"] for sample in samples.values()]))
    all_maps = model.locate(grids, *sentences).unbind(1)
    all_scores = model.score(grids, *sentences)

    for (index, sample), maps, scores in zip(samples.items(), all_maps, all_scores, strict=True):
        row = {"maps": list(map(packing.pack, maps)), "scores": packing.pack(scores)}
        yield index, row | {"frames": sample["frames"], "size": sample["size"]}


def present(run: Run, search: Search, out: Any) -> Answer:
    """Return the rows of predictions.jsonl and the report's pictures, on the first process."""
    if not run.is_main:
        return [], []
    model, cuts, phrases = search.model, search.cuts, search.phrases
    best_clips, drawn = search.present(run, _by_video(cuts, out))
    if not cuts.one_video:
        return best_clips, drawn

    drawn += _heat_pictures(model, cuts, phrases, out)
    movies = _write_heat_videos(run.output_dir, cuts, phrases, out) if run.draws else []
    return _points(model, cuts, phrases, movies, out), drawn


def answer(
    run: Run, model: Grounder, source: str, phrases: Sequence[str], top: int, skip_bad: bool
) -> Answer:
    """What copies of the first release's script call, as they have no loop of prediction."""
    check_phrases(model, phrases)
    cuts = Cuts(source, model.config, skip_bad)
    sentences = model.read(phrases)

    rows_of = locate if cuts.one_video else retrieval.compare
    out = run.predictions(cuts.windows(), list)
    for samples in readable_batches(out):
        for index, row in rows_of(model, sentences, samples):
            out.add(index, row)
    return present(run, Search(model, cuts, phrases, top), out)


def _by_video(cuts: Cuts, out: Any) -> Iterator[VideoScores]:
    for video, items in itertools.groupby(out.items(), lambda item: cuts.video_of(item[0])):
        scores = {index: packing.unpack(row["scores"]) for index, row in items}
        windows = np.array(list(scores)) - cuts.first(video)
        yield VideoScores(video, windows, torch.stack(list(scores.values())))


def _window_scores(model: Grounder, out: Any, phrase: int) -> dict[int, float]:
    logits = {index: packing.unpack(row["scores"])[phrase] for index, row in out.items()}
    return {index: float(model.confidence(logit)) for index, logit in logits.items()}


def _heat_maps(out: Any, frames_per_window: int, phrase: int) -> pictures.HeatMaps:
    """Yield the heat map of each frame for one phrase. Skipped windows leave gaps."""

    def skipped_so_far(entry: tuple[int, tuple[int, Row]]) -> int:
        position, (index, _) = entry
        return index - position

    # Only consecutive windows blend.
    for _, group in itertools.groupby(enumerate(out.items()), skipped_so_far):
        items = (item for _, item in group)
        first_index, first_row = next(items)
        rows = itertools.chain([first_row], (row for _, row in items))
        windows = (
            heat.Window(packing.unpack(row["maps"][phrase]), row["frames"], row["size"])
            for row in rows
        )

        frames = heat.frame_by_frame(windows, frames_per_window)
        for frame, (cells, size) in enumerate(frames, first_index * frames_per_window):
            yield frame, cells, size


def _points(
    model: Grounder, cuts: Cuts, phrases: Sequence[str], movies: Sequence[str], out: Any
) -> Iterator[Row]:
    name, _, _ = cuts.videos[0]
    for number, phrase in enumerate(phrases):
        of_phrase: Row = {"dropped_words": model.dropped_words(phrase)}
        if movies:
            of_phrase["heat_map"] = movies[number]

        scores = _window_scores(model, out, number)
        for frame, cells, size in _heat_maps(out, cuts.config.num_frames, number):
            time = frame / cuts.config.fps
            point = heat.peak(cells, size)
            row = {"video": name, "phrase": phrase, "time": time, "point": point}
            yield row | {"score": scores[frame // cuts.config.num_frames]} | of_phrase


def _heat_pictures(model: Grounder, cuts: Cuts, phrases: Sequence[str], out: Any) -> list[Picture]:
    name, path, length = cuts.videos[0]
    fps = cuts.config.fps
    stride = math.ceil(max(1, round(length * fps)) / SHOWN)

    drawn = []
    for number, phrase in enumerate(phrases[:PHRASES_SHOWN]):
        scores = _window_scores(model, out, number)
        for frame, cells, _ in _heat_maps(out, cuts.config.num_frames, number):
            if frame % stride == 0:
                image = pictures.overlay(pictures.frame_at(path, frame / fps, fps), cells)
                score = scores[frame // cuts.config.num_frames]
                caption = f"{frame / fps:g} s, score {score:.3g}"
                drawn.append(Picture(f"Points: {brief(phrase)}", name, caption, image))
    return drawn


def _write_heat_videos(folder: Path, cuts: Cuts, phrases: Sequence[str], out: Any) -> list[str]:
    """Write a video for each phrase, together no larger than the input, and return their names."""
    _, path, _ = cuts.videos[0]
    budget = path.stat().st_size // len(phrases)

    names = [f"heat_map_{number + 1}.mp4" for number in range(len(phrases))]
    for number, name in enumerate(names):
        heat_maps = functools.partial(_heat_maps, out, cuts.config.num_frames, number)
        pictures.write_heat_video(folder / name, path, heat_maps, cuts.config.fps, budget)
        log.info(f"{brief(phrases[number])}: {folder / name}")
    return names
