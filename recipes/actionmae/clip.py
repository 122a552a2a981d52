"""A clip as the readers find it, before anything is decoded."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from .config import Framing


@dataclass(frozen=True)
class Stream:
    """One modality of one clip: a file, or a folder of frames."""

    path: Path
    ending: str = ""  # picks this modality's files in a folder that holds several
    # Set by the check before training:
    content: str = ""  # a digest of its files
    length: int = 0
    size: int = 0  # in bytes
    joints: int = 0
    depth_range: tuple[float, float] | None = None  # of the clip; None gives each frame its own
    faults: dict[str, int] = field(default_factory=dict)  # counts of what was replaced or left out


@dataclass(frozen=True)
class Clip:
    name: str
    where: str  # for messages
    streams: dict[str, Stream]
    label: str | None = None
    split: str | None = None
    subject: str | None = None  # one subject's clips are held out together
    contents: dict[str, str] | None = None  # each readable stream's digest, also of unused ones


Splits = dict[str, list[Clip]]


@dataclass(frozen=True)
class Collection:
    clips: list[Clip]
    classes: tuple[str, ...]
    framing: Framing = "whole"
    protocol: str = ""  # a benchmark's official split
    notes: list[str] = field(default_factory=list)  # on what was left out

    @property
    def suits_paper_augmentation(self) -> bool:
        """Whether no class is known by its colours, or by left and right as UTD-MHAD's are."""
        return self.framing not in ("whole", "utd_mhad")
