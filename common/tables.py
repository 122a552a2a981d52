"""The one reader of tables of samples, local or on the Hub. It goes through `datasets`, and tidies column names."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from . import files
from .delimited import Columns, read_columns, tidy_name, tidy_names, to_number
from .errors import UserError, first_line
from .images import ImageSource, is_image
from .samples import refuse
from .split_names import split_column, split_named, splits_of_cells, splits_of_paths
from .weights import looks_like_hub_id

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".json", ".jsonl", ".parquet"})
_LABELS = (
    "label",
    "class",
    "category",
    "action",
    "phrase",
    "text",
    "caption",
    "sentence",
)  # may say train

_their_names: dict[str, str] = {}  # a column's name in the recipe -> its name in the user's table
_unsplit: list[bool] = []


@contextmanager
def mapping_columns(pairs: Sequence[str]) -> Iterator[None]:
    """Apply `--columns OURS=THEIRS ...` to every table that is read meanwhile."""
    try:
        for pair in pairs:
            ours, _, theirs = map(tidy_name, pair.partition("="))
            if not (ours and theirs):
                raise UserError(
                    f"--columns {pair}: expected NAME=YOUR_COLUMN, such as image=file_name"
                )
            _their_names[ours] = theirs
        yield
    finally:
        _their_names.clear()


@contextmanager
def without_splits() -> Iterator[None]:
    """Read no splits meanwhile: inputs to predict on have none, whatever their folders and columns are named."""
    _unsplit.append(True)
    try:
        yield
    finally:
        _unsplit.pop()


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

    def number(self, column: str) -> float:
        """Return a cell as a number, which may have a decimal comma."""
        return to_number(self.values.get(column), f"{self.where}, column {column}")


@dataclass(frozen=True, eq=False)
class _StoredImage:
    table: Any
    column: str
    index: int
    where: str

    def read_bytes(self) -> bytes:
        cell = self.table[self.index][self.column][0].as_py()
        return bytes(cell["bytes"]) if cell["bytes"] else files.read_bytes(Path(cell["path"]))

    def __str__(self) -> str:
        return self.where


def read_table(
    source: str,
    image_aliases: Sequence[str] = (),
    more_splits: Sequence[str] = (),
    image_column: str = "image",
) -> Iterator[Row]:
    """Yield the rows of a table that has an `image` column: of paths from the table's folder, or of pictures.

    Without that column, the first of `image_aliases` stands in for it. `more_splits` are a benchmark's own names.
    `image_column` is for tables of other files, such as videos. A plain folder is the table of its pictures, with the
    names of their folders as `label`.
    """
    path, known = Path(source).expanduser(), [image_column, *image_aliases]
    folder = path if path.is_dir() else path.parent
    if path.is_dir() and not is_table(source):
        yield from _folder_rows(path)
        return
    for where, split, values, table, part, index in _records(source, known, more_splits):
        column = next(name for name in known if name in values)
        cell = values.pop(column)
        values = {
            name: _plain(value) if isinstance(value, str) else value
            for name, value in values.items()
        }
        if isinstance(cell, dict) and (cell.get("bytes") or cell.get("path")):
            yield Row(
                where,
                split,
                values,
                _StoredImage(table, column, index, where),
                f"{part or 'row'}_{index + 1}",
            )
        elif cell and isinstance(cell, str):
            name = cell.strip().replace("\\", "/")
            yield Row(where, split, values, files.spelled(folder / name), name)
        else:
            refuse(UserError(f"{where}: `{column}` must name a file"))


def read_records(
    source: str, known_columns: Sequence[str]
) -> Iterator[tuple[str, str | None, dict[str, Any]]]:
    """Yield the place, split and cells of each row of a table that has any of `known_columns`. Any cell may be empty.

    Class labels come as their names, and stored pictures and videos undecoded, as their `bytes` and `path`.
    """
    return (record[:3] for record in _records(source, known_columns, ()))


class _Record(NamedTuple):
    where: str
    split: str | None
    values: dict[str, Any]
    table: Any
    part: str
    number: int


def _records(source: str, known: Sequence[str], more_splits: Sequence[str]) -> Iterator[_Record]:
    import datasets

    splits = f"{', '.join(['train', 'val', *more_splits])} or test"
    parts = _open(source, [*known, *_their_names.values()])
    if not _unsplit and (
        unknown := [part for part in parts if part and not split_named(part, more_splits)]
    ):
        raise UserError(f"{source}: split `{unknown[0]}` is not {splits}")
    for part, (table, lines) in parts.items():
        table = _renamed(table, source).with_format("arrow")
        if not set(known) & set(table.column_names):
            listed = ", ".join(table.column_names)
            raise UserError(f"{source}: no `{known[0]}` column among {listed}; {_hint(known[0])}")
        classes = {
            name: kind.names
            for name, kind in table.features.items()
            if isinstance(kind, datasets.ClassLabel)
        }
        marks = (
            [""] * len(table)
            if _unsplit
            else _split_marks(table, part, classes, known, source, more_splits)
        )
        unmarked_is_unclear = "train" in {split_named(mark, more_splits) for mark in set(marks)}
        for index, values in enumerate(
            row for batch in table.iter(256) for row in batch.to_pylist()
        ):
            where = f"{source}, " + (
                f"line {lines[index]}" if lines else f"{part} row {index + 1}".strip()
            )
            for name, labels in classes.items():
                values[name] = None if values[name] in (None, -1) else labels[values[name]]
            values.pop("split", None)
            if marks[index] and not split_named(marks[index], more_splits):
                refuse(UserError(f"{where}: split `{marks[index]}` is not {splits}"))
            elif not marks[index] and unmarked_is_unclear:
                refuse(
                    UserError(
                        f"{where}: the split is empty, while other rows say train; write {splits}"
                    )
                )
            else:
                yield _Record(
                    where, split_named(marks[index], more_splits), values, table, part, index
                )


def _split_marks(
    table: Any,
    part: str,
    classes: dict[str, list[str]],
    known: Sequence[str],
    source: str,
    more_splits: Sequence[str],
) -> list[str]:
    """Return what names each row's split, or "": a column, the table's part, or else a folder in the row's path."""
    import pyarrow

    columns = {}
    for name, kind in zip(table.column_names, table.data.schema.types, strict=True):
        if not pyarrow.types.is_nested(kind) and not pyarrow.types.is_binary(kind):
            cells = table.select_columns(name)[:].column(0).to_pylist()
            columns[name] = (
                [None if c in (None, -1) else classes[name][c] for c in cells]
                if name in classes
                else cells
            )

    column = "split" if "split" in columns else None
    if column is None and not part:  # the parts of a Hub dataset outrank what its columns recall
        others = {name: cells for name, cells in columns.items() if name not in (*known, *_LABELS)}
        column = split_column(others, source, more_splits)
    if column is not None:
        return [str(cell or part) for cell in columns[column]]

    named = part or any(
        split_named(word, more_splits) for word in re.findall("[A-Za-z]+", Path(source).stem)
    )
    paths = [columns[name] for name in known if name in columns]
    if named or not paths:
        return [part] * len(table)
    files_named = [next(filter(None, cells), None) for cells in zip(*paths, strict=True)]
    return [split or "" for split in splits_of_cells(files_named, source)]


