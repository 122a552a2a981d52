"""Tables of samples, local or on the Hub, as `datasets.Dataset`s with tidy column names."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import files
from .errors import UserError, first_line
from .images import ImageSource
from .weights import looks_like_hub_id

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".json", ".jsonl", ".parquet"})
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_named(name: str, more_splits: Sequence[str] = ()) -> str | None:
    """Return "train", "val", "test" or one of `more_splits`, for any usual spelling of them."""
    return (_SPLITS | {split.lower(): split for split in more_splits}).get(name.strip().lower())


def is_table(source: str) -> bool:
    path = Path(source).expanduser()
    if path.is_dir():
        return (path / "dataset_dict.json").is_file() or (path / "dataset_info.json").is_file()
    return path.suffix.lower() in TABLE_SUFFIXES if path.exists() else looks_like_hub_id(source)


@dataclass(frozen=True)
class Row:
    where: str  # the file and the line or row
    split: str | None
    values: dict[str, Any]  # from a text table, every value is text; an empty cell is None
    image: ImageSource
    name: str  # of the image


@dataclass(frozen=True, eq=False)
class _StoredImage:
    table: Any
    index: int
    where: str

    def read_bytes(self) -> bytes:
        cell = self.table[self.index]["image"]
        return bytes(cell["bytes"]) if cell["bytes"] else files.read_bytes(Path(cell["path"]))

    def __str__(self) -> str:
        return self.where


def read_table(source: str, image_aliases: Sequence[str] = (), more_splits: Sequence[str] = ()) -> Iterator[Row]:
    """Yield the rows of a table that has an `image` column: of paths from the table's folder, or of pictures.

    Without that column, the first of `image_aliases` stands in for it. `more_splits` are a benchmark's own names.
    """
    import datasets

    path = Path(source).expanduser()
    image_columns, known_splits = ["image", *image_aliases], f"{', '.join(['train', 'val', *more_splits])} or test"
    parts = _open(source, image_columns)
    if unknown := [part for part in parts if part and not split_named(part, more_splits)]:
        raise UserError(f"{source}: split `{unknown[0]}` is not {known_splits}")
    for part, (table, lines) in parts.items():
        table = table.rename_columns(dict(zip(table.column_names, _tidy(table.column_names, source), strict=True)))
        column = next((name for name in image_columns if name in table.column_names), None)
        if column is None:
            raise UserError(f"{source}: no `image` column among {', '.join(table.column_names)}")
        if column != "image":
            table = table.rename_column(column, "image")
        stored = isinstance(table.features["image"], datasets.Image)
        if stored:
            table = table.cast_column("image", datasets.Image(decode=False))
        for index, values in enumerate(table):
            where = (
                f"{source}, line {lines[index]}" if lines else f"{source}, {part} row {index + 1}".replace("  ", " ")
            )
            cell, label = values.pop("image"), values.pop("split", None)
            if not cell or not (stored or isinstance(cell, str)):
                raise UserError(f"{where}: `{column}` must name a file")
            if label and not split_named(str(label), more_splits):
                raise UserError(f"{where}: split `{label}` is not {known_splits}")
            split = split_named(str(label or part), more_splits)
            if stored:
                yield Row(where, split, values, _StoredImage(table, index, where), f"{part or 'row'}_{index + 1}")
            else:
                name = cell.strip().replace("\\", "/")
                yield Row(where, split, values, (path if path.is_dir() else path.parent) / name, name)


def read_records(source: str, known_columns: Sequence[str]) -> Iterator[tuple[str, str | None, dict[str, Any]]]:
    """Yield the place, split and cells of each row of a table that has any of `known_columns`. Any cell may be empty.

    Class labels come as their names, and stored pictures and videos undecoded, as their `bytes` and `path`.
    """
    import datasets

    for part, (table, lines) in _open(source, list(known_columns)).items():
        table = table.rename_columns(dict(zip(table.column_names, _tidy(table.column_names, source), strict=True)))
        if not set(known_columns) & set(table.column_names):
            raise UserError(f"{source}: no `{known_columns[0]}` column among {', '.join(table.column_names)}")
        names = {name: kind.names for name, kind in table.features.items() if isinstance(kind, datasets.ClassLabel)}
        rows = (row for batch in table.with_format("arrow").iter(64) for row in batch.to_pylist())
        for index, values in enumerate(rows):
            place = f"line {lines[index]}" if lines else f"{part} row {index + 1}".strip()
            where, split = f"{source}, {place}", str(values.pop("split", None) or part)
            if split and not split_named(split):
                raise UserError(f"{where}: split `{split}` is not train, val or test")
            for name, labels in names.items():
                if name in values:
                    values[name] = None if values[name] in (None, -1) else labels[values[name]]
            yield where, split_named(split), values


def to_number(value: Any, where: str) -> float:
    """Return a cell as a number. A decimal comma is fine, except where it could as well mark thousands."""
    text = str(value).strip()
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise UserError(f"{where}: `{text}` is ambiguous; write {text.replace(',', '.')} or {text.replace(',', '')}")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise UserError(f"{where}: expected a number, found {'nothing' if value is None else f'`{text}`'}") from None


def _open(source: str, image_columns: list[str]) -> dict[str, tuple[Any, list[int]]]:
    """Return each part's `Dataset`, with the file's line for each row where it has lines."""
    import datasets

    datasets.disable_progress_bars()
    path = Path(source).expanduser()
    suffix = path.suffix.lower() if path.is_file() else ""
    try:
        if suffix in (".csv", ".tsv", ".json", ".jsonl"):
            rows, lines = _read_delimited(path, image_columns) if suffix.endswith("sv") else _read_json_rows(path)
            columns = dict.fromkeys(name for row in rows for name in row)
            loaded = datasets.Dataset.from_dict({name: [row.get(name) for row in rows] for name in columns})
            return {"": (loaded, lines)}
        if suffix == ".parquet":
            loaded = datasets.Dataset.from_parquet(str(path))
        else:
            loaded = datasets.load_from_disk(str(path)) if path.is_dir() else datasets.load_dataset(source)
    except UserError:
        raise
    except Exception as error:  # Arrow's, the Hub's and the library's own errors have no common base
        what = "not a readable table" if path.exists() else "not a local path, and the Hub did not give it"
        raise UserError(f"{source}: {what} ({first_line(error)})") from None
    if not isinstance(loaded, datasets.DatasetDict):
        return {"": (loaded, [])}
    return {part: (table, []) for part, table in loaded.items()}


def _read_json_rows(path: Path) -> tuple[list[dict[str, Any]], list[int]]:
    text = files.read_text(path)
    rows, lines = [], []
    if text.lstrip().startswith("["):
        rows = files.read_json(path)
    else:
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                try:
                    rows.append(json.loads(line))
                except json.JSONDecodeError as error:
                    raise UserError(f"{path}, line {number}: not one JSON object per line ({error.msg})") from None
                lines.append(number)
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise UserError(f"{path}: expected JSON objects, one for each row")
    return rows, lines


def _read_delimited(path: Path, image_columns: list[str]) -> tuple[list[dict[str, Any]], list[int]]:
    """The header is the first row with an `image` cell, which also tells the delimiter."""
    text = files.read_text(path)
    csv.field_size_limit(1 << 28)  # one cell may list every point of a picture
    for delimiter in sorted(",;\t|", key=lambda mark: -_header_width(text, mark, image_columns)):
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        header = next((row for row in reader if _is_header(row, image_columns)), None)
        if header is None:
            continue
        named = {index: name for index, name in enumerate(header) if name.strip()}
        _tidy(list(named.values()), str(path))
        rows, lines = [], []
        for row in reader:
            cells = [cell.strip() or None for cell in row] + [None] * len(header)
            if any(cells[len(header) :]):
                raise UserError(f"{path}, line {reader.line_num}: more cells than the header's {len(header)}")
            if any(cells):
                rows.append({name: cells[index] for index, name in named.items()})
                lines.append(reader.line_num)
        if not rows:
            raise UserError(f"{path}: no rows below the header")
        return rows, lines
    raise UserError(f"{path}: no header row with {_any_of(image_columns)}")


def _any_of(columns: list[str]) -> str:
    return "an `image` column" if columns[0] == "image" else f"any of the columns {', '.join(columns)}"


def _header_width(text: str, delimiter: str, image_columns: list[str]) -> int:
    rows = csv.reader(text[:100_000].split("\n")[:50], delimiter=delimiter, skipinitialspace=True)
    return next((len(row) for row in rows if _is_header(row, image_columns)), 0)


def _is_header(row: list[str], image_columns: list[str]) -> bool:
    return any(_tidy_name(cell) in image_columns for cell in row)


def _tidy_name(name: str) -> str:
    return re.sub(r"\W+", "_", name.strip().lower()).strip("_")


def _tidy(names: list[str], source: str) -> list[str]:
    tidy = [_tidy_name(name) or f"column_{index}" for index, name in enumerate(names)]
    if twice := [name for name in tidy if tidy.count(name) > 1]:
        raise UserError(f"{source}: the column `{twice[0]}` appears twice")
    return tidy
