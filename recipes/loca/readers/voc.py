"""Pascal VOC: an XML file for each image."""

from __future__ import annotations

import math
from collections import defaultdict
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from common import files
from common.delimited import to_number
from common.errors import UserError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(path: Path) -> dict[str, Any]:
    try:
        root = ElementTree.fromstring(files.read_text(path).lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path}: not valid XML ({error})") from None

    width = to_number(root.findtext("size/width") or 0, f"{path}, size")
    height = to_number(root.findtext("size/height") or 0, f"{path}, size")
    size = None
    if 0 < width * height < math.inf:
        size = int(width), int(height)

    boxes = defaultdict(list)
    for number, entry in enumerate(root.findall("object"), 1):
        where = f"{path}, object {number}"
        box = [to_number(entry.findtext(f"bndbox/{tag}"), f"{where}, {tag}") for tag in _CORNERS]
        label = entry.findtext("name") or ""
        boxes[label.strip()].append(box)
    return {"size": size, "boxes": boxes}
