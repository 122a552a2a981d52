"""A row for each sentence: `video`, `text`, and optionally `start, end` and a box at a `time`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from common.errors import UserError
from common.samples import check_all
from common.tables import Row, read_table

from ..captions import WHOLE, Caption, seconds, timed
from ..library import Segment, Split, Splits, Video, rival_of

_TEXT_COLUMNS = ("text", "sentence", "caption", "phrase")
_CORNERS = ("x1", "y1", "x2", "y2")


class _Mark(NamedTuple):
    time: float
    box: list[float]


def read_video_table(source: str) -> list[Row]:
    """Return a table's rows, with each one's video as its `image`."""
    return list(read_table(source, ("video_path", "file_name", "path"), image_column="video"))


def read_rows(rows: Sequence[Row], video_root: Path | None, skip_bad: bool) -> Splits:
    # The rows of one video are joined, and so are those of one caption.
    grouped: dict[tuple[str, str, Path], dict[Caption, list[_Mark]]] = defaultdict(dict)
    for row, caption, mark in check_all(rows, _parse, skip_bad):
        if not isinstance(row.image, Path):
            raise UserError(f"{row.where}: `video` must name a file")
        path = video_root / row.name if video_root else row.image
        marks = grouped[row.split or "train", row.name, path].setdefault(caption, [])
        if mark is not None:
            marks.append(mark)

    splits: Splits = defaultdict(Split)
    for (split, name, path), captions in grouped.items():
        splits[split].videos.append(Video.of(name, path, captions))
        for caption, marks in captions.items():
            if marks:
                rival = rival_of(caption, list(captions))
                times = [mark.time for mark in marks]
                boxes = [mark.box for mark in marks]
                splits[split].segments.append(Segment(name, path, caption, rival, times, boxes))
    return splits


def _parse(row: Row) -> tuple[Row, Caption, _Mark | None]:
    cells = row.values
    text = next((cells[name] for name in _TEXT_COLUMNS if name in cells), None)
    if text is None:
        raise UserError(f"{row.where}: no sentence in a `text` column")
    end = WHOLE if cells.get("end") is None else cells["end"]
    caption = timed(cells.get("start") or 0, end, text, row.where)
    if all(cells.get(name) is None for name in _CORNERS):
        return row, caption, None

    time = seconds(cells.get("time"), f"{row.where}, time")
    x1, y1, x2, y2 = map(row.number, _CORNERS)
    if not (x1 < x2 and y1 < y2 and caption.start <= time <= caption.end):
        raise UserError(
            f"{row.where}: a box needs an area, and a time between the row's start and end"
        )
    return row, caption, _Mark(time, [x1, y1, x2, y2])
