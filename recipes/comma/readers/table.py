"""A row for each sentence: `video`, `text`, and optionally `start, end` and a box at a `time`."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from common.annotations.columns import box_columns, parse_box
from common.annotations.record import BoxFormat, ordered
from common.errors import UserError
from common.samples import check_all
from common.tables import Row, read_table

from ..captions import TEXT_COLUMNS, Caption, seconds, time_columns, timed_row
from ..library import Segment, Split, Splits, Video, rival_of


class _Mark(NamedTuple):
    time: float
    box: list[float]


def read_video_table(source: str) -> list[Row]:
    """Return a table's rows, with each one's video as its `image`."""
    return list(read_table(source, ("video_path", "file_name", "path"), image_column="video"))


def read_rows(rows: Sequence[Row], video_root: Path | None, skip_bad: bool) -> Splits:
    if not rows:
        return {}
    columns, source = rows[0].values, rows[0].where.rpartition(", ")[0]
    box = box_columns(columns.keys() - {"box", "bbox"}, None, source)
    unclear = columns.keys() & {"box", "bbox"}
    if unclear and not box:
        name = min(unclear)
        raise UserError(
            f"{source}: nothing says what the four numbers of `{name}` mean; "
            f"give --columns box_xyxy={name}, or box_xywh={name}"
        )
    parse = functools.partial(_parse, time_columns(columns, source), box or ((), "xyxy"))

    # The rows of one video are joined, and so are those of one caption.
    grouped: dict[tuple[str, str, Path], dict[Caption, list[_Mark]]] = defaultdict(dict)
    for row, caption, mark in check_all(rows, parse, skip_bad):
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


def _parse(
    times: tuple[str | None, str | None], boxes: tuple[tuple[str, ...], BoxFormat], row: Row
) -> tuple[Row, Caption, _Mark | None]:
    cells = row.values
    text = next((cells[name] for name in TEXT_COLUMNS if name in cells), None)
    if text is None:
        raise UserError(f"{row.where}: no sentence in a `text` column")
    start, end = (name if name and cells[name] is not None else None for name in times)
    caption = timed_row(cells, start, end, text, row.where)

    columns, box_format = boxes
    if all(cells[name] is None for name in columns):
        return row, caption, None

    time = seconds(cells.get("time"), f"{row.where}, time")
    numbers = list(map(row.number, columns)) if columns[1:] else cells[columns[0]]
    x1, y1, x2, y2 = ordered(parse_box(numbers, box_format, row.where))
    if not (x1 < x2 and y1 < y2 and caption.start <= time <= caption.end):
        raise UserError(
            f"{row.where}: a box needs an area, and a time between the row's start and end"
        )
    return row, caption, _Mark(time, [x1, y1, x2, y2])
