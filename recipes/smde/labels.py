"""Semantic labels to train with: an image of Cityscapes' label ids for each frame."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common.errors import UserError
from common.images import open_map
from common.inspecting import inspect_all, passed
from common.samples import check_all

from .demo import Scene
from .frame import Frame

FOLDER = "segmentation"
CLASS_IDS = (7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33)
UNLABELLED = 255

_CLASS_OF_ID = np.full(256, UNLABELLED, np.int16)
_CLASS_OF_ID[list(CLASS_IDS)] = range(len(CLASS_IDS))


def read_classes(path: Path) -> Tensor:
    """Return each pixel's class [H, W], or `UNLABELLED`."""
    return torch.from_numpy(_CLASS_OF_ID[_read_ids(path)])


def with_labels(frames: Sequence[Frame], folder: str | None, skip_bad: bool) -> list[Frame]:
    """Return checked frames with their label files. Every process must make the same call."""
    root = Path(folder).expanduser().absolute() if folder else None
    if root and not root.is_dir():
        raise UserError(f"--labels {folder}: no such folder")

    places = _places(frames, root)
    paths = [places[frame.image.parent] / f"{frame.image.stem}.png" for frame in frames]
    results = inspect_all(paths, _inspect, "semantic labels 1", lambda path: [path])
    _refuse_train_ids([result for result in results if isinstance(result, dict)], paths[0])

    def check(index: int) -> Frame:
        frame = frames[index]
        width, height = passed(results[index])["size"]
        if not math.isclose(width / height, frame.size[0] / frame.size[1], rel_tol=0.03):
            raise UserError(
                f"{paths[index]} has {width}x{height} pixels, which is not the shape of "
                f"{frame.image} with {frame.size[0]}x{frame.size[1]}"
            )
        return dataclasses.replace(frame, labels=paths[index])

    return check_all(range(len(frames)), check, skip_bad)


def _places(frames: Sequence[Frame], root: Path | None) -> dict[Path, Path]:
    """Return the folder of labels for each folder of images."""
    places: dict[Path, Path] = {}
    for frame in frames:
        images = frame.image.parent
        if images in places:
            continue
        place = _find(images.absolute(), root, frame.protocol == "kitti")
        if place in places.values():
            raise UserError(f"{place} cannot hold the labels of both {images} and another folder")
        places[images] = place
    return places


def _find(images: Path, root: Path | None, is_kitti: bool) -> Path:
    """Return the folder that repeats the most of the images' path, in `root` or a `FOLDER`."""
    if is_kitti:  # its labels are in image_02/, and not in image_02/data/
        images = images.parent
    for above in reversed([images, *images.parents]):
        labels = root or above / FOLDER
        if images.is_relative_to(labels) and labels.is_dir():
            raise UserError(f"{labels} is being read as images: keep labels outside --data")
        if (labels / images.relative_to(above)).is_dir():
            return labels / images.relative_to(above)
    raise UserError(
        f"{images}: no semantic labels. Give --labels, a folder that repeats the data's folders "
        "and has a PNG of Cityscapes' label ids for each image"
    )


def _read_ids(path: Path) -> np.ndarray:
    if not path.is_file():
        raise UserError(f"{path}: this image's semantic labels are missing")
    image = open_map(path)
    if image.mode not in ("L", "P"):
        raise UserError(f"{path}: labels need one 8-bit channel, but its mode is {image.mode}")
    return np.asarray(image)


def _inspect(path: Path) -> dict[str, Any]:
    ids = _read_ids(path)
    greatest = int(ids.max(initial=0, where=ids != UNLABELLED))
    if greatest > max(CLASS_IDS):
        raise UserError(f"{path}: has the value {greatest}, but Cityscapes' label ids end at 33")
    labelled = float((_CLASS_OF_ID[ids] != UNLABELLED).mean())
    return {"size": ids.shape[::-1], "greatest": greatest, "labelled": labelled}


def _refuse_train_ids(results: Sequence[dict[str, Any]], first: Path) -> None:
    if not results or max(result["greatest"] for result in results) >= len(CLASS_IDS):
        return
    if sum(result["labelled"] for result in results) < len(results) / 2:
        raise UserError(
            f"{first} and the other labels look like Cityscapes' train ids, 0 to 18. "
            "Its label ids are needed: 7 for road, 11 for building, 26 for car and so on"
        )


def generate_for_demo(folder: Path, scenes: int, frames: int) -> None:
    """Label the left images of the demo's training scenes as road, building and car."""
    for index in range(scenes):
        scene = Scene(np.random.default_rng([0, index]))
        place = folder / "train" / f"scene_{index:04d}" / "left"
        place.mkdir(parents=True)
        for number in range(frames):
            x, z = scene.velocity * (number - frames // 2)
            _, depth = scene.render(x, z)
            wall, *boards = (depth == distance - z for distance, *_ in scene.boards)
            ids = np.select([wall, np.any(boards, 0)], [11, 26], 7)
            Image.fromarray(ids.astype(np.uint8)).save(place / f"{number:03d}.png")
