"""CSV and TSV files as people save them, and the numbers in their cells."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from . import files
from .errors import UserError

_DELIMITERS = ",;\t|"
_DECIMAL_COMMA = re.compile(r"-?\d+,(\d{1,2}|\d{4,})|-?(0|\d{4,}),\d+")
_LIKE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")

Columns = dict[str, list[Any]]


def read_delimited(path: Path, column: str) -> Iterator[tuple[str, dict[str, str | None]]]:
    """Yield each row's place and its cells by tidy names, from a file whose header has `column`."""
    return as_rows(path, *read_columns(path, [column]))


def as_rows(path: Path, columns: Columns, lines: list[int]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the place and the cells of each row that `read_columns` has given."""
    for line, *cells in zip(lines, *columns.values(), strict=True):
        yield f"{path}, line {line}", dict(zip(columns, cells, strict=True))


def read_columns(
    path: Path,
    known: Sequence[str],
    advice: str = "",
    may_be_empty: bool = False,
    more_encodings: Sequence[str] = (),
) -> tuple[Columns, list[int]]:
    """Return the text under each tidy column name, with None for empty cells, and each row's line.

    The header is the first row with one of the `known` names, which also tells the delimiter.
    `advice` ends the message if there is none.
    """
    text = files.read_text(path, more_encodings=more_encodings)
    csv.field_size_limit(1 << 28)  # one cell may list every point of an image
    for delimiter in sorted(_DELIMITERS, key=lambda mark: -len(_header(text, mark, known))):
        is_plain = delimiter == "\t" and _has_stray_quotes(text)
        reader = csv.reader(
            io.StringIO(text),
            delimiter=delimiter,
            skipinitialspace=True,
            quoting=csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL,
        )
        header = next((row for row in reader if _is_header(row, known)), None)
        if header is None:
            continue

        columns, lines = _read_below(header, reader, text.split("\n"), path)
        if not lines and not may_be_empty:
            raise UserError(f"{path}: no rows below the header")
        return columns, lines

    wanted = f"{'an' if known[0][0] in 'aeiou' else 'a'} `{known[0]}` column"
    if known[1:]:
        wanted += f", or any of {', '.join(known[1:])}"
    raise UserError(f"{path}: no header row with {wanted}" + (f"; {advice}" if advice else ""))


def _read_below(
    header: list[str], reader: Any, text: list[str], path: Path
) -> tuple[Columns, list[int]]:
    named = [index for index, name in enumerate(header) if name.strip()]
    names = tidy_names([header[index] for index in named], str(path))
    columns: Columns = {name: [] for name in names}
    lines = []

    done = reader.line_num
    for row in reader:
        if any("\n" in cell for cell in row):
            where = f"{path}, line {done + 1}"
            _require_closed_quotes(text[done : reader.line_num], reader.dialect, where)
        done = reader.line_num

        cells = [cell.strip() or None for cell in row] + [None] * (len(header) - len(row))
        if any(cells[len(header) :]):
            raise UserError(f"{path}, line {done}: more cells than the header's {len(header)}")
        if any(cells):
            for index, column in zip(named, columns.values(), strict=True):
                column.append(cells[index])
            lines.append(done)

    _settle_commas(columns, lines, path)
    return columns, lines


def _has_stray_quotes(text: str) -> bool:
    """Most programs write TSV without quoting, so that a quotation mark is part of its cell."""
    unpadded = re.sub(r'" +(?=\t|$)', '"', text, flags=re.MULTILINE)
    rows = csv.reader(io.StringIO(unpadded), delimiter="\t", skipinitialspace=True, strict=True)
    try:
        return any("\n" in cell and "\t" in cell for row in rows for cell in row)
    except csv.Error:
        return True


def _require_closed_quotes(row_lines: list[str], dialect: Any, where: str) -> None:
    """A cell may span lines, but a stray quotation mark must not swallow the rows below it."""
    try:
        list(csv.reader(row_lines, dialect, strict=True))
    except csv.Error:
        raise UserError(f"{where}: a quotation mark opens a cell and does not close it") from None


def to_number(value: Any, where: str) -> float:
    """Return a cell as a number. A decimal comma is fine, unless it could mark thousands."""
    text = str(value).strip()
    if "," in text and _LIKE_THOUSANDS.fullmatch(text):
        ways = f"{text.replace(',', '.')} or {text.replace(',', '')}"
        raise UserError(f"{where}: `{text}` is ambiguous; write {ways}")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        found = "nothing" if value is None else f"`{text}`"
        raise UserError(f"{where}: expected a number, found {found}") from None


def tidy_name(name: str) -> str:
    return re.sub(r"\W+", "_", files.composed(name).strip().lower()).strip("_")


def tidy_names(names: Sequence[str], source: str) -> list[str]:
    tidy = [tidy_name(name) or f"column_{index}" for index, name in enumerate(names)]
    if twice := [name for name in tidy if tidy.count(name) > 1]:
        raise UserError(f"{source}: the column `{twice[0]}` appears twice")
    return tidy


def _settle_commas(columns: Columns, lines: list[int], path: Path) -> None:
    """In a file that has decimal commas, 1,250 is a decimal too, and 1.250 is in doubt."""
    numeric = [column for column in columns.values() if all(map(_is_numeric, column))]
    cells = (cell for column in numeric for cell in column if cell and "," in cell)
    if not any(map(_DECIMAL_COMMA.fullmatch, cells)):
        return

    for column in numeric:
        for index, cell in enumerate(column):
            if not (cell and _LIKE_THOUSANDS.fullmatch(cell)):
                continue
            if "." in cell:
                raise UserError(
                    f"{path}, line {lines[index]}: `{cell}` is ambiguous beside decimal commas; "
                    f"write {cell.replace('.', ',')} or {cell.replace('.', '')}"
                )
            column[index] = cell.replace(",", ".")


def _is_numeric(cell: str | None) -> bool:
    return cell is None or not cell.strip("-0123456789.,")


def read_header(path: Path, known: Sequence[str]) -> list[str]:
    """Return the tidy names of a file's header, or none if no row has one of the `known` names."""
    text = files.read_text(path)
    widest = max((_header(text, mark, known) for mark in _DELIMITERS), key=len)
    return list(map(tidy_name, widest))


def _header(text: str, delimiter: str, known: Sequence[str]) -> list[str]:
    rows = csv.reader(text[:100_000].split("\n")[:50], delimiter=delimiter, skipinitialspace=True)
    return next((row for row in rows if _is_header(row, known)), [])


def _is_header(row: list[str], known: Sequence[str]) -> bool:
    return any(tidy_name(cell) in known for cell in row)
