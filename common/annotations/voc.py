"""Pascal VOC: an XML file for each image."""

from __future__ import annotations

import math
from pathlib import Path
from xml.etree.ElementTree import Element

from ..delimited import to_number
from .record import Annotated, Mark, box, number, outline, point

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(root: Element, path: Path) -> list[Annotated]:
    record = Annotated((root.findtext("filename") or "").strip(), str(path))
    with record.reading("size"):
        record.state_size(root.findtext("size/width"), root.findtext("size/height"))

    for count, entry in enumerate(root.iter("object"), 1):
        with record.reading(f"object {count}"):
            if entry.findtext("deleted") != "1":
                record.marks.append(_mark(entry, f"{path}, object {count}"))
    return [record]


def _mark(entry: Element, where: str) -> Mark:
    label = entry.findtext("name")
    if entry.find("bndbox") is None:
        if entry.find("robndbox") is not None:  # roLabelImg's
            numbers = [entry.findtext(f"robndbox/{tag}") for tag in ("cx", "cy", "w", "h")]
            degrees = math.degrees(number(entry.findtext("robndbox/angle") or 0))
            return box(label, numbers, "cxcywh", degrees)
        if entry.find("point") is not None:
            return point(label, entry.findtext("point/x"), entry.findtext("point/y"))
        if entry.find("polygon/pt") is not None:  # MIT's LabelMe
            places = entry.findall("polygon/pt")
            return outline(label, [(place.findtext("x"), place.findtext("y")) for place in places])

    corners = [to_number(entry.findtext(f"bndbox/{tag}"), f"{where}, {tag}") for tag in _CORNERS]
    return box(label, corners, "xyxy")
