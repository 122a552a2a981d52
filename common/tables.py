"""The one reader of tables of samples, local or on the Hub."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from . import files
from .delimited import Columns, read_columns, read_header, tidy_name, tidy_names, to_number
from .errors import UserError, first_line
from .images import ImageSource, images_among
from .samples import refuse
from .split_names import split_column, split_named, splits_of_cells, splits_of_paths
from .weights import looks_like_hub_id

log = logging.getLogger(__name__)

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".json", ".jsonl", ".parquet"})
_TABLE_STEMS = ("metadata", "labels")  # with the splits' names, those that describe their folder
# Columns whose cells may say "train" without naming a split.
_LABELS = ("label", "class", "category", "action", "phrase", "text", "caption", "sentence")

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
    """Read no splits meanwhile: inputs to predict on have none, whatever their names."""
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


def tables_in(folder: Path) -> list[Path]:
    """Return the tables that describe a folder's samples: `metadata.csv`, `train.csv` and the like.

    They may be in the folder itself, or else in its split folders.
    """
    if not folder.is_dir() or is_table(str(folder)):
        return []

    entries = files.visible(folder)
    split_folders = [path for path in entries if split_named(path.name) and path.is_dir()]
    for paths in (entries, [path for below in split_folders for path in files.visible(below)]):
        tables = [path for path in paths if path.suffix.lower() in TABLE_SUFFIXES - {".json"}]
        named = [t for t in tables if t.stem.lower() in _TABLE_STEMS or split_named(t.stem)]
        for table in sorted(set(tables) - set(named)):
            log.warning(f"{table} is not read; to use it, give it as --data")
        if named:
            return named
    return []


def header_in(path: Path, known: Sequence[str]) -> list[str]:
    """Return a CSV or TSV file's columns as `--columns` names them, if it has a `known` one."""
    ours = {theirs: name for name, theirs in _their_names.items()}
    names = [ours.get(name, name) for name in read_header(path, [*known, *ours])]
    return names if set(known) & set(names) else []


def lookalikes(columns: Collection[str], ours: Collection[str]) -> dict[str, str]:
    """Return, for each of `ours` that a table lacks, a column with that word in its name."""
    others = [name for name in columns if name not in ours and not name.startswith("unused_")]
    found: dict[str, str] = {}
    for name in others:
        words = {word.removesuffix("s") for word in name.split("_")}
        for wanted in ours:
            if wanted not in columns and wanted.removesuffix("s") in words:
                found.setdefault(wanted, name)
    return found


def warn_of_lookalikes(columns: Collection[str], ours: Collection[str], source: object) -> None:
    """Name the columns that look like optional ones of `ours`, and are not read."""
    for wanted, name in lookalikes(columns, ours).items():
        log.warning(
            f"{source}: the column `{name}` is not used; "
            f"if it is the `{wanted}`, give --columns {wanted}={name}"
        )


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
    file_columns: Sequence[str] = (),
) -> Iterator[Row]:
    """Yield the rows of a table whose `image` column holds images, or paths from its folder.

    Without that column, the first of `image_aliases` stands in for it. `more_splits` are a
    benchmark's own names. `image_column` is for tables of other files, such as videos. The cells
    of `file_columns` become files too. A plain folder is the table of its images, with the names
    of their folders as `label`.
    """
    path = Path(source).expanduser()
    if path.is_dir() and not is_table(source):
        yield from _folder_rows(path)
        return

    folder = path if path.is_dir() else path.parent
    known = [image_column, *image_aliases]
    spellings: dict[str, str] = {}  # a name's first, where its accents are stored in two ways
    for record in _records(source, known, more_splits):
        column = next(name for name in known if name in record.values)
        image, name = _file_in(record, column, folder)
        if image is None:
            refuse(UserError(f"{record.where}: `{column}` must name a file"))
            continue

        name = spellings.setdefault(files.composed(name), name)
        values = {key: _plain(cell) for key, cell in record.values.items() if key != column}
        values |= {key: _file_in(record, key, folder)[0] for key in file_columns}
        yield Row(record.where, record.split, values, image, name)


def _file_in(record: _Record, column: str, folder: Path) -> tuple[ImageSource | None, str]:
    """Return the file that a cell names or holds, if any, and a name for it."""
    cell = record.values.get(column)
    if isinstance(cell, dict) and (cell.get("bytes") or cell.get("path")):
        stored = _StoredImage(record.table, column, record.number, record.where)
        return stored, f"{record.part or 'row'}_{record.number + 1}"
    if cell and isinstance(cell, str):
        name = cell.strip().replace("\\", "/")
        return files.spelled(folder / name), name
    return None, ""


