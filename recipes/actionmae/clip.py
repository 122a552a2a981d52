"""A clip as the readers find it, before anything is decoded."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from .config import Framing

NONE = "none"  # the label of stillness, and of the stretches between a recording's actions


@dataclass(frozen=True)
class Stream:
    """One modality of one clip: a file, or a folder of frames."""

    path: Path
    ending: str = ""  # picks this modality's files in a folder that holds several
    # Set by the check before training:
    content: str = ""  # a digest of its files
    length: int = 0
    size: int = 0  # in bytes
    rate: float = 0.0  # frames a second; 0 if unknown
    in_parts: bool = False  # a long signal that is never read whole
    first: int = 0  # the frame of the file at which a clip that is cut out of it begins
    whole_length: int = 0  # of the file, once a clip has been cut out of it
    depth_range: tuple[float, float] | None = None  # of the clip; None gives each frame its own
    faults: dict[str, int] = field(default_factory=dict)  # counts of what was replaced or left out


@dataclass(frozen=True)
class Span:
    """A stretch of a recording, from `start` up to but without `end`."""

    start: float
    end: float  # may be infinite
    in_seconds: bool  # or else in frames of the clip's first sensor


@dataclass(frozen=True)
class Clip:
    name: str
    where: str  # for messages
    streams: dict[str, Stream]
    label: str | None = None
    split: str | None = None
    subject: str | None = None  # one subject's clips are held out together
    contents: dict[str, str] | None = None  # each readable stream's digest, also of unused ones
    span: Span | None = None
    recording: str | None = None  # the clips that are cut out of one are held out together

    @property
    def group(self) -> str:
        """What is held out together."""
        return self.subject or self.recording or self.name


Splits = dict[str, list[Clip]]


@dataclass(frozen=True)
class Collection:
    clips: list[Clip]
    classes: tuple[str, ...]
    framing: Framing = "whole"
    protocol: str = ""  # a benchmark's official split
    notes: list[str] = field(default_factory=list)  # on what was left out
    is_official: bool = True  # whether `protocol`, if there is one, is a benchmark's own

    @property
    def suits_paper_augmentation(self) -> bool:
        """Whether no class is known by its colours, or by left and right as UTD-MHAD's are."""
        return self.framing not in ("whole", "utd_mhad")

    @property
    def is_paper_benchmark(self) -> bool:
        return self.framing in ("ntu", "nw_ucla", "uwa3d")
