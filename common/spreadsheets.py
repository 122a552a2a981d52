"""Rows of results as CSV files that a spreadsheet opens rightly."""

from __future__ import annotations

import csv
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from . import files

Row = Mapping[str, Any]
_FORMULA_MARKS = ("=", "+", "-", "@", "\t", "\r")
_PARTS = {"box": ("x1", "y1", "x2", "y2"), "point": ("x", "y")}


def flat(row: Row) -> dict[str, Any]:
    """Return a cell for each value. Lists of any length, such as points, have no place in a row."""
    cells: dict[str, Any] = {}
    for name, value in row.items():
        parts = _PARTS.get(name.rpartition("_")[2], ())
        if isinstance(value, Mapping):
            cells |= {f"{name}_{key}": cell for key, cell in flat(value).items()}
        elif not isinstance(value, list | tuple):
            cells[name] = value
        elif parts and len(value) == len(parts):
            cells |= {f"{name}_{part}": cell for part, cell in zip(parts, value, strict=True)}
        elif value and all(isinstance(word, str) for word in value):
            cells[name] = "; ".join(value)
    return cells


def write_csv(path: Path, rows: Callable[[], Iterable[Row]], if_empty: str = "image") -> None:
    """Write the rows that `rows()` yields. It is called twice, so that they need not be held.

    `if_empty` is the one column of a table without rows, as programs refuse a file with none.
    """
    columns = {name: None for row in rows() for name in flat(row)} or {if_empty: None}
    with (
        files.atomic(path) as draft,
        # Excel takes a file without the byte order mark for the local code page.
        draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_cell, columns))
        for cells in map(flat, rows()):
            writer.writerow(_cell(cells.get(name)) for name in columns)


def _cell(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_MARKS):
        return f"'{value}"
    return value
