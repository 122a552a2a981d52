"""COCO: one JSON file for all the images of a split."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from pathlib import Path

from common import files
from common.errors import UserError
from common.split_names import split_named, unclear_split

from .records import Boxed, Splits, by_folders

log = logging.getLogger(__name__)


def is_coco(path: Path) -> bool:
    text = files.read_text(path)
    return text.lstrip().startswith("{") and '"images"' in text and '"annotations"' in text


def read_coco_folder(root: Path, labels: Path | None) -> Splits:
    """Read the COCO files in `root` and `labels`, whose names tell their splits."""
    entries = files.visible(root)
    if labels:
        entries += files.visible(labels)
    candidates = [path for path in entries if path.suffix.lower() == ".json"]
    # The official download keeps captions and key points beside the instances.
    instances = [path for path in candidates if path.name.startswith("instances")]

    sources: dict[str, Path] = {}
    for path in filter(is_coco, instances or candidates):
        words = re.findall("[A-Za-z]+", path.stem)
        split = next(filter(None, map(split_named, words)), "")
        if split in sources:
            raise UserError(
                f"{sources[split]} and {path} could both be the {split or 'train'} split; "
                "give one as --data"
            )
        sources[split] = path

    splits: Splits = defaultdict(list)
    unnamed = sources.pop("", None)
    if unnamed:
        if "train" in sources:
            raise unclear_split(root, unnamed.name)
        splits |= by_folders(read_coco(unnamed, root), unnamed)
    for split, path in sources.items():
        splits[split] += read_coco(path, root)
    return splits


def read_coco(path: Path, root: Path) -> list[Boxed]:
    content = files.read_json(path)
    images = {}
    crowds = 0
    place = "the top level"  # how far reading has come, for the message
    try:
        classes = {entry["id"]: str(entry["name"]) for entry in content.get("categories", [])}
        names = [entry["file_name"].replace("\\", "/") for entry in content["images"]]
        folder = _image_folder(path, root, names)

        for index, (entry, name) in enumerate(zip(content["images"], names, strict=True)):
            place = f"images[{index}]"
            image = Boxed(name, folder / name, f"{path}, image {entry['id']} ({name})")
            if entry.get("width"):
                image.size = int(entry["width"]), int(entry["height"])
            images[entry["id"]] = image

        for index, entry in enumerate(content["annotations"]):
            place = f"annotations[{index}]"
            x, y, width, height = map(float, entry["bbox"])
            if entry.get("iscrowd"):
                crowds += 1
                continue
            class_id = entry.get("category_id", "")
            label = classes.get(class_id, str(class_id))
            images[entry["image_id"]].boxes[label].append([x, y, x + width, y + height])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        raise UserError(f"{path}, {place}: not COCO's format ({cause})") from None

    if crowds:
        log.warning(f"{path}: {crowds} crowd region(s) have no count and are left out")
    return list(images.values())


def _image_folder(path: Path, root: Path, names: list[str]) -> Path:
    """Return the one of the usual places that has most of the first images."""
    subset = path.stem.removeprefix("instances_")  # instances_val2017.json -> val2017/
    places = [
        base / inner
        for base in (root, root.parent)
        for inner in (subset, f"images/{subset}", "images", "")
    ]
    return max(places, key=lambda folder: sum((folder / name).is_file() for name in names[:20]))
