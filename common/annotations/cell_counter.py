"""The marker files of Fiji's Cell Counter: an XML file for each image."""

from __future__ import annotations

from pathlib import Path
from xml.etree.ElementTree import Element

from .record import Annotated, point


def read_cell_counter(root: Element, path: Path) -> list[Annotated]:
    name = root.findtext("image_properties/image_filename") or ""
    record = Annotated(name.strip(), str(path))
    for kind in root.iter("marker_type"):
        label = kind.findtext("name") or f"Type {(kind.findtext('type') or '').strip()}"
        for count, marker in enumerate(kind.findall("marker"), 1):
            with record.reading(f"{label}, marker {count}"):
                x, y = marker.findtext("markerx"), marker.findtext("markery")
                record.marks.append(point(label, x, y))
    return [record]
