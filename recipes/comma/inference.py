"""Answering sentences about new videos: where in one video, or in which clip of many.

`out`, below, is a finished pass of `run.predictions`, with a row for each window.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import files
from common.cache import stamp
from common.errors import UserError
from common.inspecting import inspect_all
from common.results import Picture, for_viewing
from common.run import Run
from common.samples import digest, usable
from common.tables import is_table
from common.video import is_video

from . import clips, heat, packing, pictures, retrieval
from .captions import require_short
from .contract import Grounder, Sentences, WindowFormat
from .data import readable_batches
from .readers import read_video_table
from .retrieval import Stretch, Windows

log = logging.getLogger(__name__)

Row = dict[str, Any]
Answer = tuple[Iterable[Row], list[Picture]]

_MOST_PHRASES = 1000
_MOST_HOURS = 100  # of one video; a damaged header can claim years
_SHOWN = 6  # the report's pictures for each phrase
_PHRASES_SHOWN = 10  # the phrases that get any


def is_one_video(source: str) -> bool:
    return not is_table(source) and not Path(source).expanduser().is_dir()


class Cuts(Sequence[Stretch]):
    """A video, or a folder or table of them, as consecutive windows. None is stored."""

    def __init__(self, source: str, config: WindowFormat, skip_bad: bool) -> None:
        self.config = config
        self.one_video = is_one_video(source)

        paths = _find_videos(source)
        measure = functools.partial(_length, fps=config.fps)
        kind = f"length 1 at {config.fps}"
        lengths = inspect_all(list(paths.values()), measure, kind, lambda path: [path])
        usable(lengths, skip_bad)

        self.videos: list[tuple[str, Path, float]] = []  # a name, a file and its seconds
        window_counts = [0]
        for (name, path), length in zip(paths.items(), lengths, strict=True):
            if not isinstance(length, UserError):
                self.videos.append((name, path, length))
                frames = max(1, math.floor(length * config.fps + 0.5))
                window_counts.append(math.ceil(frames / config.num_frames))
        self._ends = np.cumsum(window_counts)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: Any) -> Any:
        number = int(np.searchsorted(self._ends, index, "right")) - 1
        name, path, length = self.videos[number]
        start = (index - int(self._ends[number])) * self.config.num_frames / self.config.fps
        return Stretch(name, path, start, min(start + self.config.seconds, length))

    def windows(self) -> Windows:
        """Return the dataset of whole frames, so that nothing at their sides is missed."""
        versions = digest(f"{name} {stamp([path])}" for name, path, _ in self.videos)
        return Windows(self, self.config, 1, "squash", versions)


def check_phrases(model: Grounder, phrases: Sequence[str]) -> None:
    if not phrases or not all(map(str.strip, phrases)):
        raise UserError('--mode predict needs --phrase "a sentence", and none may be empty')
    if len(phrases) > _MOST_PHRASES:
        raise UserError(
            f"--phrase: {len(phrases):,} sentences are past the limit of {_MOST_PHRASES:,}"
        )

    for phrase in phrases:
        require_short(phrase, "--phrase")
        if not model.knows_a_word(phrase):
            raise UserError(f"--phrase: the model knows no word of `{_brief(phrase)}`")
        dropped = model.dropped_words(phrase)
        if dropped:
            log.warning(
                f"`{_brief(phrase)}` loses words that are unknown or past --max_words: "
                + _brief(" ".join(dropped))
            )


def locate(
    model: Grounder, sentences: Sentences, samples: Mapping[int, Row]
) -> Iterator[tuple[int, Row]]:
    """Yield each window's index, and a row with a heat map [t, h, w] for each sentence."""
    grids = model.watch(torch.cat([sample["windows"] for sample in samples.values()]))
    all_maps = model.locate(grids, *sentences).unbind(1)

    for (index, sample), maps in zip(samples.items(), all_maps, strict=True):
        packed = [packing.pack(of_sentence) for of_sentence in maps]
        yield index, {"maps": packed, "frames": sample["frames"], "size": sample["size"]}


