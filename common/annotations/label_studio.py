"""Label Studio's JSON and JSON-MIN exports: a task for each image, in percent of its sides."""

from __future__ import annotations

from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from ..images import is_image
from .record import Annotated, Mark, ellipse, number, outline, point, turned


def read_label_studio(content: Any, path: Path) -> list[Annotated]:
    records = []
    for count, task in enumerate(content if isinstance(content, list) else [content], 1):
        name = _image_name(task.get("data", task))
        record = Annotated(name, f"{path}, task {task.get('id', count)} ({name})")
        record.in_fractions = True
        with record.reading():
            for place, region in enumerate(_regions(task), 1):
                with record.reading(f"region {place}"):
                    record.marks.append(_mark(region))
        records.append(record)
    return records


def _image_name(data: dict[str, Any]) -> str:
    for value in data.values():
        if isinstance(value, str):
            address = urlsplit(value)
            (name, *_) = parse_qs(address.query).get("d", [unquote(address.path)])  # local files
            if is_image(Path(name)):
                return name
    raise ValueError("a task names no image")


def _regions(task: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each region's values, together with the size of its image."""
    if "data" not in task:  # JSON-MIN
        lists = [value for value in task.values() if isinstance(value, list)]
        return [part for parts in lists for part in parts if isinstance(part, dict)]

    done = [entry for entry in task["annotations"] if not entry.get("was_cancelled")]
    if not done:
        raise ValueError("nobody has labelled it")
    chosen = next((entry for entry in done if entry.get("ground_truth")), done[-1])

    # A shape, its label and its notes may be separate results of one id.
    regions: dict[Any, dict[str, Any]] = {}
    for place, result in enumerate(chosen["result"]):
        if {"x", "points", "rle", "vertices"} & result.get("value", {}).keys():
            regions.setdefault(result.get("id", place), {}).update(result | result["value"])
    return list(regions.values())


def _mark(region: dict[str, Any]) -> Mark:
    labels = [names for key, names in region.items() if key.endswith("labels") and names]
    label = labels[0][0] if labels else ""

    # Turning needs true angles, so the shape is made in pixels.
    width = number(region.get("original_width") or 100)
    height = number(region.get("original_height") or 100)
    if min(width, height) <= 0:
        raise ValueError(f"no image is {width:g}x{height:g}")

    def pixels(x: Any, y: Any) -> tuple[float, float]:
        return number(x) * width / 100, number(y) * height / 100

    degrees = number(region.get("rotation") or 0)
    if "points" in region:
        mark = outline(label, [pixels(x, y) for x, y in region["points"]])
    elif "x" not in region:
        raise ValueError("brush strokes are not read; export them as PNG masks")
    elif "radiusX" in region:
        radii = pixels(region["radiusX"], region["radiusY"])
        mark = ellipse(label, pixels(region["x"], region["y"]), radii, degrees)
    elif "height" in region:  # a rectangle turns about its first corner
        x, y = pixels(region["x"], region["y"])
        across, down = pixels(region["width"], region["height"])
        points = [(x, y), (x + across, y), (x + across, y + down), (x, y + down)]
        mark = outline(label, turned(points, (x, y), degrees))
    else:
        mark = point(label, *pixels(region["x"], region["y"]))
    return mark.moved(lambda x, y: (x / width, y / height))
