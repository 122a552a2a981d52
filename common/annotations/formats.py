"""Telling a file's format from its content."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from .. import files
from ..errors import UserError
from ..images import is_image
from .cell_counter import read_cell_counter
from .coco import read_coco
from .cvat import read_cvat
from .geojson import read_geojson
from .label_studio import read_label_studio
from .labelme import read_labelme
from .masks import read_mask
from .record import Annotated, BoxFormat, expecting
from .table import read_object_table
from .via import read_via
from .voc import read_voc
from .yolo import read_lines

Reader = Callable[[Any, Path], list[Annotated]]

# Of two files for one image, the earlier kind is read. Images come last.
LABEL_SUFFIXES = (".xml", ".json", ".geojson", ".txt", ".tsv", ".csv")
_XML_ROOTS: dict[str, Reader] = {
    "annotation": read_voc,
    "annotations": read_cvat,
    "cellcounter_marker_file": read_cell_counter,
}
# Each format's keys, by which a damaged file is known too.
_JSON_KEYS: dict[Reader, tuple[str, ...]] = {
    read_labelme: ("shapes", "imagePath|points|version"),
    read_via: ("filename", "regions"),
    read_coco: ("images", "annotations"),
    read_label_studio: ("original_width|annotations", "original_height|data"),
    read_geojson: ("geometry|features",),
}


def is_collection(path: Path) -> bool:
    """Return whether a file is in a format that describes many images."""
    if not path.is_file():
        return False
    if path.suffix.lower() == ".xml":
        return bool(re.search(r"<annotations[\s>]", files.read_text(path), re.IGNORECASE))
    if path.suffix.lower() == ".json":
        return _json_reader(files.read_text(path)) in (read_coco, read_via, read_label_studio)
    return False


def read_file(path: Path, box_format: BoxFormat | None = None) -> list[Annotated]:
    """Return the images that a file describes, each under the name that it states, if any."""
    suffix = path.suffix.lower()
    if is_image(path):
        return read_mask(path)
    if suffix == ".txt":
        return read_lines(path)
    if suffix in (".csv", ".tsv"):
        return read_object_table(path, box_format)

    if suffix == ".xml":
        content = _parse_xml(path)
        reader = _XML_ROOTS.get(content.tag)
        expected = f"<{content.tag}> is the root of neither Pascal VOC, CVAT nor Cell Counter"
    else:
        content = files.read_json(path)
        reader = read_geojson if content == [] else _json_reader(files.read_text(path))
        expected = "not COCO, LabelMe, VIA, Label Studio or GeoJSON"
    if reader is None:
        raise UserError(f"{path}: {expected}")
    with expecting(path):
        return reader(content, path)


def _json_reader(text: str) -> Reader | None:
    for reader, keys in _JSON_KEYS.items():
        if all(re.search(rf'"(?:{key})"\s*:', text) for key in keys):
            return reader
    return None


def _parse_xml(path: Path) -> ElementTree.Element:
    """Return the root, with all tags in lower case and without namespaces."""
    try:
        root = ElementTree.fromstring(files.read_text(path).lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path}: not valid XML ({error})") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root
