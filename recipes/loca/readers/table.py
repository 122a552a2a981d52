"""A table with a row for each image or for each object."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from common.errors import UserError
from common.tables import Row

from ..scene import Scene, to_array
from .records import Boxed, Splits


def read_rows(rows: Iterable[Row]) -> Splits:
    """An image's row has `points` or `boxes`; an object's has `x, y` or `x1, y1, x2, y2`."""
    by_image: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        by_image[row.split or "train", row.name].append(row)

    splits: Splits = defaultdict(list)
    for (split, _), its_rows in by_image.items():
        splits[split].append(_read_image(its_rows))
    return splits


def boxes_in(rows: Iterable[Row]) -> np.ndarray:
    """Return [K, 4], whichever way the rows give their boxes."""
    return np.concatenate([_shapes(row, "boxes", ("x1", "y1", "x2", "y2")) for row in rows])


def _read_image(rows: list[Row]) -> Scene | Boxed:
    first = rows[0]
    columns = first.values.keys()
    if not columns & {"points", "x", "boxes", "x1"}:
        raise UserError(f"{first.where}: no `points`, `boxes`, `x, y` or `x1, y1, x2, y2` columns")
    where = first.where
    if len(rows) > 1:
        where += f" and the later rows of {first.name}"

    cell = first.values.get("group")
    group = "" if cell is None else str(cell)
    boxed = Boxed(first.name, first.image, where, group=group)
    try:
        if columns & {"points", "x"}:
            points = np.concatenate([_shapes(row, "points", ("x", "y")) for row in rows])
            return Scene(first.name, first.image, where, points, boxes_in(rows), group=group)
        for row in rows:
            label = str(row.values.get("category") or "")
            for box in boxes_in([row]).tolist():
                boxed.boxes[label].append(box)
    except UserError as error:
        boxed.problem = str(error)
    return boxed


def _shapes(row: Row, column: str, coordinates: tuple[str, ...]) -> np.ndarray:
    """Return the one shape in the columns `coordinates`, or else the list of them in `column`."""
    listed = row.values.get(column)
    if any(row.values.get(name) is not None for name in coordinates):
        listed = [[row.number(name) for name in coordinates]]
    elif isinstance(listed, str):
        try:
            listed = json.loads(listed)
        except (ValueError, RecursionError):
            listed = "not a list"
    return to_array(listed, len(coordinates), row.where, f"`{column}`")
