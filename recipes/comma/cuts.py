"""The videos to predict on, cut into consecutive windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from common import files
from common.cache import stamp
from common.errors import UserError
from common.inspecting import inspect_all
from common.samples import digest, usable
from common.tables import is_table
from common.video import is_video

from . import clips
from .contract import WindowFormat
from .readers import read_video_table
from .retrieval import Stretch, Windows

_MOST_HOURS = 100  # of one video; a damaged header can claim years


class VideoScores(NamedTuple):
    video: int  # its place in `Cuts.videos`
    windows: np.ndarray  # [W], the numbers within the video of those that could be read
    logits: Tensor  # [W, phrases]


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
        video = self.video_of(index)
        return self.window(video, index - self.first(video))

    def video_of(self, index: int) -> int:
        return int(np.searchsorted(self._ends, index, "right")) - 1

    def first(self, video: int) -> int:
        """Return the index of a video's first window."""
        return int(self._ends[video])

    def count(self, video: int) -> int:
        return self.first(video + 1) - self.first(video)

    def window(self, video: int, number: int) -> Stretch:
        name, path, length = self.videos[video]
        start = number * self.config.num_frames / self.config.fps
        return Stretch(name, path, start, min(start + self.config.seconds, length))

    def windows(self) -> Windows:
        """Return the dataset of whole frames, so that nothing at their sides is missed."""
        versions = digest(f"{name} {stamp([path])}" for name, path, _ in self.videos)
        return Windows(self, self.config, 1, "squash", versions, decoder=clips.Decoder())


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
