"""Tables of objects: Roboflow's for all images, or QuPath's, Fiji's and napari's for one."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..delimited import as_rows, read_columns, to_number
from ..errors import UserError
from ..images import stored_shape
from ..tables import Row, warn_of_lookalikes
from .columns import BOX_COLUMNS, are_fractions, box_columns, parse_box, require_corners
from .record import Annotated, Box, BoxFormat, Mark, box, label_of, line, outline, point
from .via import region_mark

_POINT_COLUMNS = (
    ("x", "y"),
    ("cx", "cy"),
    ("xm", "ym"),
    ("x_center", "y_center"),
    ("center_x", "center_y"),
    ("centroid_x", "centroid_y"),
    ("centroid_x_px", "centroid_y_px"),
    ("centroid_1", "centroid_0"),  # scikit-image and napari give the row first
    *((f"axis_{last}", f"axis_{last - 1}") for last in (4, 3, 2, 1)),
)
_CLASS_COLUMNS = ("category", "class", "class_name", "classification", "label_name", "counter")
_SUMMARIES = frozenset({"total", "sum", "mean", "sd", "min", "max"})
_LISTS = ("points", "boxes", "region_shape_attributes")
# A table with one of these describes objects.
SHAPE_COLUMNS = (*dict.fromkeys(names[0] for names in (*_POINT_COLUMNS, *BOX_COLUMNS)), *_LISTS)

Cells = dict[str, Any]


def read_rows(rows: Iterable[Row], box_format: BoxFormat | None, source: object) -> list[Annotated]:
    """Return the images of a table that has a row for each image, or for each object."""
    by_image: dict[tuple[str | None, str], list[Row]] = defaultdict(list)
    for row in rows:
        by_image[row.split, row.name].append(row)
    if not by_image:
        return []

    first = next(iter(by_image.values()))[0]
    names = set(first.values) - _columns_of_image_size(first)
    columns = _Columns(names, box_format, source, (*_CLASS_COLUMNS, "label"))
    if not columns.label:
        warn_of_lookalikes(names, ["category"], source)
    warn_of_lookalikes(names, ["group"], source)

    records = []
    for (split, name), its_rows in by_image.items():
        first = its_rows[0]
        where = first.where + (f" and the later rows of {name}" if its_rows[1:] else "")
        group = label_of(first.values.get("group"))
        record = Annotated(name, where, image=first.image, split=split, group=group)
        for row in its_rows:
            columns.add(record, row.values, row.where)
        records.append(record)
    return columns.finish(records)


def has_shapes(names: Collection[str]) -> bool:
    groups = (*_POINT_COLUMNS, *BOX_COLUMNS, *((name,) for name in (*_LISTS, "box", "bbox")))
    return any(all(name in names for name in group) for group in groups)


def read_object_table(path: Path, box_format: BoxFormat | None) -> list[Annotated]:
    """Return the one image of a CSV or TSV file whose rows are its objects."""
    cells, lines = read_columns(path, [*SHAPE_COLUMNS, "box", "bbox"], may_be_empty=True)
    rows = [(where, row) for where, row in as_rows(path, cells, lines) if not _is_summary(row)]
    record = Annotated("", str(path))
    columns = _Columns(cells, box_format, path, _CLASS_COLUMNS)
    for where, row in rows:
        columns.add(record, row, where)

    if "vertex_index" in cells and not record.problem:
        with record.reading():
            record.marks = _napari_shapes([row for _, row in rows], record.marks)
    return columns.finish([record])


def _is_summary(cells: Cells) -> bool:
    """Fiji's Summarize, and people, add rows below the objects."""
    words = (str(cell).lower() for name, cell in cells.items() if name not in _CLASS_COLUMNS)
    return not _SUMMARIES.isdisjoint(words)


