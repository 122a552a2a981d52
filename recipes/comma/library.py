"""What a dataset is made of: narrated videos, and segments with boxes for the pointing game."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from common.errors import UserError
from common.samples import digest

from .captions import Caption, read_captions

Layout = Literal["own", "benchmark", "howto100m"]


class Video(NamedTuple):
    name: str
    path: str
    caption_file: str = ""  # read whenever it is needed
    listed: str = ""  # or the captions themselves, as JSON
    clips: int = 0  # how many captions an epoch visits; 0 until they are counted
    starts: str = ""  # as JSON, the starts of those captions, if they are not all
    checksum: str = ""  # of a caption file that has been read

    @classmethod
    def of(cls, name: str, path: Path, captions: Iterable[Caption]) -> Video:
        ordered = sorted(captions, key=lambda caption: caption.start)
        return cls(name, str(path), listed=json.dumps(ordered), clips=len(ordered))

    def captions(self) -> list[Caption]:
        if self.listed:
            return [Caption(*row) for row in json.loads(self.listed)]
        return read_captions(Path(self.caption_file), Path(self.path))

    def counted(self) -> Video:
        if self.clips:
            return self
        captions = self.captions()
        return self._replace(clips=len(captions), checksum=digest([json.dumps(captions)]))

    def row(self, captions: Sequence[Caption], clip: int) -> int:
        """Return which of the captions is this video's clip number `clip`."""
        if not self.starts:
            if clip >= len(captions):
                raise UserError(f"{self.caption_file}: it has lost captions since the run began")
            return clip

        start = json.loads(self.starts)[clip]
        for row, caption in enumerate(captions):
            if abs(caption.start - start) < 1e-3:
                return row
        raise UserError(
            f"{self.caption_file}: no caption starts at {start:g} s, as the list of clips says"
        )


class Library:
    """Videos in Arrow's buffers, which loader workers share. Each would copy a list of objects."""

    def __init__(self, videos: Sequence[Video]) -> None:
        self._columns = []
        for name, column in zip(Video._fields, zip(*videos, strict=True), strict=True):
            if name == "clips":
                self._columns.append(pa.array(column, pa.int64()))
            else:
                self._columns.append(pa.array(map(_bytes, column), pa.large_binary()))

        self._ends = np.cumsum([video.clips for video in videos])
        self.clips = int(self._ends[-1])
        self.fingerprint = digest(f"{v.name} {v.listed} {v.starts} {v.checksum}" for v in videos)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> Video:
        cells = (column[index].as_py() for column in self._columns)
        return Video._make(
            cell.decode(errors="surrogatepass") if isinstance(cell, bytes) else cell
            for cell in cells
        )

    def __iter__(self) -> Iterator[Video]:
        return map(self.__getitem__, range(len(self)))

    def clip(self, index: int) -> tuple[Video, int]:
        """Return the video of the library's clip number `index`, and the clip's number in it."""
        number = int(np.searchsorted(self._ends, index, "right"))
        clips_before = int(self._ends[number - 1]) if number else 0
        return self[number], index - clips_before


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")  # a file's name need not be valid Unicode


@dataclass(frozen=True)
class Segment:
    """A stretch of video, a sentence, and boxes around what it describes."""

    name: str  # of the video
    path: Path
    caption: Caption
    rival: str | None  # the video's nearest sentence about something else
    times: list[float]
    boxes: list[list[float]]  # x1, y1, x2, y2 at each time, edges included
    # YouCook2-Interactions has one frame a second, and boxes on frames of at most 640x360.
    interactions: bool = False


@dataclass
class Split:
    videos: list[Video] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    layout: Layout = "own"

    def only(self, videos: Sequence[Video]) -> Split:
        """Return the split with just these of its videos, and without the others' segments."""
        gone = {video.name for video in self.videos} - {video.name for video in videos}
        segments = [segment for segment in self.segments if segment.name not in gone]
        return Split(list(videos), segments, self.layout)


Splits = dict[str, Split]


def rival_of(caption: Caption, captions: Sequence[Caption]) -> str | None:
    others = [other for other in captions if other.text != caption.text]
    if not others:
        return None
    return min(others, key=lambda other: abs(other.start - caption.start)).text
