"""LabelMe and AnyLabeling: a JSON file for each image."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from .record import Annotated, Mark, ellipse, line, number, outline, point


def read_labelme(content: Any, path: Path) -> list[Annotated]:
    record = Annotated(str(content.get("imagePath") or ""), str(path))
    with record.reading():
        record.state_size(content.get("imageWidth"), content.get("imageHeight"))

    for count, shape in enumerate(content["shapes"], 1):
        with record.reading(f"shape {count}"):
            record.marks += _marks(shape)
    return [record]


def _marks(shape: dict[str, Any]) -> list[Mark]:
    label, points = shape.get("label"), shape["points"]
    match shape.get("shape_type"):
        case "point" | "points":
            return [point(label, x, y) for x, y in points]
        case "circle":  # its centre, and a point on its rim
            centre, rim = ([number(value) for value in place] for place in points)
            return [ellipse(label, centre, [math.dist(centre, rim)] * 2)]
        case "line" | "linestrip":
            return [line(label, points)]
    return [outline(label, points)]
