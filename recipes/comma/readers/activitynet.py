"""ActivityNet Captions: a JSON file for each split."""

from __future__ import annotations

from pathlib import Path

from common import files

from ..captions import timed
from ..library import Split, Splits, Video
from .shared import Finder, expecting, video_finder

_FILES = {
    "train": ("train.json", "train_modified.json"),
    "val": ("val_1.json",),
    "test": ("val_2.json",),
}


def read(root: Path, videos: Path) -> Splits:
    find = video_finder(videos)
    splits = {}
    for split, names in _FILES.items():
        present = [root / name for name in names if (root / name).is_file()]
        if present:
            splits[split] = Split(_read_file(present[0], find))
    return splits


def _read_file(path: Path, find: Finder) -> list[Video]:
    layout = "ActivityNet Captions' record for each video. If this is a table, give it as --data"
    with expecting(path, layout):
        records = list(files.read_json(path).items())

    videos = []
    for name, record in records:
        where = f"{path}, video {name}"
        with expecting(where, "as many `timestamps` as `sentences`"):
            pairs = zip(record["timestamps"], record["sentences"], strict=True)
            # A span that runs backwards is turned round: users cannot mend a benchmark.
            captions = [
                timed(max(0, min(times)), max(times), text, where)
                for times, text in pairs
                if text.strip()
            ]
        if captions:
            videos.append(Video.of(name, find(name), captions))
    return videos
