"""Answering sentences about new videos: where in one video, or in which clip of many."""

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
from torch import Tensor

from common import files
from common.cache import stamp
from common.errors import UserError
from common.inspecting import inspect_all
from common.results import Picture, for_viewing
from common.run import Run
from common.samples import digest, usable
from common.tables import is_table, read_table
from common.video import is_video

from . import clips, heat, packing, pictures, retrieval
from .captions import require_short
from .model import NarrationConfig, NarrationModel
from .retrieval import Stretch, Windows
from .text import Dictionary

log = logging.getLogger(__name__)

Answer = tuple[Iterable[dict[str, Any]], list[Picture]]

_MOST_PHRASES = 1000
_MOST_HOURS = 100  # of one video; a damaged header can claim years
_SHOWN, _PHRASES_SHOWN = (
    6,
    10,
)  # the report's pictures for each phrase, and the phrases that get any


def answer(
    run: Run, model: NarrationModel, source: str, phrases: Sequence[str], top: int, skip_bad: bool
) -> Answer:
    """Return the rows and pictures for a video, or for a folder or table of videos."""
    _check_phrases(model, phrases)
    path = Path(source).expanduser()
    if is_table(source):
        rows = read_table(source, ("video_path", "file_name", "path"), image_column="video")
        videos = {row.name: Path(str(row.image)) for row in rows}
    elif path.is_dir():
        videos = {
            file.relative_to(path).as_posix(): file for file in files.walk(path) if is_video(file)
        }
    else:
        return _point(run, model, _Cuts({path.name: path}, model.config, skip_bad), phrases)
    if not videos:
        raise UserError(f"{source}: no videos in this folder")
    return _search(run, model, _Cuts(videos, model.config, skip_bad), phrases, top)


def _check_phrases(model: NarrationModel, phrases: Sequence[str]) -> None:
    if not phrases or not all(map(str.strip, phrases)):
        raise UserError('--mode predict needs --phrase "a sentence", and none may be empty')
    if len(phrases) > _MOST_PHRASES:
        raise UserError(
            f"--phrase: {len(phrases):,} sentences are past the limit of {_MOST_PHRASES:,}"
        )
    for phrase in phrases:
        require_short(phrase, "--phrase")
        if isinstance(model.tokenizer, Dictionary) and not model.tokenise([phrase])[0].any():
            raise UserError(f"--phrase: the model knows no word of `{_brief(phrase)}`")
        if dropped := model.dropped_words(phrase):
            log.warning(
                f"`{_brief(phrase)}` loses words that are unknown or past --max_words: {_brief(*dropped)}"
            )


def _brief(*words: str) -> str:
    text = " ".join(words)
    return text if len(text) <= 80 else f"{text[:77]}..."


class _Cuts(Sequence[Stretch]):
    """Videos as consecutive windows, which are worked out as they are asked for."""

    def __init__(self, videos: Mapping[str, Path], config: NarrationConfig, skip_bad: bool) -> None:
        measure = functools.partial(_length, fps=config.fps)
        lengths = inspect_all(
            list(videos.values()), measure, f"length 1 at {config.fps}", lambda path: [path]
        )
        usable(lengths, skip_bad)

        measured = zip(videos.items(), lengths, strict=True)
        self.videos = [
            (name, path, length)
            for (name, path), length in measured
            if not isinstance(length, UserError)
        ]
        self.config = config
        frames = [max(1, math.floor(length * config.fps + 0.5)) for *_, length in self.videos]
        self._ends = np.cumsum([0, *(math.ceil(count / config.num_frames) for count in frames)])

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


def _length(path: Path, fps: float) -> float:
    length = clips.length(path, fps)
    if length > _MOST_HOURS * 3600:
        raise UserError(
            f"{path}: its {length / 3600:,.0f} hours are past the limit of {_MOST_HOURS}"
        )
    return length


def _readable_batches(out: Any) -> Iterator[dict[int, dict[str, Any]]]:
    """Yield each batch's good samples by index. The others stop the run at its end, or are left out."""
    for indices, batch in out.batches():
        samples = dict(zip(indices, batch, strict=True))
        for index in indices:
            if "problem" in samples[index]:
                out.skip(index, UserError(samples.pop(index)["problem"]))
        if samples:
            yield samples


