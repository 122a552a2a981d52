"""Counting datasets as their owners ship them. The layout is recognised from the files."""

from __future__ import annotations

import dataclasses
import os
import re
from pathlib import Path

import numpy as np

from common import files
from common.annotations import Hints, read_annotations
from common.annotations.columns import IMAGE_COLUMNS
from common.annotations.placing import to_upright_pixels
from common.annotations.table import has_shapes, read_rows
from common.delimited import to_number
from common.errors import UserError
from common.images import images_among
from common.tables import is_table, read_table

from ..scene import Scene, require_few_exemplars, to_array
from .categories import choose_category, to_scene, to_scenes
from .fsc147 import is_fsc147, read_fsc147

NO_HINTS = Hints()


def read_dataset(
    source: str, category: str | None = None, trained_on: str | None = None, hints: Hints = NO_HINTS
) -> dict[str, list[Scene]]:
    """Return the scenes of each split that the data has. Data without splits is all "train".

    Without a `category`, the class is the one that the model was `trained_on`, or the only one.
    """
    path = Path(source).expanduser()
    if is_fsc147(path):
        choose_category([], category, trained_on, source)  # it has no classes
        splits = {split: scenes for split, scenes in read_fsc147(path).items() if scenes}
    else:
        splits = to_scenes(read_annotations(source, hints), category, trained_on, source)

    if not splits:
        raise UserError(f"{source}: no dataset found; docs/data.md shows the layouts that are read")
    return splits


def read_inputs(source: str, hints: Hints = NO_HINTS) -> list[Scene]:
    """Return the unlabelled scenes of an image, a folder, or a table that may give exemplars."""
    if is_table(source):
        return _table_inputs(source, hints)

    path = Path(source).expanduser()
    if not path.is_dir():
        return [Scene(path.name, path, str(path))]
    images = images_among(files.walk(path))
    if not images:
        raise UserError(f"{source}: no images in this folder")
    return [Scene(files.name_in(path, image), image, str(image)) for image in images]


def _table_inputs(source: str, hints: Hints) -> list[Scene]:
    rows = list(read_table(source, IMAGE_COLUMNS))
    if not rows or not has_shapes(rows[0].values):
        return list({row.name: Scene(row.name, row.image, row.where) for row in rows}.values())

    records = read_rows(rows, hints.box_format, source)
    to_upright_pixels(records, hints.frame)
    scenes = [to_scene(record, "all") for record in records]
    return [dataclasses.replace(scene, points=scene.points[:0], category="") for scene in scenes]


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
