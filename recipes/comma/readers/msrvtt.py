"""MSR-VTT's test list, whose sentences each describe a whole video."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from common.delimited import read_delimited

from ..captions import WHOLE, timed
from ..library import Split, Splits, Video
from .shared import video_finder

TEST = "msrvtt_test.csv"


def read(root: Path, videos: Path) -> Splits:
    find = video_finder(videos)
    captions = defaultdict(list)
    for where, row in read_delimited(root / TEST, "video_id"):
        captions[str(row["video_id"])].append(timed(0, WHOLE, row.get("sentence"), where))
    return {"test": Split([Video.of(name, find(name), found) for name, found in captions.items()])}
