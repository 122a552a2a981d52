"""A label file for each image, of the same name: VOC's XML, CARPK's text, or an image of dots."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from common import files
from common.errors import UserError
from common.images import is_image
from common.inspecting import inspect_all, passed
from common.split_names import split_named

from ..scene import Scene
from .carpk import read_carpk
from .dots import read_dots
from .records import Boxed, Splits, by_folders
from .voc import read_voc


def read_paired(images: Path, labels: Path, image_sets: Path | None) -> Splits:
    image_files = {_key(path, images): path for path in files.walk(images) if is_image(path)}
    label_files = _label_files(labels, with_dots=labels != images)
    contents = inspect_all(list(label_files.values()), _read_label, "labels 1", lambda path: [path])
    marks_of = dict(zip(label_files, contents, strict=True))

    def item(key: str, listed_in: str = "") -> Scene | Boxed:
        image = image_files.get(key)
        label = label_files.get(key)
        name = files.name_in(images, image) if image else key
        where = str(label or listed_in)
        is_carpk = bool(listed_in and label and label.suffix == ".txt")
        boxed = Boxed(name, image or images / key, where, official=is_carpk)

        try:
            if image is None:
                raise UserError(f"{where}: its image is missing: there is no {key}.* in {images}")
            if label is None:
                raise UserError(
                    f"{image}: its annotation is missing: there is no {key}.* in {labels}"
                )
            marks = passed(marks_of[key])
        except UserError as error:
            boxed.problem = str(error)
            return boxed

        if marks["size"]:
            boxed.size = tuple(marks["size"])
        if "points" in marks:
            return Scene(name, image, where, np.reshape(marks["points"], (-1, 2)), size=boxed.size)
        boxed.boxes = marks["boxes"]
        return boxed

    lists = _split_lists(image_sets) if image_sets else {}
    if not lists:
        # Tools leave notes such as classes.txt among the labels; those name no image.
        labelled = [key for key, path in label_files.items() if path.suffix.lower() != ".txt"]
        return by_folders([item(key) for key in sorted({*image_files, *labelled})], images)

    splits: Splits = {split: [] for split in lists}
    for split, path in lists.items():
        for number, line in enumerate(files.read_text(path).split("\n"), 1):
            key = line.strip().replace("\\", "/")
            if key:
                splits[split].append(item(key, f"{path}, line {number}"))
    return splits


def _key(path: Path, folder: Path) -> str:
    return files.name_in(folder, path).rpartition(".")[0]


def _label_files(folder: Path, with_dots: bool) -> dict[str, Path]:
    found = [
        path
        for path in files.walk(folder)
        if path.suffix.lower() in (".xml", ".txt") or (with_dots and is_image(path))
    ]
    found.sort(key=lambda path: path.suffix.lower() == ".xml")  # of two files, the XML one counts
    return {_key(path, folder): path for path in found}


def _split_lists(folder: Path) -> dict[str, Path]:
    """Return the file in ImageSets/ that lists each split's images."""
    if (folder / "Main").is_dir():
        folder = folder / "Main"
    lists = {}
    for path in reversed(files.visible(folder)):
        split = split_named(path.stem)
        if split:
            lists[split] = path

    if "train" not in lists and (folder / "trainval.txt").is_file():
        lists.pop("val", None)  # it is part of trainval
        return {"train": folder / "trainval.txt"} | lists
    return lists


def _read_label(path: Path) -> dict[str, Any]:
    """Return the image's `size`, if the file states it, and `boxes` by class or `points`."""
    if is_image(path):
        return read_dots(path)
    if path.suffix.lower() == ".xml":
        return read_voc(path)
    return read_carpk(path)
