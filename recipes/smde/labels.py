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
    is_kitti = {frame.image.parent: frame.protocol == "kitti" for frame in frames}
    owners: dict[Path, Path] = {}
    for images in is_kitti:
        # KITTI's labels are in image_02/, and not in image_02/data/.
        place = _find((images.parent if is_kitti[images] else images).absolute(), root)
        if owners.setdefault(place, images) != images:
            raise UserError(
                f"{place} cannot hold the labels of both {owners[place]} and {images}: "
                "it must repeat the data's folders"
            )
    return {images: place for place, images in owners.items()}


def _find(images: Path, root: Path | None) -> Path:
    """Return the folder that repeats the most of the images' path, in `root` or a `FOLDER`."""
    if root and images.is_relative_to(root):
        raise UserError(f"{images} is in --labels, and is read as images: keep the two apart")

    for above in reversed([images, *images.parents]):
        place = (root or above / FOLDER) / images.relative_to(above)
        if place.is_dir():
            return place
    raise UserError(
        f"{images}: no semantic labels. Give --labels, a folder outside --data that repeats its "
        "folders, with a PNG of Cityscapes' label ids for each image"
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
