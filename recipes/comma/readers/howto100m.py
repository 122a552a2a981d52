"""HowTo100M: a list of videos, a caption file for each, and optionally CoMMA's list of clips."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from pathlib import Path

from common.delimited import read_delimited
from common.errors import UserError
from common.pickles import read_plain_pickle
from common.split_names import splits_of_cells

from ..library import Splits, Video
from .shared import by_split, expecting

LIST = "howto100m_videos.csv"
CLIPS = "training_clips.pkl"


def read(root: Path, videos: Path | None, captions: Path | None) -> Splits:
    if videos is None:
        videos = root / "videos" if (root / "videos").is_dir() else root
    if captions is None:
        captions = _caption_folder(root)

    listed = _read_list(root / LIST)
    starts: dict[str, list[float]] = {}
    if (root / CLIPS).is_file():
        starts = _read_clips(root / CLIPS)
        listed = {key: listed.get(key, f"{key}.mp4") for key in starts}

    # There are a million names, so they stay plain strings.
    packed = {name for name in os.listdir(videos) if name.endswith(".bcf")}  # noqa: PTH208
    found = []
    for key, name in listed.items():
        file = f"{key}.bcf" if f"{key}.bcf" in packed else name
        video = Video(key, f"{videos}/{file}", f"{captions}/{key}.csv")
        if starts:
            video = video._replace(clips=len(starts[key]), starts=json.dumps(starts[key]))
        found.append(video)
    return by_split(found, splits_of_cells(list(listed.values()), root / LIST))


def _caption_folder(root: Path) -> Path:
    for name in ("howto100m_csv", "captions", "csv"):
        if (root / name).is_dir():
            return root / name
    raise UserError(f"{root}: no `howto100m_csv` folder of captions; name it with --caption_root")


def _read_list(path: Path) -> dict[str, str]:
    """Return each video's file by its id."""
    listed = {}
    for where, row in read_delimited(path, "video_path"):
        name = (row["video_path"] or "").replace("\\", "/")
        if not name:
            raise UserError(f"{where}: video_path is empty")
        key = name.rpartition("/")[2].partition(".")[0]
        listed[key] = name
    return listed


def _read_clips(path: Path) -> dict[str, list[float]]:
    """Return the starts of each video's chosen captions, by its id."""
    starts = defaultdict(list)
    with expecting(path, "tuples from a caption's start to its video's id"):
        for clip in read_plain_pickle(path):
            starts[str(clip[-1])].append(float(clip[0]))
    return starts
