"""Answering sentences about new videos: where in one video, or in which clip of many."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from common import files
from common.errors import UserError
from common.results import Picture
from common.run import Run
from common.samples import check_all
from common.tables import is_table, read_table
from common.video import is_video, write_video

from . import clips, heat, pictures, retrieval
from .model import NarrationConfig, NarrationModel
from .retrieval import Stretch, Windows
from .text import Dictionary

log = logging.getLogger(__name__)

Answer = tuple[list[dict[str, Any]], list[Picture]]


def answer(run: Run, model: NarrationModel, source: str, phrases: Sequence[str], top: int, skip_bad: bool) -> Answer:
    """Return the rows and pictures for a video, or for a folder or table of videos."""
    if not phrases or not all(map(str.strip, phrases)):
        raise UserError('--mode predict needs --phrase "a sentence", and none may be empty')
    for phrase in phrases:
        known = not isinstance(model.tokenizer, Dictionary) or model.tokenise([phrase])[0].any()
        if not known:
            log.warning(f"the model knows no word of `{phrase}`, so its answer means nothing")
    path = Path(source).expanduser()
    if is_table(source):
        videos = {row.name: Path(str(row.image)) for row in read_table(source, image_column="video")}
    elif path.is_dir():
        videos = {file.relative_to(path).as_posix(): file for file in files.walk(path) if is_video(file)}
    else:
        return _point(run, model, _cut(path.name, path, model.config), phrases)
    if not videos:
        raise UserError(f"{source}: no videos in this folder")
    cuts = check_all(list(videos), lambda name: _cut(name, videos[name], model.config), skip_bad)
    return _rank(run, model, [stretch for cut in cuts for stretch in cut], phrases, top, skip_bad)


def _cut(name: str, path: Path, config: NarrationConfig) -> list[Stretch]:
    """Return a video as consecutive windows."""
    length = clips.length(path, config.fps)
    starts = [
        first / config.fps for first in range(0, max(1, math.floor(length * config.fps + 0.5)), config.num_frames)
    ]
    return [Stretch(name, path, start, min(start + config.seconds, length)) for start in starts]


def _checked(sample: dict[str, Any]) -> dict[str, Any]:
    if "problem" in sample:
        raise UserError(sample["problem"])
    return sample


def _point(run: Run, model: NarrationModel, stretches: list[Stretch], phrases: Sequence[str]) -> Answer:
    config, sentences, found = model.config, model.read(phrases), []
    for batch in run.batches(Windows(stretches, config, 1, "squash"), list):
        maps = model.locate(model.watch(torch.cat([_checked(sample).pop("windows") for sample in batch])), *sentences)
        found += [
            sample | {"maps": of_window.clone()} for sample, of_window in zip(batch, maps.cpu().unbind(1), strict=True)
        ]
    found, (name, path, *_) = run.gather(found), stretches[0]
    frames = (len(found) - 1) * config.num_frames + found[-1]["frames"]
    rows, drawn = [], []
    for number, phrase in enumerate(phrases if run.is_main else []):
        stack = heat.over_frames(torch.stack([sample["maps"][number] for sample in found]), config.num_frames)[:frames]
        movie = f"heat_map_{number + 1}.mp4"
        write_video(run.output_dir / movie, pictures.heat_video(path, stack, config.fps), config.fps)
        log.info(f"{phrase}: {run.output_dir / movie}")
        for frame, cells in enumerate(stack):
            time, point = frame / config.fps, heat.peak(cells, found[0]["size"])
            rows.append({"video": name, "phrase": phrase, "time": time, "point": point, "heat_map": movie})
            if frame % math.ceil(frames / 6) == 0:
                image = pictures.overlay(pictures.frame_at(path, time, config.fps), cells)
                drawn.append(Picture(phrase, name, f"{time:g} s", image))
    return rows, drawn


def _rank(
    run: Run, model: NarrationModel, stretches: list[Stretch], phrases: Sequence[str], top: int, skip_bad: bool
) -> Answer:
    sentences, batches = model.read(phrases), run.batches(Windows(stretches, model.config, 1), list)
    compared = run.gather([sample for batch in batches for sample in retrieval.compare(model, sentences, batch)])
    compared = check_all(compared, _checked, skip_bad)
    rows, drawn = [], []
    for number, phrase in enumerate(phrases if run.is_main else []):
        ranked = sorted(
            ((float(sample["scores"][number]), sample["index"]) for sample in compared), key=lambda pair: -pair[0]
        )
        for rank, (score, index) in enumerate(ranked[:top], 1):
            stretch = stretches[index]
            rows.append({"phrase": phrase, "rank": rank, "score": score} | retrieval.place(stretch))
            if rank <= 6:
                log.info(f"{phrase}: {rank}. {stretch.name} at {stretch.start:g} s ({score:.3g})")
                frame = pictures.frame_at(stretch.path, stretch.start, model.config.fps)
                drawn.append(Picture(phrase, stretch.name, f"rank {rank}, at {stretch.start:g} s", frame))
    return rows, drawn