def read_records(
    source: str, known_columns: Sequence[str]
) -> Iterator[tuple[str, str | None, dict[str, Any]]]:
    """Yield the place, split and cells of each row of a table that has any of `known_columns`.

    Any cell may be empty. Class labels come as their names, and stored images and videos
    undecoded, as their `bytes` and `path`.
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
    for part in parts:
        if part and not _unsplit and not split_named(part, more_splits):
            raise UserError(f"{source}: split `{part}` is not {splits}")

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
        marks = [""] * len(table)
        if not _unsplit:
            marks = _split_marks(table, part, classes, known, source, more_splits)
        unmarked_is_unclear = "train" in {split_named(mark, more_splits) for mark in set(marks)}

        rows = (row for batch in table.iter(256) for row in batch.to_pylist())
        for index, (values, mark) in enumerate(zip(rows, marks, strict=True)):
            place = f"line {lines[index]}" if lines else f"{part} row {index + 1}".strip()
            where = f"{source}, {place}"
            for name, labels in classes.items():
                values[name] = _class_name(values[name], labels)
            values.pop("split", None)

            split = split_named(mark, more_splits)
            if mark and not split:
                refuse(UserError(f"{where}: split `{mark}` is not {splits}"))
            elif not mark and unmarked_is_unclear:
                problem = f"the split is empty, while other rows say train; write {splits}"
                refuse(UserError(f"{where}: {problem}"))
            else:
                yield _Record(where, split, values, table, part, index)


def _class_name(number: int | None, names: list[str]) -> str | None:
    return None if number is None or number == -1 else names[number]


def _split_marks(
    table: Any,
    part: str,
    classes: dict[str, list[str]],
    known: Sequence[str],
    source: str,
    more_splits: Sequence[str],
) -> list[str]:
    """Return what names each row's split: a column, the table's part, a folder, or nothing."""
    import pyarrow

    columns = {}
    for name, kind in zip(table.column_names, table.data.schema.types, strict=True):
        if not pyarrow.types.is_nested(kind) and not pyarrow.types.is_binary(kind):
            cells = table.select_columns(name)[:].column(0).to_pylist()
            if name in classes:
                cells = [_class_name(cell, classes[name]) for cell in cells]
            columns[name] = cells

    column = "split" if "split" in columns else None
    if column is None and not part:  # the parts of a Hub dataset outrank what its columns recall
        others = {name: cells for name, cells in columns.items() if name not in (*known, *_LABELS)}
        column = split_column(others, source, more_splits)
    if column is not None:
        return [str(cell or part) for cell in columns[column]]

    words = re.findall("[A-Za-z]+", Path(source).stem)
    named = part or any(split_named(word, more_splits) for word in words)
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


def _plain(cell: Any) -> Any:
    """Spell text one way, so that labels that look alike are equal."""
    if not isinstance(cell, str) or cell.isascii():
        return cell
    return files.composed(cell).replace("\xa0", " ")


def _open(source: str, known: Sequence[str]) -> dict[str, tuple[Any, list[int]]]:
    """Return each part's `Dataset`, with the file's line for each row where it has lines."""
    import datasets

    datasets.disable_progress_bars()
    path = Path(source).expanduser()
    suffix = path.suffix.lower() if path.is_file() else ""
    try:
        if suffix in (".csv", ".tsv"):
            columns, lines = read_columns(path, known, advice=_hint(known[0]))
            return {"": (datasets.Dataset.from_dict(columns), lines)}
        if suffix in (".json", ".jsonl"):
            columns, lines = _read_json_columns(path)
            return {"": (datasets.Dataset.from_dict(columns), lines)}

        if suffix == ".parquet":
            loaded = datasets.Dataset.from_parquet(str(path))
        elif path.is_dir():
            loaded = datasets.load_from_disk(str(path))
        elif is_table(source):
            loaded = datasets.load_dataset(source)
        elif path.exists():
            raise UserError(f"{source}: not a table or a folder")
        else:
            raise UserError(f"{source}: no such file or folder")
    except UserError:
        raise
    except Exception as error:  # the libraries' errors have no common base
        what = "not a readable table"
        if not path.exists():
            what = "not a local path, and the Hub did not give it"
        raise UserError(f"{source}: {what} ({first_line(error)})") from None

    if not isinstance(loaded, datasets.DatasetDict):
        return {"": (loaded, [])}
    return {part: (table, []) for part, table in loaded.items()}


def _folder_rows(root: Path) -> Iterator[Row]:
    """The layout of `datasets`' imagefolder, but files' names mark no splits."""
    names = [files.name_in(root, path) for path in images_among(files.walk(root))]
    if not names:
        raise UserError(f"{root}: no images in this folder")
    splits = [None] * len(names) if _unsplit else splits_of_paths(names, root)
    for number, (name, split) in enumerate(zip(names, splits, strict=True), 1):
        folders = name.split("/")[:-1]
        if split:  # the class is below the split's folder, or else just above it
            place = next(place for place, folder in enumerate(folders) if split_named(folder))
            folders = folders[place + 1 :] or folders[:place][::-1]
        label = _plain(folders[0]) if folders else None
        yield Row(f"{root}, row {number}", split, {"label": label}, root / name, name)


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

    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row.get(name) for row in rows] for name in names}
    for name, column in columns.items():
        try:
            pyarrow.array(column)
        except (pyarrow.ArrowException, OverflowError):
            # Its types are mixed. As text, each cell is judged with its row.
            columns[name] = [
                cell if isinstance(cell, str | None) else json.dumps(cell) for cell in column
            ]
    return columns, lines