def _hint(name: str) -> str:
    return f"if yours has another name, give --columns {name}=YOUR_COLUMN"


def _renamed(table: Any, source: str) -> Any:
    names = tidy_names(table.column_names, source)
    for ours, theirs in _their_names.items():
        if theirs not in names and ours not in names:
            raise UserError(
                f"{source}: --columns names `{theirs}`, which is not among {', '.join(names)}"
            )
    taken = {theirs: ours for ours, theirs in _their_names.items() if theirs in names}
    names = [
        taken.get(name) or (f"unused_{name}" if name in taken.values() else name) for name in names
    ]
    return table.rename_columns(dict(zip(table.column_names, names, strict=True)))


def _plain(text: str) -> str:
    """Spell text one way, so that labels that look alike are equal."""
    return text if text.isascii() else unicodedata.normalize("NFC", text).replace("\xa0", " ")


def _open(source: str, known: Sequence[str]) -> dict[str, tuple[Any, list[int]]]:
    """Return each part's `Dataset`, with the file's line for each row where it has lines."""
    import datasets

    datasets.disable_progress_bars()
    path = Path(source).expanduser()
    suffix = path.suffix.lower() if path.is_file() else ""
    try:
        if suffix in (".csv", ".tsv", ".json", ".jsonl"):
            columns, lines = (
                read_columns(path, known) if suffix.endswith("sv") else _read_json_columns(path)
            )
            return {"": (datasets.Dataset.from_dict(columns), lines)}
        if suffix == ".parquet":
            loaded = datasets.Dataset.from_parquet(str(path))
        elif path.is_dir():
            loaded = datasets.load_from_disk(str(path))
        elif is_table(source):
            loaded = datasets.load_dataset(source)
        else:
            raise UserError(
                f"{source}: {'not a table or a folder' if path.exists() else 'no such file or folder'}"
            )
    except UserError as error:
        raise UserError(
            f"{error}; {_hint(known[0])}" if "no header row" in str(error) else str(error)
        ) from None
    except (
        Exception
    ) as error:  # Arrow's, the Hub's and the library's own errors have no common base
        what = (
            "not a readable table"
            if path.exists()
            else "not a local path, and the Hub did not give it"
        )
        raise UserError(f"{source}: {what} ({first_line(error)})") from None
    if not isinstance(loaded, datasets.DatasetDict):
        return {"": (loaded, [])}
    return {part: (table, []) for part, table in loaded.items()}


def _folder_rows(root: Path) -> Iterator[Row]:
    """The layout of `datasets`' imagefolder, without its habit of taking splits from the files' names."""
    names = [files.name_in(root, path) for path in files.walk(root) if is_image(path)]
    if not names:
        raise UserError(f"{root}: no images in this folder")
    splits = [None] * len(names) if _unsplit else splits_of_paths(names, root)
    for number, (name, split) in enumerate(zip(names, splits, strict=True), 1):
        folders = name.split("/")[:-1]
        if split:  # the class is below the split's folder, or else just above it
            place = next(place for place, folder in enumerate(folders) if split_named(folder))
            folders = folders[place + 1 :] or folders[:place][::-1]
        yield Row(
            f"{root}, row {number}",
            split,
            {"label": _plain(folders[0]) if folders else None},
            root / name,
            name,
        )


def _read_json_columns(path: Path) -> tuple[Columns, list[int]]:
    import pyarrow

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
                    raise UserError(
                        f"{path}, line {number}: not one JSON object per line ({error.msg})"
                    ) from None
                except RecursionError:
                    raise UserError(f"{path}, line {number}: nested too deeply") from None
                lines.append(number)
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise UserError(f"{path}: expected JSON objects, one for each row")
    columns = {
        name: [row.get(name) for row in rows]
        for name in dict.fromkeys(name for row in rows for name in row)
    }
    for name, column in columns.items():
        try:
            pyarrow.array(column)
        except (
            pyarrow.ArrowException,
            OverflowError,
        ):  # of mixed types: as text, each cell is judged with its row
            columns[name] = [
                cell if isinstance(cell, str | None) else json.dumps(cell) for cell in column
            ]
    return columns, lines