def _point(run: Run, model: NarrationModel, cuts: _Cuts, phrases: Sequence[str]) -> Answer:
    config, sentences = model.config, model.read(phrases)
    out = run.predictions(cuts.windows(), list)
    for samples in _readable_batches(out):
        grids = model.watch(torch.cat([sample["windows"] for sample in samples.values()]))
        for (index, sample), maps in zip(
            samples.items(), model.locate(grids, *sentences).unbind(1), strict=True
        ):
            out.add(
                index,
                {
                    "maps": list(map(packing.pack, maps)),
                    "frames": sample["frames"],
                    "size": sample["size"],
                },
            )
    if not run.is_main:
        return [], []

    name, path, length = cuts.videos[0]
    movies = [f"heat_map_{number + 1}.mp4" for number in range(len(phrases))]
    frames_of = functools.partial(_heat_maps, out, config.num_frames)

    drawn, stride = [], math.ceil(max(1, round(length * config.fps)) / _SHOWN)
    for number, phrase in enumerate(phrases[:_PHRASES_SHOWN]):
        for frame, cells, _ in frames_of(number):
            if frame % stride == 0:
                image = pictures.overlay(
                    pictures.frame_at(path, frame / config.fps, config.fps), cells
                )
                drawn.append(Picture(_brief(phrase), name, f"{frame / config.fps:g} s", image))

    for number, movie in enumerate(movies if run.draws else []):
        heat_maps, budget = (
            functools.partial(frames_of, number),
            path.stat().st_size // len(phrases),
        )
        pictures.write_heat_video(run.output_dir / movie, path, heat_maps, config.fps, budget)
        log.info(f"{_brief(phrases[number])}: {run.output_dir / movie}")

    def rows() -> Iterator[dict[str, Any]]:
        for number, phrase in enumerate(phrases):
            more: dict[str, Any] = {"dropped_words": model.dropped_words(phrase)}
            if run.draws:
                more["heat_map"] = movies[number]
            for frame, cells, size in frames_of(number):
                point = heat.peak(cells, size)
                yield {
                    "video": name,
                    "phrase": phrase,
                    "time": frame / config.fps,
                    "point": point,
                } | more

    return rows(), drawn


def _heat_maps(
    out: Any, frames_per_window: int, phrase: int
) -> Iterator[tuple[int, Tensor, tuple[int, int]]]:
    """Yield each frame's number, its cells [h, w] for one phrase, and its size. Skipped windows leave gaps."""
    # Within a run of consecutive windows, a window's number is its row's number plus a constant.
    for _, group in itertools.groupby(enumerate(out.items()), lambda entry: entry[1][0] - entry[0]):
        items = (item for _, item in group)
        index, first = next(items)
        rows = itertools.chain([first], (row for _, row in items))
        windows = (
            heat.Window(packing.unpack(row["maps"][phrase]), row["frames"], row["size"])
            for row in rows
        )
        for offset, (cells, size) in enumerate(heat.frame_by_frame(windows, frames_per_window)):
            yield index * frames_per_window + offset, cells, size


def _search(
    run: Run, model: NarrationModel, cuts: _Cuts, phrases: Sequence[str], top: int
) -> Answer:
    sentences = model.read(phrases)
    out = run.predictions(cuts.windows(), list)
    for samples in _readable_batches(out):
        for index, scores in zip(
            samples, retrieval.compare(model, sentences, [*samples.values()]), strict=True
        ):
            out.add(index, {"scores": scores.tolist()})

    # Each phrase keeps a heap of its best clips. Of equal scores, the earlier clip wins.
    best: list[list[tuple[float, int]]] = [[] for _ in phrases]
    for index, row in out.items() if run.is_main else []:
        for heap, score in zip(best, row["scores"], strict=True):
            heapq.heappush(heap, (score, -index))
            if len(heap) > top:
                heapq.heappop(heap)

    rows, drawn = [], []
    for number, (phrase, heap) in enumerate(zip(phrases, best, strict=True)):
        dropped = {"dropped_words": model.dropped_words(phrase)}
        for rank, (score, negated_index) in enumerate(sorted(heap, reverse=True), 1):
            stretch = cuts[-negated_index]
            rows.append(
                {"phrase": phrase, "rank": rank, "score": score}
                | retrieval.place(stretch)
                | dropped
            )
            if rank <= _SHOWN and number < _PHRASES_SHOWN:
                log.info(
                    f"{_brief(phrase)}: {rank}. {stretch.name} at {stretch.start:g} s ({score:.3g})"
                )
                frame = for_viewing(
                    pictures.frame_at(stretch.path, stretch.start, model.config.fps)
                )
                drawn.append(
                    Picture(
                        _brief(phrase), stretch.name, f"rank {rank}, at {stretch.start:g} s", frame
                    )
                )
    return rows, drawn