class _Columns:
    """Reads the rows of one table."""

    def __init__(
        self, names: Collection[str], asked: BoxFormat | None, source: object, labels: Sequence[str]
    ) -> None:
        if not has_shapes(names):
            raise UserError(
                f"{source}: no `x, y`, `x1, y1, x2, y2`, `x, y, w, h`, `points` or `boxes` among "
                f"its columns {', '.join(sorted(names))}; --columns x=YOUR_COLUMN renames one"
            )
        self.source = source
        self.label = next((name for name in labels if name in names), "")
        self.list_format: BoxFormat = asked or "xyxy"
        self.box, self.box_format = box_columns(names, asked, source) or ((), "xyxy")
        pairs = (pair for pair in _POINT_COLUMNS if set(pair) <= set(names) - set(self.box))
        self.point: tuple[str, ...] = next(pairs, ())
        # With points, the boxes are only examples.
        self.has_points = bool(self.point) or "points" in names
        self.as_written: list[Box] = []

    def add(self, record: Annotated, cells: Cells, where: str) -> None:
        row = Annotated(record.name, where)
        with row.reading():
            label = cells.get(self.label)
            boxes = [box(label, corners, "xyxy") for corners in self._boxes(cells, where)]
            points = _numbers(cells, self.point, where) or _listed(cells, "points", 2)
            row.marks = [point(label, x, y) for x, y in points] + _via_marks(cells)
            (row.examples if self.has_points else row.marks).extend(boxes)

        record.marks += row.marks
        record.examples += row.examples
        record.problem = record.problem or row.problem

    def finish(self, records: list[Annotated]) -> list[Annotated]:
        """Settle what only the whole table shows."""
        require_corners(self.as_written, self.source)
        marks = [mark for record in records for mark in record.marks + record.examples]
        # A row in pixels among fractions then lies outside its image, and costs only that.
        in_fractions = 2 * sum(are_fractions(m.box or m.point) for m in marks) > len(marks)
        for record in records:
            record.in_fractions = in_fractions
        return records

    def _boxes(self, cells: Cells, where: str) -> list[Box]:
        if len(self.box) == 1:
            written = [cells[self.box[0]]] if cells[self.box[0]] is not None else []
        else:
            written = _numbers(cells, self.box, where)

        boxes = [parse_box(numbers, self.box_format, where) for numbers in written]
        if not boxes:
            listed = _listed(cells, "boxes", 4)
            boxes = [parse_box(numbers, self.list_format, where) for numbers in listed]
        self.as_written += boxes
        return boxes


def _numbers(cells: Cells, columns: Sequence[str], where: str) -> list[Any]:
    """Return the one shape in these columns, or none if all are empty."""
    if all(cells[name] is None for name in columns):
        return []
    return [[to_number(cells[name], f"{where}, column {name}") for name in columns]]


def _listed(cells: Cells, column: str, width: int) -> list[Any]:
    listed = cells.get(column) or []
    if isinstance(listed, str):
        with suppress(ValueError, RecursionError):  # pandas writes tuples as Python does
            listed = json.loads(listed.replace("(", "[").replace(")", "]"))

    is_list = isinstance(listed, list)
    if not (is_list and all(isinstance(part, list) and len(part) == width for part in listed)):
        shape = "[x, y]" if width == 2 else "[x1, y1, x2, y2]"
        raise ValueError(f"`{column}` must be a list of {shape} numbers")
    return list(listed)


def _via_marks(cells: Cells) -> list[Mark]:
    shape = json.loads(cells.get("region_shape_attributes") or "{}")
    if not shape:
        return []
    return [region_mark(shape, json.loads(cells.get("region_attributes") or "{}"))]


def _napari_shapes(rows: list[Cells], vertices: list[Mark]) -> list[Mark]:
    """A layer of shapes has a row for each vertex."""
    shapes = defaultdict(list)
    for row, vertex in zip(rows, vertices, strict=True):
        shapes[row["index"], row["shape_type"]].append(vertex.point)
    return [
        line("", points) if kind in ("line", "path") else outline("", points)
        for (_, kind), points in shapes.items()
    ]


def _columns_of_image_size(row: Row) -> set[str]:
    """Beside a point, `width` and `height` may be the image's and not a box's."""
    for names in (("width", "height"), ("w", "h")):
        with suppress(UserError):
            if sorted(map(row.number, names)) == sorted(stored_shape(row.image)[:2]):
                return set(names)
    return set()
