"""A sensor's log: columns of numbers in a text file or an array, perhaps with a time column."""

from __future__ import annotations

import csv
import re
from array import array
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import files
from common.delimited import tidy_name, tidy_names
from common.errors import UserError

from .skeletons import MOST_TEXT_BYTES

LOG_SUFFIXES = (".csv", ".tsv")
_TIME = re.compile(r"t|ts|t_[mun]?s|(.+_)?(time(stamp)?|datetime|seconds|millis|elapsed)(_.+)?")
_UNITS = {
    1e-9: r"_(ns|nanos?\w*)$",
    1e-6: r"_([uµμ]s|micros?\w*)$",
    1e-3: r"(_ms|millis\w*)$",
    1.0: r"(_s|_secs?|seconds\w*)$",
}
# These are no measurements, and a label among the channels would give the answer away.
_BOOKKEEPING = re.compile(
    r"(label|class|action|activity|subject|user|index|frame|sample|packet|unnamed)(_?(id|0))?|id"
)
_MOST_HEAD_LINES = 50
_MOST_STRETCH = 100  # of the even grid over the rows, which a wrong time could make endless


class Log(NamedTuple):
    values: np.ndarray  # [T, C]
    names: tuple[str, ...] = ()  # empty without a header
    times: np.ndarray | None = None  # [T], in seconds from the first row
    unused: tuple[str, ...] = ()  # columns that are no channels


def read_log(path: Path) -> Log:
    lines = files.read_text(path, MOST_TEXT_BYTES).split("\n")
    delimiter = _delimiter(lines)
    reader = csv.reader(map(str.strip, lines) if delimiter == " " else lines, **_format(delimiter))
    try:
        rows = ((reader.line_num, row) for row in reader if _has_content(row))

        above = []
        for line, first in islice(rows, _MOST_HEAD_LINES):  # noqa: B007
            if _is_numeric(first):
                break
            above.append(first)
        else:
            raise UserError(f"{path}: holds no rows of numbers")
        header = _header(above, len(first))
        names, clock, channels = _roles(header, first, path)

        values, times, places = array("f"), array("d"), array("q")
        for place, row in chain([(line, first)], rows):
            where = f"{path}, line {place}"
            if len(row) <= max(channels) or any(cell.strip() for cell in row[len(names) :]):
                raise UserError(f"{where}: has {len(row)} cells, but the file has {len(names)}")
            values.extend(_number(row[column], where, names[column]) for column in channels)
            if clock is not None:
                times.append(_time(row[clock] if clock < len(row) else "", where))
                places.append(place)
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: not a row of a CSV ({error})") from None

    table = np.asarray(values).reshape(-1, len(channels))
    seconds = None
    if clock is not None:
        seconds = in_seconds(np.asarray(times), names[clock], f"{path}, line", places)
    if not header:
        return Log(table, (), seconds)
    unused = [name for column, name in enumerate(names) if column not in (clock, *channels)]
    return Log(table, tuple(names[column] for column in channels), seconds, tuple(unused))


def head(path: Path) -> list[list[str]]:
    """Return the cells of a file's first lines, or none if it cannot be read."""
    with suppress(UserError, csv.Error):
        lines = files.read_text(path, MOST_TEXT_BYTES).split("\n", 200)[:200]
        rows = csv.reader(map(str.strip, lines), **_format(_delimiter(lines)))
        return [row for row in rows if _has_content(row)]
    return []


def is_log(rows: Sequence[list[str]]) -> bool:
    """Whether a file's `head` holds measurements, unlike a table that names files."""
    if not rows:
        return False
    names_files = any(re.search(r"\.[A-Za-z]\w+$|/[A-Za-z]", cell) for cell in rows[-1])
    return _is_numeric(rows[-1]) and not names_files


def is_clock(column: np.ndarray) -> bool:
    """Whether a column without a name holds times: they rise, but for a few faults."""
    return len(column) >= 8 and bool((np.diff(column) > 0).mean() > 0.95)


def in_seconds(times: np.ndarray, name: str, where: str, places: Sequence[int]) -> np.ndarray:
    """Return times from the first. The column's name tells the unit, or else their size does."""
    steps = np.diff(times)
    if not (steps >= 0).all():
        index = int(np.argmin(steps >= 0)) + 1
        raise UserError(
            f"{where} {places[index]}: the time runs backwards, "
            f"from {times[index - 1]:.15g} to {times[index]:.15g}"
        )

    unit = next((unit for unit, ending in _UNITS.items() if re.search(ending, name)), None)
    if unit is None:
        step = float(np.median(steps[steps > 0])) if steps.any() else 0.0
        # No sensor of actions reads as seldom as every two seconds.
        unit = 1e-3 ** sum(step >= least for least in (2, 2e3, 2e6))
        since_1970 = (unit for unit in _UNITS if 1e9 < times[0] * unit < 3e9)
        unit = next(since_1970, unit) if times[0] > 1e12 else unit
    return np.asarray((times - times[0]) * unit)