def present(
    run: Run, model: Grounder, cuts: Cuts, phrases: Sequence[str], top: int, out: Any
) -> Answer:
    """Return the rows of predictions.jsonl and the report's pictures, on the first process."""
    if not run.is_main:
        return [], []
    if not cuts.one_video:
        return _best_clips(model, cuts, phrases, top, out)

    drawn = _heat_pictures(cuts, phrases, out)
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
    return present(run, model, cuts, phrases, top, out)


def _find_videos(source: str) -> dict[str, Path]:
    path = Path(source).expanduser()
    if is_one_video(source):
        return {path.name: path}

    if is_table(source):
        videos = {row.name: Path(str(row.image)) for row in read_video_table(source)}
    else:
        videos = {files.name_in(path, file): file for file in files.walk(path) if is_video(file)}
    if not videos:
        raise UserError(f"{source}: no videos in this folder")
    return videos


def _length(path: Path, fps: float) -> float:
    length = clips.length(path, fps)
    hours = length / 3600
    if hours > _MOST_HOURS:
        raise UserError(f"{path}: its {hours:,.0f} hours are past the limit of {_MOST_HOURS}")
    return length


def _brief(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:77]}..."


# One video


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

        for frame, cells, size in _heat_maps(out, cuts.config.num_frames, number):
            time = frame / cuts.config.fps
            point = heat.peak(cells, size)
            yield {"video": name, "phrase": phrase, "time": time, "point": point} | of_phrase


def _heat_pictures(cuts: Cuts, phrases: Sequence[str], out: Any) -> list[Picture]:
    name, path, length = cuts.videos[0]
    fps = cuts.config.fps
    stride = math.ceil(max(1, round(length * fps)) / _SHOWN)

    drawn = []
    for number, phrase in enumerate(phrases[:_PHRASES_SHOWN]):
        for frame, cells, _ in _heat_maps(out, cuts.config.num_frames, number):
            if frame % stride == 0:
                image = pictures.overlay(pictures.frame_at(path, frame / fps, fps), cells)
                drawn.append(Picture(_brief(phrase), name, f"{frame / fps:g} s", image))
    return drawn


def _write_heat_videos(folder: Path, cuts: Cuts, phrases: Sequence[str], out: Any) -> list[str]:
    """Write a video for each phrase, together no larger than the input, and return their names."""
    _, path, _ = cuts.videos[0]
    budget = path.stat().st_size // len(phrases)

    names = [f"heat_map_{number + 1}.mp4" for number in range(len(phrases))]
    for number, name in enumerate(names):
        heat_maps = functools.partial(_heat_maps, out, cuts.config.num_frames, number)
        pictures.write_heat_video(folder / name, path, heat_maps, cuts.config.fps, budget)
        log.info(f"{_brief(phrases[number])}: {folder / name}")
    return names


# Many videos


def _best_clips(model: Grounder, cuts: Cuts, phrases: Sequence[str], top: int, out: Any) -> Answer:
    # Each phrase keeps a heap of its best clips. Of equal scores, the earlier clip wins.
    heaps: list[list[tuple[float, int]]] = [[] for _ in phrases]
    for index, row in out.items():
        for heap, score in zip(heaps, packing.unpack(row["scores"]).tolist(), strict=True):
            heapq.heappush(heap, (score, -index))
            if len(heap) > top:
                heapq.heappop(heap)

    rows, drawn = [], []
    for number, (phrase, heap) in enumerate(zip(phrases, heaps, strict=True)):
        dropped = {"dropped_words": model.dropped_words(phrase)}
        for rank, (score, negated_index) in enumerate(sorted(heap, reverse=True), 1):
            clip = cuts[-negated_index]
            hit = {"phrase": phrase, "rank": rank, "score": score}
            rows.append(hit | retrieval.place(clip) | dropped)

            if rank <= _SHOWN and number < _PHRASES_SHOWN:
                title, start = _brief(phrase), f"at {clip.start:g} s"
                log.info(f"{title}: {rank}. {clip.name} {start} ({score:.3g})")
                frame = for_viewing(pictures.frame_at(clip.path, clip.start, cuts.config.fps))
                drawn.append(Picture(title, clip.name, f"rank {rank}, {start}", frame))
    return rows, drawn
