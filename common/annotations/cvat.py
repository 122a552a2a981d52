"""CVAT's format for images: one XML file for all images."""

from __future__ import annotations

from pathlib import Path
from xml.etree.ElementTree import Element

from ..split_names import split_named
from .record import Annotated, Mark, box, ellipse, line, outline, point


def read_cvat(root: Element, path: Path) -> list[Annotated]:
    if root.find("track") is not None:
        raise ValueError('it has the tracks of a video; export it as "CVAT for images"')

    records = []
    for image in root.findall("image"):
        name = image.attrib["name"]
        record = Annotated(name, f"{path}, image {name}")
        record.split = split_named(image.get("subset", ""))
        with record.reading():
            record.state_size(image.get("width"), image.get("height"))

        for count, shape in enumerate(image, 1):
            with record.reading(f"shape {count}"):
                if shape.tag != "tag" and shape.get("outside") != "1":
                    record.marks += _marks(shape)
        records.append(record)
    return records


def _marks(shape: Element) -> list[Mark]:
    label, degrees = shape.get("label"), shape.get("rotation")

    def values(*names: str) -> list[str]:
        return [shape.attrib[name] for name in names]

    match shape.tag:
        case "box":
            return [box(label, values("xtl", "ytl", "xbr", "ybr"), "xyxy", degrees)]
        case "mask":
            return [box(label, values("left", "top", "width", "height"), "xywh")]
        case "ellipse":
            return [ellipse(label, values("cx", "cy"), values("rx", "ry"), degrees)]
        case "polygon":
            return [outline(label, _points(shape))]
        case "polyline":
            return [line(label, _points(shape))]
        case "skeleton":
            joints = [joint for joint in shape.findall("points") if joint.get("outside") != "1"]
            return [line(label, [place for joint in joints for place in _points(joint)])]
        case "points":  # one shape holds all the clicks of a sitting
            return [point(label, x, y) for x, y in _points(shape)]
    raise ValueError(f"a {shape.tag} is not read")


def _points(shape: Element) -> list[list[str]]:
    return [place.split(",") for place in shape.attrib["points"].split(";")]
