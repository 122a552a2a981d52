"""The VGG Image Annotator, versions 1 and 2: one project or export for all images."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from .record import Annotated, Mark, box, ellipse, line, number, outline, point

_CLASS_NAMES = ("class", "category", "label", "type", "name")


def read_via(content: Any, path: Path) -> list[Annotated]:
    entries = content.get("_via_img_metadata", content) if isinstance(content, dict) else content

    records = []
    for entry in _listed(entries):
        name = str(entry["filename"])
        record = Annotated(name, f"{path}, image {name}")
        with record.reading():
            for count, region in enumerate(_listed(entry["regions"]), 1):
                with record.reading(f"region {count}"):
                    shape, attributes = region["shape_attributes"], region.get("region_attributes")
                    record.marks.append(region_mark(shape, attributes or {}))
        records.append(record)
    return records


def region_mark(shape: dict[str, Any], attributes: dict[str, Any]) -> Mark:
    label = _label(attributes)

    def values(*names: str) -> list[Any]:
        return [shape[name] for name in names]

    match shape["name"]:
        case "rect":
            return box(label, values("x", "y", "width", "height"), "xywh")
        case "point":
            return point(label, *values("cx", "cy"))
        case "circle":
            return ellipse(label, values("cx", "cy"), values("r", "r"))
        case "ellipse":
            degrees = math.degrees(number(shape.get("theta", 0)))
            return ellipse(label, values("cx", "cy"), values("rx", "ry"), degrees)
        case "polygon":
            return outline(label, zip(*values("all_points_x", "all_points_y"), strict=True))
        case "polyline":
            return line(label, zip(*values("all_points_x", "all_points_y"), strict=True))
    raise ValueError(f"a {shape['name']} is not read")


def _listed(entries: Any) -> list[Any]:
    return list(entries.values() if isinstance(entries, dict) else entries)


def _label(attributes: dict[str, Any]) -> Any:
    """Users name their attributes themselves: take one that sounds like a class, or the first."""
    by_name = {name.lower(): value for name, value in attributes.items()}
    candidates = [*(by_name[name] for name in _CLASS_NAMES if name in by_name), *by_name.values()]
    label = candidates[0] if candidates else None
    if isinstance(label, dict):  # check boxes
        return "+".join(sorted(name for name, is_ticked in label.items() if is_ticked))
    return label
