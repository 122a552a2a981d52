"""A text file for each image, with a line for each object: YOLO's, CARPK's, or x and y."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from .. import files
from ..errors import UserError, first_line
from .columns import are_fractions
from .record import Annotated, Mark, box, expecting, number, outline, pairs, point

NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")


def read_lines(path: Path) -> list[Annotated]:
    """A YOLO file's labels are its class numbers, for which `class_names` has the names."""
    record = Annotated("", str(path))
    rows = {}
    for count, text in enumerate(files.read_text(path).split("\n"), 1):
        words = re.findall(r"[^\s;]+", re.sub(r",\s", " ", text.partition("#")[0]))
        if len(words) == 1:
            words = words[0].split(",")
        with record.reading(f"line {count}"):
            if words:
                rows[count] = [number(word) for word in words]

    like_yolo = [row for row in rows.values() if len(row) >= 5 and are_fractions(row[1:5])]
    record.in_fractions = 2 * len(like_yolo) > len(rows)
    are_points = all(len(row) == 2 for row in rows.values())

    for count, row in rows.items():
        with record.reading(f"line {count}"):
            if record.in_fractions:
                record.marks.append(_yolo_mark(row))
            elif are_points:
                record.marks.append(point("", *row))
            elif len(row) < 4 or row[0] > row[2] or row[1] > row[3]:
                raise ValueError(
                    "expected x1 y1 x2 y2 in pixels, or YOLO's class, centre and size in fractions"
                )
            else:
                record.marks.append(box("", row[:4], "xyxy"))
    return [record]


def _yolo_mark(row: list[float]) -> Mark:
    label, values = f"{row[0]:g}", row[1:]
    if len(values) < 4 or not row[0].is_integer():
        raise ValueError("expected YOLO's class number, centre and size")

    # After a box may come a confidence, or key points that each end in a visibility of 0 to 2.
    has_key_points = len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2}
    if len(values) < 6 or has_key_points:
        return box(label, values[:4], "cxcywh")
    return outline(label, pairs(values[: len(values) // 2 * 2]))


def read_settings(folder: Path) -> dict[str, Any]:
    """Return the content of a folder's data.yaml, whatever its name, or nothing."""
    for path in files.visible(folder):
        if path.suffix.lower() not in (".yaml", ".yml") or not path.is_file():
            continue
        text = files.read_text(path)
        if re.search(r"(?m)^names *:", text):
            try:
                content = yaml.load(text, yaml.BaseLoader)
            except (yaml.YAMLError, RecursionError) as error:
                raise UserError(f"{path}: not valid YAML ({first_line(error)})") from None
            with expecting(path):
                return dict(content)
    return {}


def class_names(folders: Sequence[Path]) -> dict[str, str]:
    """Return the names by class number, from the first of the folders that lists them."""
    for folder in folders:
        names = read_settings(folder).get("names")
        listing = next((folder / name for name in NAME_FILES if (folder / name).is_file()), None)
        if listing and not names:
            names = [name for name in files.read_text(listing).split("\n") if name.strip()]

        if isinstance(names, list):
            names = dict(enumerate(names))
        if isinstance(names, dict):
            return {str(key): files.composed(str(name).strip()) for key, name in names.items()}
    return {}


def listed_splits(root: Path) -> dict[str, str]:
    """Return the split of each image's file name, as the lists or folders in data.yaml give it."""
    settings = read_settings(root)
    splits: dict[str, str] = {}
    for split in ("train", "val", "test"):
        entries = settings.get(split) or []
        for entry in entries if isinstance(entries, list) else [entries]:
            place = root / str(entry).replace("\\", "/").removeprefix("../")
            if not place.resolve().is_relative_to(root.resolve()):
                continue
            names = []
            if place.is_dir():
                names = [path.name for path in files.walk(place)]
            elif place.is_file():
                names = [
                    re.split(r"[/\\]", line)[-1] for line in files.read_text(place).split("\n")
                ]
            splits = {files.composed(name.strip()): split for name in names} | splits
    return splits
