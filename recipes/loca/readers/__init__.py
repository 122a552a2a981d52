"""Counting datasets as their owners ship them. The layout is recognised from the files."""

from __future__ import annotations

import dataclasses
import os
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from common import files
from common.delimited import to_number
from common.errors import UserError
from common.images import is_image
from common.split_names import split_named, unclear_split
from common.tables import Row, is_table, read_table

from ..scene import Scene, require_few_exemplars, to_array
from .categories import to_scenes
from .coco import is_coco, read_coco, read_coco_folder
from .fsc147 import is_fsc147, read_fsc147
from .paired import read_paired
from .records import Splits, by_folders
from .table import boxes_in, read_rows


def read_dataset(
    source: str, category: str | None = None, trained_on: str | None = None
) -> dict[str, list[Scene]]:
    """Return the scenes of each split that the data has. Data without splits is all "train".

    Without a `category`, the class is the one that the model was `trained_on`, or the only one.
    """
    path = Path(source).expanduser()
    if path.is_file() and path.suffix.lower() == ".json" and is_coco(path):
        splits = by_folders(read_coco(path, path.parent), path)
    elif is_table(source):
        splits = read_rows(read_table(source))
    elif path.is_dir():
        splits = _read_folder(path)
    elif path.exists():
        raise UserError(f"{source}: not a table or a COCO file")
    else:
        raise UserError(f"{source}: no such file or folder")

    filled = {split: items for split, items in splits.items() if items}
    if not filled:
        raise UserError(
            f"{source}: no dataset found; docs/object_counting.md shows the layouts that are read"
        )
    return to_scenes(filled, category, trained_on, source)


def read_inputs(source: str) -> list[Scene]:
    """Return the unlabelled scenes of an image, a folder, or a table that may give exemplars."""
    if is_table(source):
        by_image: dict[str, list[Row]] = defaultdict(list)
        for row in read_table(source):
            by_image[row.name].append(row)
        return [
            Scene(name, rows[0].image, rows[0].where, boxes=boxes_in(rows))
            for name, rows in by_image.items()
        ]

    path = Path(source).expanduser()
    if not path.is_dir():
        return [Scene(path.name, path, str(path))]
    images = list(filter(is_image, files.walk(path)))
    if not images:
        raise UserError(f"{source}: no images in this folder")
    return [Scene(files.name_in(path, image), image, str(image)) for image in images]


def parse_boxes(words: list[str]) -> np.ndarray:
    """Return [K, 4] from `--boxes`: numbers in fours, however separated, or a text file of them."""
    where = "--boxes"
    text = " ".join(words)
    # Path's own test fails on a long list of numbers.
    if len(words) == 1 and os.path.isfile(words[0]):  # noqa: PTH113
        where = words[0]
        text = files.read_text(Path(where))

    found = re.findall(r"[^\s,;\[\]()]+", text)
    require_few_exemplars(len(found) // 4, where)
    numbers = [to_number(word, where) for word in found]
    if not numbers or len(numbers) % 4:
        raise UserError(
            f"{where}: expected x1,y1,x2,y2 for each box, but found {len(numbers)} number(s)"
        )
    return to_array(np.reshape(numbers, (-1, 4)), 4, where, "boxes")


def _read_folder(root: Path) -> Splits:
    for inner in (root / "CARPK_devkit" / "data", root / "data"):
        if (inner / "ImageSets").is_dir():
            root = inner
    if is_fsc147(root):
        return read_fsc147(root)

    entries = files.visible(root)
    folders = {path.name.lower(): path for path in entries if path.is_dir()}
    images = folders.get("images") or folders.get("jpegimages")
    labels = folders.get("annotations") or folders.get("dots")

    # The labels that this folder has itself.
    coco = read_coco_folder(root, labels)
    splits: Splits = defaultdict(list, coco)
    if not coco and images and labels:
        splits |= read_paired(images, labels, folders.get("imagesets"))
    elif not coco and any(path.suffix.lower() == ".xml" for path in entries):
        return read_paired(root, root, None)

    # Split folders hold datasets of their own, unless a COCO file out here describes them.
    marked = set()
    for name, folder in folders.items():
        split = split_named(name)
        if split is None or split in coco:
            continue
        for items in _read_folder(folder).values():
            splits[split] += items
            marked.add(split)

    if "train" in marked:
        for name, folder in folders.items():
            is_other = not split_named(name) and folder != labels
            if is_other and any(map(is_image, files.walk(folder))):
                raise unclear_split(root, f"{folder.name}/")
    if images and not splits:
        raise UserError(
            f"{root}: there are images, but no `annotations` folder or COCO file beside them"
        )
    return splits or _read_slides(root, list(folders.values()))


def _read_slides(root: Path, folders: list[Path]) -> Splits:
    """Read a folder for each slide or session, each with its own images and labels."""
    splits: Splits = defaultdict(list)
    unread = []
    for folder in folders:
        inside = _read_folder(folder)
        if not inside:
            unread.append(folder)
        for split, items in inside.items():
            for item in items:
                splits[split].append(dataclasses.replace(item, name=f"{folder.name}/{item.name}"))

    for folder in unread:
        if splits and any(map(is_image, files.walk(folder))):
            raise UserError(f"{root}: {folder.name}/ has images but no labels, unlike the others")
    return splits