def on_even_grid(log: Log, path: Path) -> tuple[np.ndarray, float]:
    """Return the values at evenly spaced times, and their rate. It is 0 without times."""
    times = log.times
    if times is None or len(times) < 2:
        return log.values, 0.0
    if not times[-1]:
        raise UserError(f"{path}: the time is the same in all {len(times)} rows")

    # Rows that arrive in packets share a time, and lie between it and the next one.
    distinct, firsts = np.unique(times, return_index=True)
    step = float(np.median(np.diff(distinct) / np.diff(firsts)))
    overhang = (len(times) - 1 - firsts[-1]) * step
    rows = np.arange(len(times))
    times = np.interp(rows, [*firsts, len(times)], [*distinct, distinct[-1] + overhang + step])

    count = round(times[-1] / step) + 1
    if count > _MOST_STRETCH * len(times):
        raise UserError(
            f"{path}: the time jumps by {np.diff(times).max():g} s, "
            f"while its usual step is {step:g} s"
        )
    grid = np.linspace(0, times[-1], count)
    columns = [np.interp(grid, times, column) for column in log.values.T]
    return np.stack(columns, 1).astype(np.float32), (count - 1) / times[-1]


def _header(above: list[list[str]], width: int) -> list[str]:
    """Loggers write notes above the header, and units below it."""
    wide = [row for row in above if len(row) >= width - 1] or above
    with_time = [row for row in wide if any(_TIME.fullmatch(tidy_name(cell)) for cell in row)]
    named = [row for row in wide if len(set(map(tidy_name, row))) == len(row)]
    return (with_time[:1] or named[-1:] or wide[-1:] or [[]])[0]


def _roles(
    header: list[str], first: list[str], path: Path
) -> tuple[list[str], int | None, list[int]]:
    """Return the columns' names, the time's column, and the channels' columns."""
    if not header:
        header = [str(column + 1) if cell.strip() else "" for column, cell in enumerate(first)]
    names = tidy_names(header, str(path))
    if any(cell.strip() for cell in first[len(names) :]):
        raise UserError(f"{path}: its rows have {len(first)} cells, and its header {len(names)}")

    clocks = [column for column, name in enumerate(names) if _TIME.fullmatch(name)]
    channels = [
        column
        for column, cell in enumerate(first[: len(names)])
        if header[column].strip()
        and column not in clocks
        and not _BOOKKEEPING.fullmatch(names[column])
        and (_is_missing(cell) or is_number(cell))
    ]
    if not channels:
        raise UserError(f"{path}: has no column of measurements among {', '.join(names)}")
    return names, next(iter(clocks), None), channels


def _delimiter(lines: Sequence[str]) -> str:
    """A comma may be a decimal one, so it counts only where there is no other mark."""
    body = [line for line in lines[:200] if line.strip()][-1:]
    return next((mark for mark in ";\t|," if mark in "".join(body)), " ")


def _format(delimiter: str) -> dict[str, Any]:
    return {"delimiter": delimiter, "skipinitialspace": True}


def _has_content(row: list[str]) -> bool:
    return any(cell.strip() for cell in row)


def _is_numeric(row: list[str]) -> bool:
    cells = [cell for cell in row if not _is_missing(cell)]
    return 2 * sum(map(is_number, cells)) >= max(1, len(cells))


def _is_missing(cell: str) -> bool:
    return cell.strip().lower() in ("", "na", "n/a", "#n/a", "null", "none")


def is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def _number(cell: str, where: str, name: str) -> float:
    if _is_missing(cell):
        return np.nan
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        raise UserError(f"{where}, column {name}: expected a number, found `{cell[:40]}`") from None


def _time(cell: str, where: str) -> float:
    """Return a number, or the seconds of a date or a time of day."""
    cell = cell.strip()
    if is_number(cell) and np.isfinite(_number(cell, where, "")):
        return _number(cell, where, "")
    try:
        moment = datetime.fromisoformat(cell if "-" in cell[:5] else f"2020-01-01 {cell}")
    except ValueError:
        raise UserError(f"{where}: expected a time, found `{cell[:40]}`") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
