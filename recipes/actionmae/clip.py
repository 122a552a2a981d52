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
    version: str = ""
    length: int = 0
    checksum: int = 0
    joints: int = 0
    faults: tuple[int, ...] = ()  # as `skeletons.FAULTS` names them


@dataclass(frozen=True)
class Clip:
    name: str
    where: str  # for messages
    streams: dict[str, Stream]
    label: str | None = None
    split: str | None = None
    subject: str | None = None  # one subject's clips are held out together


Splits = dict[str, list[Clip]]


@dataclass(frozen=True)
class Collection:
    clips: list[Clip]
    classes: tuple[str, ...]
    framing: Framing = "stretch"
    protocol: str = ""
    notes: list[str] = field(default_factory=list)  # on what was left out
