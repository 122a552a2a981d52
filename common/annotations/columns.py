"""The names that tables give a box's columns, and the forms of its cells."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ..delimited import to_number
from ..errors import UserError
from .record import Box, BoxFormat, corners, ordered

IMAGE_COLUMNS = ("image_path", "file_name", "filename", "image_file", "image_name")
_CENTRES = (("cx", "cy"), ("x_center", "y_center"), ("center_x", "center_y"))
# Fiji's bx and by come first, as its x and y are the centroid.
_CORNERS = (("bx", "by"), ("left", "top"), ("xmin", "ymin"), ("x_min", "y_min"), ("x", "y"))
_SIZES = (("w", "h"), ("width", "height"))
BOX_COLUMNS: dict[tuple[str, ...], BoxFormat] = {
    ("x1", "y1", "x2", "y2"): "xyxy",
    ("x0", "y0", "x1", "y1"): "xyxy",
    ("xmin", "ymin", "xmax", "ymax"): "xyxy",
    ("x_min", "y_min", "x_max", "y_max"): "xyxy",
    ("xtl", "ytl", "xbr", "ybr"): "xyxy",
    ("left", "top", "right", "bottom"): "xyxy",
    **{(*place, *size): "cxcywh" for place in _CENTRES for size in _SIZES},
    **{(*place, *size): "xywh" for place in _CORNERS for size in _SIZES},
    ("bbox_x", "bbox_y", "bbox_width", "bbox_height"): "xywh",
    ("box_xyxy",): "xyxy",
    ("bbox_xyxy",): "xyxy",
    ("box_xywh",): "xywh",
    ("bbox_xywh",): "xywh",
    ("box_cxcywh",): "cxcywh",
    ("bbox_cxcywh",): "cxcywh",
}


def box_columns(
    names: Collection[str], asked: BoxFormat | None, source: object, usual: BoxFormat | None = None
) -> tuple[tuple[str, ...], BoxFormat] | None:
    """Return the columns of a table's box and its format, which for a plain `box` is `usual`."""
    for columns, implied in BOX_COLUMNS.items():
        if all(column in names for column in columns):
            if columns[0] == "x" and asked == "cxcywh":  # YOLO's names for a centre
                return columns, "cxcywh"
            return columns, settled_format(implied, asked, source)

    for column in ("box", "bbox"):
        if column in names:
            return (column,), settled_format(usual, asked, source)
    return None


def settled_format(implied: BoxFormat | None, asked: BoxFormat | None, source: object) -> BoxFormat:
    """Return the format that the files imply or the user gives. It is never guessed."""
    if implied and asked not in (None, implied):
        raise UserError(f"{source} holds {implied} boxes, but --box_format is {asked}")

    box_format = implied or asked
    if box_format is None:
        raise UserError(
            f"{source}: nothing says what a box's four numbers mean; "
            "pass --box_format xyxy, xywh or cxcywh"
        )
    return box_format


def parse_box(box: Any, box_format: BoxFormat, where: str) -> Box:
    """A box is a list, or text such as `[1, 2, 3, 4]`, `1 2 3 4` or `1,5;2;3;4`."""
    if isinstance(box, str):
        # A comma with no space after it is a decimal comma, if that leaves four numbers.
        words = re.findall(r"[^\s;\[\]()]+", re.sub(r",\s", " ", box))
        box = words if len(words) == 4 else re.findall(r"[^\s,;\[\]()]+", box)
    if not isinstance(box, list | tuple) or len(box) != 4:
        found = "empty" if box is None else box
        raise UserError(f"{where}: a box needs four numbers, but this is {found}")

    numbers = [value if isinstance(value, float) else to_number(value, where) for value in box]
    if not all(map(math.isfinite, numbers)):
        raise UserError(f"{where}: the box {numbers} is not finite")
    return corners(numbers, box_format)


def are_fractions(numbers: Iterable[float]) -> bool:
    """Return whether coordinates are fractions of an image, which may overshoot it a little."""
    numbers = list(numbers)
    return any(value % 1 for value in numbers) and max(numbers) <= 1.05


def require_corners(boxes: Sequence[Box], source: object) -> None:
    """Some boxes are drawn backwards. Where many seem to be, the columns hold something else."""
    backwards = sum(box != ordered(box) for box in boxes)
    if backwards > 1 and 4 * backwards > len(boxes):
        raise UserError(
            f"{source}: {backwards} of its {len(boxes)} boxes have their corners swapped. "
            "If the numbers are a corner and a size, name the columns x, y, w, h; "
            "otherwise put the top left corner first"
        )
