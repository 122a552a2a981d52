"""QuPath's GeoJSON: a file for each image, in its pixels."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .record import Annotated, Mark, line, outline, point


def read_geojson(content: Any, path: Path) -> list[Annotated]:
    features = content.get("features", [content]) if isinstance(content, dict) else content

    # Where cells were detected, the outlines drawn by hand are the regions that were searched.
    kinds = [(feature.get("properties") or {}).get("objectType") for feature in features]
    has_detections = bool({"cell", "detection"} & set(kinds))

    record = Annotated("", str(path))
    for count, (feature, kind) in enumerate(zip(features, kinds, strict=True), 1):
        with record.reading(f"feature {count}"):
            if not (has_detections and kind == "annotation"):
                record.marks += _marks(feature)
    return [record]


def _marks(feature: dict[str, Any]) -> list[Mark]:
    label = (feature.get("properties") or {}).get("classification")
    if isinstance(label, dict):
        label = label.get("name") or ": ".join(label.get("names", []))

    kind, places = feature["geometry"]["type"], feature["geometry"]["coordinates"]
    match kind:
        case "Point":
            return [point(label, *places[:2])]
        case "MultiPoint":
            return [point(label, *place[:2]) for place in places]
        case "LineString":
            return [line(label, places)]
        case "Polygon":
            return [outline(label, places[0])]
        case "MultiPolygon":
            return [outline(label, [place for polygon in places for place in polygon[0]])]
    raise ValueError(f"a {kind} is not read")
