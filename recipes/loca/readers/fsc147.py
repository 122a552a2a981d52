"""FSC147: a dot on every object, and three boxes on each image."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from common import files
from common.errors import UserError

from ..scene import Scene, to_array

LABELS = "annotation_FSC147_384.json"
SPLITS = "Train_Test_Val_FSC_147.json"
IMAGES = "images_384_VarV2"


def is_fsc147(root: Path) -> bool:
    return any((root / name).exists() for name in (LABELS, SPLITS, IMAGES))


def read_fsc147(root: Path) -> dict[str, list[Scene]]:
    for name in (LABELS, SPLITS):
        if not (root / name).is_file():
            raise UserError(
                f"{root / name}: no such file. It is not in FSC147's image archive, but in the "
                "data folder of github.com/cvlab-stonybrook/LearningToCountEverything"
            )

    records = files.read_json(root / LABELS)
    if not isinstance(records, dict):
        raise UserError(f"{root / LABELS}: expected a record for each image name")
    lists = files.read_json(root / SPLITS)
    if not isinstance(lists, dict) or not all(isinstance(names, list) for names in lists.values()):
        raise UserError(f"{root / SPLITS}: expected a list of image names for each split")

    return {
        split: [_scene(root, str(name), records) for name in lists.get(split, [])]
        for split in ("train", "val", "test")
    }


def _scene(root: Path, name: str, records: dict[str, Any]) -> Scene:
    where = f"{root / LABELS}, entry {name}"
    scene = Scene(name, root / IMAGES / name, where, official=True)
    if name not in records:
        return dataclasses.replace(scene, problem=f"{where}: is missing")

    try:
        outlines = records[name].get("box_examples_coordinates", [])
        corners = [[*outline[0], *outline[2]] for outline in outlines]
        points = to_array(records[name]["points"], 2, where, "`points`")
        boxes = to_array(corners, 4, where, "the boxes")
    except UserError as error:
        return dataclasses.replace(scene, problem=str(error))
    except (AttributeError, LookupError, TypeError):
        needs = "`points`, and four [x, y] corners for each of `box_examples_coordinates`"
        return dataclasses.replace(scene, problem=f"{where}: needs {needs}")
    return dataclasses.replace(scene, points=points, boxes=boxes)
