"""Finding the files and folders below a folder that may be a clip's streams."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from common import files
from common.errors import UserError
from common.images import is_image
from common.video import is_video

from .arrays import ARRAY_SUFFIXES
from .benchmarks import is_clip_folder
from .formats import SIGNAL_SUFFIXES
from .poses import OPENPOSE_FRAME

_MOST_LEVELS = 64
_SUFFIXES = (*SIGNAL_SUFFIXES, *ARRAY_SUFFIXES)
_NOTES = ".csv", ".tsv", ".json"
_CACHED = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}\.npy")  # --cache_dir may lie among the data


@dataclass
class Search:
    """Unlike `files.walk`, this does not list a benchmark's folders of frames."""

    root: Path
    streams: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)  # other files, and images that are no frames
    repeats: list[Path] = field(default_factory=list)  # links to folders read under another name

    def __post_init__(self) -> None:
        self._is_repeat = files.repeat_finder(self.root)
        if self.root.is_dir():
            self._enter(self.root, 0)
        else:
            self.streams.append(self.root)

    def _enter(self, folder: Path, level: int) -> None:
        if level > _MOST_LEVELS:
            raise UserError(
                f"{self.root}: its folders are nested past the limit of {_MOST_LEVELS} levels"
            )
        if is_clip_folder(folder):
            self.streams.append(folder)
            return

        before = len(self.streams)
        images = []
        for path in files.visible(folder):
            if path.is_dir() and self._is_repeat(path):
                self.repeats.append(path)
            elif path.is_dir():
                self._enter(path, level + 1)
            elif is_image(path) or OPENPOSE_FRAME.fullmatch(path.name):
                images.append(path)
            elif not is_video(path) and path.suffix.lower() not in _SUFFIXES:
                self.others.append(path)
            elif not _CACHED.fullmatch(path.name):
                self.streams.append(path)

        # A folder of frames may also hold a list of their times, or a camera's settings.
        found = self.streams[before:]
        only_notes = all(p.parent == folder and p.suffix.lower() in _NOTES for p in found)
        if only_notes and len(images) > 2 * len(found):
            self.streams[before:] = [folder]
            self.others += found
        else:
            self.others += images
