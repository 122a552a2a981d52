"""COCO: one JSON file for all the images of a split."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from .record import Annotated, Mark, box, expecting, outline, pairs, point

log = logging.getLogger(__name__)


def read_coco(content: Any, path: Path) -> list[Annotated]:
    classes = {_id(entry["id"]): entry["name"] for entry in content.get("categories") or []}

    records: list[Annotated] = []
    by_id: dict[str, Annotated] = {}
    for index, entry in enumerate(content["images"]):
        with expecting(f"{path}, images[{index}]"):
            key, name = _id(entry["id"]), entry["file_name"].replace("\\", "/")
        record = Annotated(name, f"{path}, image {key} ({name})")
        with record.reading():
            record.state_size(entry.get("width"), entry.get("height"))

        first = by_id.setdefault(key, record)
        if first.name != name:
            problem = f"{first.name} and {name} both have the id {key}, so their objects are mixed"
            first.problem = record.problem = f"{path}: {problem}"
        if first is record or first.name != name:
            records.append(record)

    crowds = 0
    for index, entry in enumerate(content["annotations"]):
        place = f"annotations[{index}]"
        with expecting(f"{path}, {place}"):
            key = _id(entry["image_id"])
        if key not in by_id:
            problem = f"{path}, {place}: image {key} is missing from `images`"
            by_id[key] = Annotated(f"image {key}", str(path), problem=problem)
            records.append(by_id[key])

        if str(entry.get("iscrowd")).lower() in ("1", "1.0", "true"):
            crowds += 1
            continue
        with by_id[key].reading(place):
            class_id = _id(entry.get("category_id", ""))
            by_id[key].marks.append(_mark(entry, classes.get(class_id, class_id)))

    if crowds:
        log.warning(f"{path}: {crowds} crowd region(s) have no count and are left out")
    return records


def _id(value: Any) -> str:
    """Converters write one id as 7, 7.0 and "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _mark(entry: dict[str, Any], label: Any) -> Mark:
    if entry.get("bbox"):
        return box(label, entry["bbox"], "xywh")

    polygons = entry.get("segmentation")
    if isinstance(polygons, list) and any(polygons):
        return outline(label, [place for polygon in polygons for place in pairs(polygon)])
    if len(entry.get("keypoints") or []) == 3:
        return point(label, *entry["keypoints"][:2])
    raise ValueError("the box is empty")
