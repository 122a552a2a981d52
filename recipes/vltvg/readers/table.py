"""Tables of images, phrases and boxes: a user's own, and the Hub's copies of RefCOCO."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from common import files
from common.annotations.columns import IMAGE_COLUMNS, are_fractions, box_columns, require_corners
from common.annotations.record import BoxFormat, ordered
from common.errors import UserError
from common.split_names import split_named
from common.tables import TABLE_SUFFIXES, Row, read_table

from ..query import Query
from .layout import MORE_SPLITS, ImageFinder, Layout, Splits, labelled

log = logging.getLogger(__name__)

_PHRASE_COLUMNS = (
    "phrase",
    "phrases",
    "expression",
    "captions",
    "answer",
    "sentences",
    "sentence",
    "caption",
    "text",
)
# Both families of RefCOCO copies on the Hub call their box `bbox`. Other columns tell them apart.
_HUB_FORMATS: dict[tuple[str, ...], BoxFormat] = {
    ("ref_id", "ann_id", "sent_ids", "captions"): "xyxy",  # jxu124
    ("question_id", "answer", "segmentation", "iscrowd"): "xywh",  # lmms-lab
}


def find_tables(root: Path) -> list[Path]:
    """Return a folder's tables that are named for a split, or else its only table."""
    folders = [folder for folder in (root, root / "data") if folder.is_dir()]
    visible = [file for folder in folders for file in files.visible(folder)]
    tables = [file for file in visible if file.suffix.lower() in TABLE_SUFFIXES]

    named = [file for file in tables if _split_of_file(file)]
    if not named:
        if len(tables) > 1:
            raise UserError(
                f"{root} holds several tables, none named for a split: give --data one of them"
            )
        return tables

    for file in sorted(set(tables) - set(named)):
        log.warning(f"passed over {file}, whose name is no split's")
    return named


def read_tables(sources: list[str], layout: Layout) -> Splits:
    splits: Splits = defaultdict(list)
    for source in sources:
        file_split = _split_of_file(Path(source)) if Path(source).is_file() else None
        columns: tuple[str, ...] = ()
        queries, marked = [], []
        for row, query in read_rows(source, layout):
            if not columns:  # the first row decides for the table
                columns, box_format = _box_columns(row, layout, source)
            if _hub_format(row):
                query = dataclasses.replace(query, benchmark="refcoco")

            cells = [row.values.get(column) for column in columns]
            query = labelled(query, cells if len(cells) > 1 else cells[0], box_format, layout)
            for phrase in row_phrases(row):
                queries.append(dataclasses.replace(query, phrase=phrase))
                marked.append(row.split or file_split or "train")

        for split, query in zip(marked, _settled(queries, source), strict=True):
            splits[split].append(query)
    return splits


def read_rows(source: str, layout: Layout) -> Iterator[tuple[Row, Query]]:
    """Yield each row, and a query with its image and neither phrase nor box."""
    path = Path(source).expanduser()
    folder = Path()  # for a Hub id
    if path.exists():
        folder = path if path.is_dir() else path.parent
    near = [folder, folder.parent] if folder.name == "data" else [folder]  # as on the Hub
    images = ImageFinder(near, layout)

    for row in read_table(source, IMAGE_COLUMNS, MORE_SPLITS):
        if isinstance(row.image, Path):
            yield row, Query(row.name, images.find(row.name), row.where)
        else:  # the table holds the image itself
            yield row, Query(str(row.values.get("file_name") or row.name), row.image, row.where)


def row_phrases(row: Row) -> list[str]:
    """Return a row's phrases. An empty cell gives "", which the check then refuses."""
    column = next((name for name in _PHRASE_COLUMNS if name in row.values), None)
    if column is None:
        raise UserError(f"{row.where}: no `phrase` column among {_columns(row)}")

    cell = row.values[column]
    if isinstance(cell, str) and re.fullmatch(r"\[\s*['\"{].*\]", cell, re.DOTALL):
        # A list that was saved in a CSV file, or else a phrase in brackets
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            cell = ast.literal_eval(cell)

    entries = cell if isinstance(cell, list) else [cell]
    phrases = []
    for entry in entries:
        phrase = entry.get("sent") if isinstance(entry, dict) else entry
        phrases.append("" if phrase is None else str(phrase))
    return phrases or [""]


def _split_of_file(path: Path) -> str | None:
    """`train.csv`, `birds_val.jsonl` and `testA-00000-of-00002.parquet` all name a split."""
    named = (split_named(word, MORE_SPLITS) for word in re.split(r"[\W_]+", path.stem))
    return next(filter(None, named), None)


def _hub_format(row: Row) -> BoxFormat | None:
    """Return the box format if the row is from one of the Hub's copies of RefCOCO."""
    for columns, box_format in _HUB_FORMATS.items():
        if row.values.keys() >= set(columns):
            return box_format
    return None


def _box_columns(row: Row, layout: Layout, source: str) -> tuple[tuple[str, ...], BoxFormat]:
    found = box_columns(row.values, layout.box_format, source, _hub_format(row))
    if found is None:
        raise UserError(
            f"{source}: no box among the columns {_columns(row)}; "
            "use x1, y1, x2, y2, or x, y, w, h, or `box` with --box_format"
        )
    return found


def _settled(queries: list[Query], source: str) -> list[Query]:
    """Apply what only the whole table shows: boxes that were drawn backwards, and fractions."""
    boxes = [query.box for query in queries if query.box]
    require_corners(list(dict.fromkeys(boxes)), source)
    in_fractions = are_fractions(value for box in boxes for value in box)
    return [
        dataclasses.replace(query, box=ordered(query.box), relative=query.relative or in_fractions)
        if query.box
        else query
        for query in queries
    ]


def _columns(row: Row) -> str:
    return ", ".join(["image", *row.values])
