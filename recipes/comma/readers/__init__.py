"""Narrated videos as their owners ship them. The layout is recognised from the files there."""

from __future__ import annotations

from pathlib import Path

from common.errors import UserError
from common.tables import is_table

from ..library import Layout, Splits
from . import activitynet, howto100m, msrvtt, youcook
from .folder import Transcribe, read_folder
from .table import read_rows, read_video_table


def read_dataset(
    source: str,
    video_root: str | None,
    caption_root: str | None,
    skip_bad: bool,
    transcribe: Transcribe | None = None,
) -> Splits:
    """Return the splits, without opening a video. Data that has none is all training data.

    With `transcribe`, a user's folder may have videos without captions.
    """
    path = Path(source).expanduser()
    root = path.parent if path.is_file() else path
    videos = _folder(video_root, "--video_root")

    layout: Layout = "benchmark"
    if _has(path, howto100m.LIST):
        layout = "howto100m"
        splits = howto100m.read(root, videos, _folder(caption_root, "--caption_root"))
    elif _has(path, youcook.LABELS, youcook.QUERIES) or (path / youcook.SEGMENTS).is_file():
        splits = youcook.read(root, videos or root)
    elif _has(path, msrvtt.TEST):
        splits = msrvtt.read(root, videos or root)
    # A `train.json` that is itself given as the data is a user's table.
    elif _has(path, "val_1.json", "train_modified.json") or (path / "train.json").is_file():
        splits = activitynet.read(root, videos or root)
    elif is_table(source):
        layout = "own"
        splits = read_rows(read_video_table(source), videos, skip_bad)
    elif path.is_dir():
        layout = "own"
        splits = read_folder(path, skip_bad, transcribe)
    elif path.exists():
        raise UserError(f"{source}: not a folder or a table")
    else:
        raise UserError(f"{source}: no such file or folder")

    found = {name: split for name, split in splits.items() if split.videos}
    if not found:
        raise UserError(
            f"{source}: no narrated videos found; docs/narration_grounding.md shows the layouts"
        )
    for split in found.values():
        split.layout = layout
    return found


def _has(path: Path, *names: str) -> bool:
    """Return whether `path` is a file of one of these names, or a folder with one."""
    if path.is_file():
        return path.name in names
    return any((path / name).is_file() for name in names)


def _folder(given: str | None, option: str) -> Path | None:
    if given is None:
        return None
    folder = Path(given).expanduser()
    if not folder.is_dir():
        raise UserError(f"{option} {given}: no such folder")
    return folder
