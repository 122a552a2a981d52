"""What `point` gives a Python caller, whatever the model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common.errors import UserError
from common.given import is_footage, is_path
from common.images import as_image
from common.video import duration

from . import clips, heat, pictures
from .contract import Grounder, WindowFormat

_SHOWN = 6  # frames in a plot


class Point(NamedTuple):
    time: float  # in seconds
    x: int
    y: int


@dataclass
class _File:
    path: Path
    config: WindowFormat

    def windows(self) -> Iterator[clips.Clip]:
        seconds = self.config.seconds
        with closing(clips.Decoder()) as decoder:
            for number in range(math.ceil(duration(self.path) / seconds - 1e-6)):
                yield clips.window(
                    self.path, number * seconds, self.config, "squash", decoder=decoder
                )

    def frame(self, number: int) -> Image.Image:
        return pictures.frame_at(self.path, number / self.config.fps, self.config.fps)


@dataclass
class _Frames:
    frames: Any
    fps: float
    config: WindowFormat

    def windows(self) -> Iterator[clips.Clip]:
        length, side = self.config.num_frames, self.config.image_size
        total = math.ceil(len(self.frames) * self.config.fps / self.fps - 1e-6)
        for first in range(0, total, length):
            images = [self.frame(number) for number in range(first, min(first + length, total))]
            pixels = np.zeros((length, side, side, 3), np.uint8)
            for place, image in enumerate(images):
                pixels[place] = np.asarray(image.resize((side, side), self.config.resample))
            yield clips.Clip(torch.from_numpy(pixels), len(images), images[0].size)

    def frame(self, number: int) -> Image.Image:
        return as_image(self.frames[int(number * self.fps / self.config.fps + 1e-6)])


class Track(list[Point]):
    """A `(time, x, y)` for each frame, at the model's frame rate."""

    video: str | int  # its path, or else its position in the caller's list
    phrase: str
    scores: list[float]  # how well each frame's window matches
    heat: list[Tensor]  # each frame's cells [h, w]
    _footage: _File | _Frames

    def plot(self) -> Image.Image:
        """Return frames from all over the video under their heat maps, each point in a ring."""
        numbers = np.unique(np.linspace(0, len(self) - 1, _SHOWN).round().astype(int)).tolist()
        frames = [pictures.overlay(self._footage.frame(n), self.heat[n]) for n in numbers]
        labels = [f"{self[number].time:g} s" for number in numbers]
        return pictures.in_pairs(list(zip(labels, frames, strict=True)))

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"video": self.video, "phrase": self.phrase, **point._asdict(), "score": score}
            for point, score in zip(self, self.scores, strict=True)
        ]


@torch.no_grad()
def point(model: Grounder, video: Any, sentence: str, fps: float | None) -> Any:
    """Return the `Track` of one video, or a list of them for several."""
    if not isinstance(sentence, str) or not sentence.strip():
        raise UserError("give one sentence, which is not empty")
    if is_path(video) or is_footage(video):
        return _track(model, video, 0, sentence, fps)
    if not isinstance(video, Sequence) and getattr(video, "ndim", None) != 5:
        return _track(model, [video], 0, sentence, fps)  # one image
    return [_track(model, one, position, sentence, fps) for position, one in enumerate(video)]


def _track(model: Grounder, video: Any, position: int, sentence: str, fps: float | None) -> Track:
    config = model.config
    footage = _footage(video, fps, config)
    sentences = model.read([sentence])
    scores = []

    def windows() -> Iterator[heat.Window]:
        for clip in footage.windows():
            grid = model.watch(clip.frames[None].to(sentences.embeddings.device))
            scores.append(float(model.confidence(model.score(grid, *sentences))))
            yield heat.Window(model.locate(grid, *sentences)[0, 0], clip.count, clip.size)

    frames = list(heat.frame_by_frame(windows(), config.num_frames))
    track = Track(
        Point(number / config.fps, *heat.peak(cells, size))
        for number, (cells, size) in enumerate(frames)
    )
    track.video = str(video) if is_path(video) else position
    track.phrase = sentence
    track.scores = [scores[number // config.num_frames] for number in range(len(track))]
    track.heat = [cells for cells, _ in frames]
    track._footage = footage
    return track


def _footage(video: Any, fps: float | None, config: WindowFormat) -> _File | _Frames:
    if is_path(video):
        if fps is not None:
            raise UserError(f"{video}: a file knows its frame rate, so give no fps")
        return _File(Path(video).expanduser(), config)
    if not len(video):
        raise UserError("the video has no frames")
    if fps is None and len(video) > 1:
        raise UserError("frames need their rate, as in fps=30")
    if fps is not None and not 0 < fps < math.inf:
        raise UserError(f"fps must be above 0, but is {fps}")
    return _Frames(video, fps or config.fps, config)
