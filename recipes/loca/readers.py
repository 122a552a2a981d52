"""Counting datasets as their owners ship them. The layout is recognised from the files that are there."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from scipy import ndimage

from common import files
from common.delimited import to_number
from common.errors import UserError
from common.images import ImageSource, is_image, open_image
from common.inspecting import inspect_all, passed
from common.split_names import split_named, splits_of_paths, unclear_split
from common.tables import Row, is_table, read_table

from .model import require_few_exemplars
from .scene import Scene, centres, to_array

log = logging.getLogger(__name__)

FSC147_LABELS, FSC147_SPLITS, FSC147_IMAGES = (
    "annotation_FSC147_384.json",
    "Train_Test_Val_FSC_147.json",
    "images_384_VarV2",
)
_CORNERS = ("x1", "y1", "x2", "y2")
_IMAGE_FOLDERS, _LABEL_FOLDERS = ("images", "jpegimages"), ("annotations", "dots")


@dataclass
class _Boxed:
    """A picture in which every object has a box and a class."""

    name: str
    image: ImageSource
    where: str
    boxes: dict[str, list[list[float]]] = field(default_factory=lambda: defaultdict(list))
    size: tuple[int, int] | None = None
    problem: str | None = None
    official: bool = False


Splits = dict[str, list[Any]]  # "train", "val" or "test" -> its `Scene`s or `_Boxed`s


def read_dataset(
    source: str, category: str | None = None, trained_on: str | None = None
) -> dict[str, list[Scene]]:
    """Return the scenes of each split that the data has. Data without splits is all "train".

    Without a `category`, the class is the one that the model was `trained_on`, or the only one that there is.
    """
    path = Path(source).expanduser()
    if path.is_file() and path.suffix.lower() == ".json" and _is_coco(path):
        splits = _by_folders(_read_coco(path, path.parent), path)
    elif is_table(source):
        splits = _read_rows(read_table(source))
    elif path.is_dir():
        splits = _read_folder(path)
    else:
        raise UserError(
            f"{source}: {'not a table or a COCO file' if path.exists() else 'no such file or folder'}"
        )
    if not any(splits.values()):
        raise UserError(
            f"{source}: no dataset found; docs/object_counting.md shows the layouts that are read"
        )
    return _choose_category(
        {split: items for split, items in splits.items() if items}, category, trained_on, source
    )


def parse_boxes(words: list[str]) -> np.ndarray:
    """Return [K, 4] from `--boxes`: numbers in fours, however they are separated, or a text file of them."""
    where, text = "--boxes", " ".join(words)
    if len(words) == 1 and os.path.isfile(words[0]):  # noqa: PTH113 (Path's own fails on a long list of numbers)
        where, text = words[0], files.read_text(Path(words[0]))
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
        root = inner if (inner / "ImageSets").is_dir() else root
    if any((root / name).exists() for name in (FSC147_LABELS, FSC147_SPLITS, FSC147_IMAGES)):
        return _read_fsc147(root)
    entries = files.visible(root)
    folders = {path.name.lower(): path for path in entries if path.is_dir()}
    images, labels = (
        next((folders[n] for n in names if n in folders), None)
        for names in (_IMAGE_FOLDERS, _LABEL_FOLDERS)
    )

    coco = _read_coco_folder(root, labels)
    splits: Splits = defaultdict(list, coco)
    if not coco and images and labels:
        splits |= _read_paired(images, labels, folders.get("imagesets"))
    elif not coco and any(path.suffix.lower() == ".xml" for path in entries):
        return _read_paired(root, root, None)

    # Split folders hold datasets of their own, unless a COCO file out here describes them.
    has_own, marked = bool(splits), set()
    for name, folder in folders.items():
        if (split := split_named(name)) and split not in coco and (inside := _read_folder(folder)):
            splits[split] += [item for items in inside.values() for item in items]
            marked.add(split)
    if "train" in marked:
        others = (
            folder for name, folder in folders.items() if not split_named(name) and folder != labels
        )
        if stray := next(
            (folder for folder in others if any(map(is_image, files.walk(folder)))), None
        ):
            raise unclear_split(root, f"{stray.name}/")
    if not (has_own or marked) and images:
        raise UserError(
            f"{root}: there are images, but no `annotations` folder or COCO file beside them"
        )
    return splits


def _by_folders(items: list[Any], source: Path) -> Splits:
    """Divide images by the split folders in their names, such as images/test/."""
    splits: Splits = defaultdict(list)
    for item, split in zip(
        items, splits_of_paths([item.name for item in items], source), strict=True
    ):
        splits[split or "train"].append(item)
    return splits


def _read_fsc147(root: Path) -> Splits:
    for name in (FSC147_LABELS, FSC147_SPLITS):
        if not (root / name).is_file():
            raise UserError(
                f"{root / name}: no such file. It is not in FSC147's image archive, but in the data folder of "
                "github.com/cvlab-stonybrook/LearningToCountEverything"
            )
    records, lists = files.read_json(root / FSC147_LABELS), files.read_json(root / FSC147_SPLITS)
    if not isinstance(records, dict):
        raise UserError(f"{root / FSC147_LABELS}: expected a record for each image name")
    if not isinstance(lists, dict) or not all(isinstance(names, list) for names in lists.values()):
        raise UserError(f"{root / FSC147_SPLITS}: expected a list of image names for each split")

    def scene(name: str) -> Scene:
        image, where = root / FSC147_IMAGES / name, f"{root / FSC147_LABELS}, entry {name}"
        try:
            boxes = [
                [*corners[0], *corners[2]]
                for corners in records[name].get("box_examples_coordinates", [])
            ]
            points = to_array(records[name]["points"], 2, where, "`points`")
            return Scene(name, image, where, points, to_array(boxes, 4, where, "the boxes"))
        except UserError as error:
            return Scene(name, image, where, problem=str(error))
        except (AttributeError, LookupError, TypeError):
            needs = "needs `points`, and four [x, y] corners for each of `box_examples_coordinates`"
            return Scene(
                name, image, where, problem=f"{where}: {needs if name in records else 'is missing'}"
            )

    return {
        split: [
            dataclasses.replace(scene(str(name)), official=True) for name in lists.get(split, [])
        ]
        for split in ("train", "val", "test")
    }


def _read_paired(images: Path, labels: Path, image_sets: Path | None) -> Splits:
    """A label file for each picture, of the same name: Pascal VOC's XML, CARPK's text, or a picture of dots."""
    pictures = {_key(path, images): path for path in files.walk(images) if is_image(path)}
    suffixes = (".xml", ".txt")
    found = [
        p
        for p in files.walk(labels)
        if p.suffix.lower() in suffixes or (is_image(p) and labels != images)
    ]
    label_files = {
        _key(path, labels): path for path in sorted(found, key=lambda p: p.suffix.lower() == ".xml")
    }
    contents = inspect_all(list(label_files.values()), _read_label, "labels 1", lambda path: [path])
    read = dict(zip(label_files, contents, strict=True))

    def item(key: str, listed_in: str) -> Scene | _Boxed:
        picture, label = pictures.get(key), label_files.get(key)
        name = files.name_in(images, picture) if picture else key
        is_carpk = bool(listed_in and label and label.suffix == ".txt")
        boxed = _Boxed(name, picture or images / key, str(label or listed_in), official=is_carpk)
        try:
            if picture is None:
                raise UserError(
                    f"{boxed.where}: its image is missing: there is no {key}.* in {images}"
                )
            if label is None:
                raise UserError(
                    f"{picture}: its annotation is missing: there is no {key}.* in {labels}"
                )
            marks = passed(read[key])
            boxed.size = tuple(marks["size"]) if marks["size"] else None
            if "points" in marks:
                return Scene(
                    name, picture, str(label), np.reshape(marks["points"], (-1, 2)), size=boxed.size
                )
            boxed.boxes = marks["boxes"]
        except UserError as error:
            boxed.problem = str(error)
        return boxed

    lists = _split_lists(image_sets) if image_sets else {}
    if not lists:
        # Tools leave notes such as classes.txt among the labels; those name no picture.
        orphans = [key for key, path in label_files.items() if path.suffix.lower() != ".txt"]
        return _by_folders([item(key, "") for key in sorted({*pictures, *orphans})], images)
    splits: Splits = {}
    for split, path in lists.items():
        lines = [
            (number, line.strip())
            for number, line in enumerate(files.read_text(path).split("\n"), 1)
        ]
        splits[split] = [
            item(line.replace("\\", "/"), f"{path}, line {number}")
            for number, line in lines
            if line
        ]
    return splits


def _key(path: Path, folder: Path) -> str:
    return files.name_in(folder, path).rpartition(".")[0]


def _split_lists(image_sets: Path) -> dict[str, Path]:
    folder = image_sets / "Main" if (image_sets / "Main").is_dir() else image_sets
    lists = {
        split: path for path in reversed(files.visible(folder)) if (split := split_named(path.stem))
    }
    if "train" not in lists and (folder / "trainval.txt").is_file():
        lists = {"train": folder / "trainval.txt"} | {
            split: path for split, path in lists.items() if split == "test"
        }
    return lists


def _read_label(path: Path) -> dict[str, Any]:
    """Return the `size` of the image, if the file states it, and its `boxes` by class or its `points`."""
    if is_image(path):
        return _read_dots(path)
    return _read_voc(path) if path.suffix.lower() == ".xml" else _read_carpk(path)


def _read_voc(path: Path) -> dict[str, Any]:
    content = files.read_bytes(path)
    try:
        try:
            root = ElementTree.fromstring(content)
        except ElementTree.ParseError:  # saved in another encoding than it declares
            root = ElementTree.fromstring(files.read_text(path).lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path}: not valid XML ({error})") from None
    width, height = (
        to_number(root.findtext(f"size/{side}") or 0, f"{path}, size")
        for side in ("width", "height")
    )
    boxes = defaultdict(list)
    for number, entry in enumerate(root.findall("object"), 1):
        where = f"{path}, object {number}"
        box = [
            to_number(entry.findtext(f"bndbox/{tag}"), f"{where}, {tag}")
            for tag in ("xmin", "ymin", "xmax", "ymax")
        ]
        boxes[(entry.findtext("name") or "").strip()].append(box)
    return {
        "size": (int(width), int(height)) if 0 < width * height < np.inf else None,
        "boxes": boxes,
    }


def _read_carpk(path: Path) -> dict[str, Any]:
    boxes = defaultdict(list)
    for number, line in enumerate(files.read_text(path).split("\n"), 1):
        if words := re.findall(r"[^\s,;]+", line):
            box = [to_number(word, f"{path}, line {number}") for word in words[:4]]
            if len(box) < 4 or all(0 < value <= 1 for value in box[1:]):
                raise UserError(
                    f"{path}, line {number}: expected x1 y1 x2 y2 in pixels (YOLO's fractions are not read)"
                )
            boxes[""].append(box)
    return {"size": None, "boxes": boxes}


def _read_dots(label: Path) -> dict[str, Any]:
    dots = open_image(label)
    brightness = np.asarray(dots).max(-1)
    # JPEG leaves faint noise around a dot, while a lossless mask may mark dots with 1.
    marked = brightness > (
        128 if label.suffix.lower() in (".jpg", ".jpeg") else brightness.max() // 2
    )
    if marked.mean() > 0.5:
        raise UserError(f"{label}: expected bright dots on black, but most of it is bright")
    blobs, count = ndimage.label(marked, np.ones((3, 3)))
    if count and np.median(np.bincount(blobs[marked])[1:]) > 1:  # dots were painted with a brush
        rows_columns = np.array(ndimage.center_of_mass(marked, blobs, range(1, count + 1)))
    else:  # a pixel each, even where two touch
        rows_columns = np.argwhere(marked)
    return {"size": dots.size, "points": (rows_columns[:, ::-1] + 0.5).tolist()}


def _is_coco(path: Path) -> bool:
    text = files.read_text(path)
    return text.lstrip().startswith("{") and '"images"' in text and '"annotations"' in text


def _read_coco_folder(root: Path, labels: Path | None) -> Splits:
    candidates = [
        p
        for folder in (root, labels)
        if folder
        for p in files.visible(folder)
        if p.suffix.lower() == ".json"
    ]
    # The official download keeps captions and key points beside the instances.
    candidates = [path for path in candidates if path.name.startswith("instances")] or candidates
    sources: dict[str, Path] = {}
    for path in filter(_is_coco, candidates):
        split = next(filter(None, map(split_named, re.findall("[A-Za-z]+", path.stem))), "")
        if sources.setdefault(split, path) != path:
            raise UserError(
                f"{sources[split]} and {path} could both be the {split or 'train'} split; give one as --data"
            )
    splits: Splits = defaultdict(list)
    if unnamed := sources.pop("", None):
        if "train" in sources:
            raise unclear_split(root, unnamed.name)
        splits |= _by_folders(_read_coco(unnamed, root), unnamed)
    for split, path in sources.items():
        splits[split] += _read_coco(path, root)
    return splits


def _read_coco(path: Path, root: Path) -> list[_Boxed]:
    content, place = files.read_json(path), "the top level"
    try:
        names = {entry["id"]: str(entry["name"]) for entry in content.get("categories", [])}
        subset = path.stem.removeprefix("instances_")  # instances_val2017.json -> val2017/
        folders = [
            base / inner
            for base in (root, root.parent)
            for inner in (subset, f"images/{subset}", "images", "")
        ]
        listed = [entry["file_name"].replace("\\", "/") for entry in content["images"]]
        folder = max(
            folders, key=lambda folder: sum((folder / name).is_file() for name in listed[:20])
        )
        pictures = {}
        for index, (entry, name) in enumerate(zip(content["images"], listed, strict=True)):
            place = f"images[{index}]"
            size = (int(entry["width"]), int(entry["height"])) if entry.get("width") else None
            pictures[entry["id"]] = _Boxed(
                name, folder / name, f"{path}, image {entry['id']} ({name})", size=size
            )
        crowds = 0
        for index, entry in enumerate(content["annotations"]):
            place = f"annotations[{index}]"
            x, y, width, height = map(float, entry["bbox"])
            crowds += bool(entry.get("iscrowd"))
            if not entry.get("iscrowd"):
                label = names.get(entry.get("category_id"), str(entry.get("category_id", "")))
                pictures[entry["image_id"]].boxes[label].append([x, y, x + width, y + height])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        raise UserError(f"{path}, {place}: not COCO's format ({cause})") from None
    if crowds:
        log.warning(f"{path}: {crowds} crowd region(s) have no count and are left out")
    return list(pictures.values())


def _read_rows(rows: Iterable[Row]) -> Splits:
    """A row for each picture, with `points` or `boxes`; or for each object, with `x, y` or `x1, y1, x2, y2`."""
    grouped: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        grouped[row.split or "train", row.name].append(row)
    splits: Splits = defaultdict(list)
    for (split, name), group in grouped.items():
        first = group[0]
        has_points = bool(first.values.keys() & {"points", "x"})
        if not has_points and not first.values.keys() & {"boxes", "x1"}:
            raise UserError(
                f"{first.where}: no `points`, `boxes`, `x, y` or `x1, y1, x2, y2` columns"
            )
        where = first.where if len(group) == 1 else f"{first.where} and the later rows of {name}"
        boxed = _Boxed(name, first.image, where)
        try:
            if has_points:
                points = np.concatenate([_shapes(row, "points", ("x", "y")) for row in group])
                splits[split].append(
                    Scene(
                        name, first.image, where, points, np.concatenate([*map(row_boxes, group)])
                    )
                )
                continue
            for row in group:
                for box in row_boxes(row).tolist():
                    boxed.boxes[str(row.values.get("category") or "")].append(box)
        except UserError as error:
            boxed.problem = str(error)
        splits[split].append(boxed)
    return splits


def row_boxes(row: Row) -> np.ndarray:
    return _shapes(row, "boxes", _CORNERS)


def _shapes(row: Row, column: str, coordinates: tuple[str, ...]) -> np.ndarray:
    listed = row.values.get(column)
    if any(row.values.get(name) is not None for name in coordinates):
        listed = [[row.number(name) for name in coordinates]]
    elif isinstance(listed, str):
        try:
            listed = json.loads(listed)
        except (ValueError, RecursionError):
            listed = "not a list"
    return to_array(listed, len(coordinates), row.where, f"`{column}`")


def _choose_category(
    splits: Splits, category: str | None, trained_on: str | None, source: str
) -> dict[str, list[Scene]]:
    """Turn boxed pictures into scenes that count one class, all classes together, or each class in turn."""
    totals: Counter[str] = Counter()
    for item in (item for items in splits.values() for item in items if isinstance(item, _Boxed)):
        totals.update({label: len(boxes) for label, boxes in item.boxes.items()})
    listing = (
        ", ".join(f"{label or 'unnamed'} {count}" for label, count in totals.most_common(20))
        or "none"
    )
    if category is None and trained_on and trained_on in (*totals, "all", "each"):
        category = trained_on
    elif category is None and len(totals) > 1:
        raise UserError(
            f"{source} has several classes ({listing}); choose with --category NAME, all or each"
        )
    elif category is None or (category == "commonest" and category not in totals):
        category = totals.most_common(1)[0][0] if totals else ""
    elif category not in (*totals, "all", "each"):
        raise UserError(f"{source}: no class is named {category}; its classes are {listing}")

    def scenes(item: Scene | _Boxed) -> Iterable[Scene]:
        if isinstance(item, Scene):
            yield item
            return
        for label in (list(item.boxes) or [""]) if category == "each" else [category]:
            chosen = [
                box for name, boxes in item.boxes.items() if label in (name, "all") for box in boxes
            ]
            where = f"{item.where}, class {label}" if len(totals) > 1 else item.where
            try:
                boxes, problem = to_array(chosen, 4, where, "boxes"), item.problem
            except UserError as error:
                boxes, problem = np.zeros((0, 4)), str(error)
            yield Scene(
                item.name,
                item.image,
                where,
                centres(boxes),
                boxes,
                label,
                item.size,
                problem,
                official=item.official,
            )

    return {
        split: [scene for item in items for scene in scenes(item)]
        for split, items in splits.items()
    }
