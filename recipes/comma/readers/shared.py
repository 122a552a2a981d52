"""What the readers of several layouts need."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from common import files
from common.errors import UserError
from common.video import is_video

from ..library import Split, Splits, Video

Finder = Callable[[str], Path]

_PREFERRED = (".mp4", ".mkv", ".webm")


def video_finder(root: Path) -> Finder:
    """Return a function from a video's id to its file, in any format and folder below `root`."""

    def preference(path: Path) -> int:
        suffix = path.suffix.lower()
        return _PREFERRED.index(suffix) if suffix in _PREFERRED else len(_PREFERRED)

    worst_first = sorted(filter(is_video, files.walk(root)), key=preference, reverse=True)
    by_id = {path.stem: path for path in worst_first}

    def find(name: str) -> Path:
        return by_id.get(name) or by_id.get(name.removeprefix("v_")) or root / f"{name}.mp4"

    return find


@contextmanager
def expecting(where: object, what: str) -> Iterator[None]:
    """Turn whatever a file of the wrong structure raises into one message."""
    try:
        yield
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError):
        raise UserError(f"{where}: expected {what}") from None


def by_split(videos: Sequence[Video], names: Sequence[str | None]) -> Splits:
    splits: Splits = defaultdict(Split)
    for video, name in zip(videos, names, strict=True):
        splits[name or "train"].videos.append(video)
    return splits
