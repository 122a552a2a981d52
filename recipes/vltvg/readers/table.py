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
from common.errors import UserError
from common.split_names import split_named
from common.tables import TABLE_SUFFIXES, Row, read_table

from ..query import BoxFormat, Query
from .layout import MORE_SPLITS, ImageFinder, Layout, Splits, choose_box_format, labelled

log = logging.getLogger(__name__)

_IMAGE_COLUMNS = ("image_path", "file_name", "filename", "image_file")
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
_BOX_COLUMNS: dict[tuple[str, ...], BoxFormat] = {
    ("x1", "y1", "x2", "y2"): "xyxy",
    ("xmin", "ymin", "xmax", "ymax"): "xyxy",
    ("x_min", "y_min", "x_max", "y_max"): "xyxy",
    ("left", "top", "right", "bottom"): "xyxy",
    ("cx", "cy", "w", "h"): "cxcywh",
    ("cx", "cy", "width", "height"): "cxcywh",
    ("x", "y", "w", "h"): "xywh",
    ("x", "y", "width", "height"): "xywh",
    ("left", "top", "w", "h"): "xywh",
    ("left", "top", "width", "height"): "xywh",
    ("box_xyxy",): "xyxy",
    ("bbox_xyxy",): "xyxy",
    ("box_xywh",): "xywh",
    ("bbox_xywh",): "xywh",
    ("box_cxcywh",): "cxcywh",
    ("bbox_cxcywh",): "cxcywh",
}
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
        for row, query in read_rows(source, layout):
            if not columns:  # the first row decides for the table
                columns, box_format = _box_columns(row, layout, source)
            if _hub_format(row):
                query = dataclasses.replace(query, benchmark="refcoco")

            cells = [row.values.get(column) for column in columns]
            query = labelled(query, cells if len(cells) > 1 else cells[0], box_format, layout)
            queries = [dataclasses.replace(query, phrase=phrase) for phrase in row_phrases(row)]
            splits[row.split or file_split or "train"] += queries
    return splits


def read_rows(source: str, layout: Layout) -> Iterator[tuple[Row, Query]]:
    """Yield each row, and a query with its image and neither phrase nor box."""
    path = Path(source).expanduser()
    folder = Path()  # for a Hub id
    if path.exists():
        folder = path if path.is_dir() else path.parent
    near = [folder, folder.parent] if folder.name == "data" else [folder]  # as on the Hub
    images = ImageFinder(near, layout)

    for row in read_table(source, _IMAGE_COLUMNS, MORE_SPLITS):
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
    for columns, implied in _BOX_COLUMNS.items():
        if row.values.keys() >= set(columns):
            if columns[0] == "x" and layout.box_format == "cxcywh":  # YOLO's names for a centre
                return columns, "cxcywh"
            return columns, choose_box_format(implied, layout, source)

    for column in ("box", "bbox"):
        if column in row.values:
            return (column,), choose_box_format(_hub_format(row), layout, source)

    raise UserError(
        f"{source}: no box among the columns {_columns(row)}; "
        "use x1, y1, x2, y2, or x, y, w, h, or `box` with --box_format"
    )


def _columns(row: Row) -> str:
    return ", ".join(["image", *row.values])
