"""RefCOCO's original release: `refs(*).p` names annotations of the `instances.json` beside it."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from pathlib import Path
from typing import Any

from common import files
from common.errors import UserError
from common.pickles import read_plain_pickle
from common.split_names import split_named

from ..query import Query
from .layout import MORE_SPLITS, ImageFinder, Layout, Splits, choose_box_format, labelled

PLACES = {
    "unc": "refcoco/refs(unc).p",
    "unc+": "refcoco+/refs(unc).p",
    "gref": "refcocog/refs(google).p",
    "gref_umd": "refcocog/refs(umd).p",
}


def find_refs(root: Path) -> dict[str, Path]:
    """Return each dataset's file. The folder may be a dataset's own, or hold several."""
    found: dict[str, Path] = {}
    for dataset, place in PLACES.items():
        for file in (root / place, root.resolve().parent / place):
            if file.is_file() and root.resolve() in file.resolve().parents:
                found.setdefault(dataset, file)
    return found


def read_refs(path: Path, layout: Layout) -> Splits:
    box_format = choose_box_format("xywh", layout, str(path))
    listing = path.with_name("instances.json")
    names, boxes = _read_instances(listing)
    refs = read_plain_pickle(path)
    if not isinstance(refs, list):
        raise UserError(f"{path}: expected a list of refs")

    images = ImageFinder(path.resolve().parents[:2], layout)
    splits: Splits = defaultdict(list)
    for number, ref in enumerate(refs, 1):
        where = f"{path}, row {number}"
        try:
            split = str(ref["split"])
            phrases = [str(sentence["sent"]) for sentence in ref["sentences"]]
            name = names.get(ref["image_id"])
            box = boxes.get(ref["ann_id"])
        except (KeyError, TypeError):
            raise UserError(
                f"{where}: a ref needs split, image_id, ann_id, and sentences with `sent`"
            ) from None

        if name is None or box is None:
            missing = f"image {ref['image_id']} or annotation {ref['ann_id']}"
            query = Query("", path, where, problem=f"{where}: {listing.name} lacks {missing}")
        else:
            query = Query(name, images.find(name), where, benchmark="refcoco")
            query = labelled(query, box, box_format, layout)

        split = split_named(split, MORE_SPLITS) or split
        splits[split] += [dataclasses.replace(query, phrase=phrase) for phrase in phrases]
    return splits


def _read_instances(path: Path) -> tuple[dict[Any, str], dict[Any, Any]]:
    """Return a COCO file's image names and its boxes, each by id."""
    instances = files.read_json(path)
    try:
        names = {image["id"]: image["file_name"] for image in instances["images"]}
        boxes = {annotation["id"]: annotation["bbox"] for annotation in instances["annotations"]}
    except (KeyError, TypeError):
        raise UserError(
            f"{path}: expected `images` with id and file_name, `annotations` with id and bbox"
        ) from None
    return names, boxes
