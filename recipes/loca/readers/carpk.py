"""CARPK: a text file for each image, with a line for each box."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from common import files
from common.delimited import to_number
from common.errors import UserError


def read_carpk(path: Path) -> dict[str, Any]:
    boxes = defaultdict(list)
    for number, line in enumerate(files.read_text(path).split("\n"), 1):
        words = re.findall(r"[^\s,;]+", line)
        if not words:
            continue
        where = f"{path}, line {number}"
        box = [to_number(word, where) for word in words[:4]]
        if len(box) < 4 or all(0 < value <= 1 for value in box[1:]):
            raise UserError(
                f"{where}: expected x1 y1 x2 y2 in pixels (YOLO's fractions are not read)"
            )
        boxes[""].append(box)
    return {"size": None, "boxes": boxes}
