"""One picture with its labels, and the checks that it must pass before a run starts."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from common.errors import UserError
from common.images import ImageSource, open_image, read_source
from common.inspecting import inspect_all
from common.samples import digest

# Hand-drawn boxes often run a little past the border. Further out, the coordinates are of another picture.
_OVERSHOOT = 0.05


@dataclass(frozen=True, eq=False)
class Scene:
    name: str
    image: ImageSource
    where: str  # the labels' file and their place in it
    points: np.ndarray = field(
        default_factory=lambda: np.zeros((0, 2))
    )  # [N, 2] as x, y: one for each object
    boxes: np.ndarray = field(
        default_factory=lambda: np.zeros((0, 4))
    )  # [K, 4] as x1, y1, x2, y2: the exemplars
    category: str = ""
    size: tuple[int, int] | None = (
        None  # width, height: as the labels state it, and once checked, as it is
    )
    problem: str | None = None  # met while reading; it matters only if this scene is used
    checksum: str = ""  # of the picture and the labels, once checked
    official: bool = False  # from a benchmark's own split


def to_array(values: Any, columns: int, where: str, what: str) -> np.ndarray:
    """Return [N, columns] finite numbers from nested lists."""
    try:
        array = np.array([] if values is None else values, dtype=np.float64)
        if array.size == 0:
            return np.zeros((0, columns))
        if array.shape[1:] == (columns,) and np.isfinite(array).all():
            return array
    except (TypeError, ValueError, OverflowError):
        pass
    raise UserError(
        f"{where}: {what} must be a list of {'[x, y]' if columns == 2 else '[x1, y1, x2, y2]'} numbers"
    )


def centres(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def check_each(scenes: Sequence[Scene]) -> list[Scene | UserError]:
    """Return each scene checked, or its problem. A scene that passed in an earlier launch is not decoded again."""

    def inspect(scene: Scene) -> tuple[Any, str]:
        checked = check(scene)
        return checked.size, checked.checksum

    def about(scene: Scene) -> list[Any]:
        labels = f"{scene.name} {scene.size} {scene.problem} {len(scene.points)}"
        return [scene.image, labels, scene.points.tobytes(), scene.boxes.tobytes()]

    return [
        found
        if isinstance(found, UserError)
        else dataclasses.replace(scene, size=tuple(found[0]), checksum=found[1])
        for scene, found in zip(scenes, inspect_all(scenes, inspect, "scene 1", about), strict=True)
    ]


def check(scene: Scene) -> Scene:
    """Decode the whole picture and compare the labels with it. Coordinates refer to the upright picture."""
    if scene.problem:
        raise UserError(scene.problem)
    try:
        content = read_source(scene.image)
        width, height = size = open_image(scene.image, content).size
    except UserError as error:
        raise UserError(
            str(error) if scene.where == str(scene.image) else f"{error}; named by {scene.where}"
        ) from None
    if scene.size not in (None, size):
        cause = "; were they drawn before its EXIF rotation?" if scene.size == size[::-1] else ""
        raise UserError(
            f"{scene.where}: labels are for a picture of {scene.size}, but {scene.image} is {size}{cause}"
        )
    limits = np.array(size)
    for what, shapes in {"box": scene.boxes, "point": scene.points}.items():
        corners = shapes.reshape(len(shapes), shapes.shape[1] // 2, 2)
        faults = {"has no area": (corners[:, 1:] <= corners[:, :1]).any((1, 2))}
        outside = (np.abs(corners / limits - 0.5) > 0.5 + _OVERSHOOT).any((1, 2))
        if what == "box":
            outside |= ((shapes[:, :2] >= limits) | (shapes[:, 2:] <= 0)).any(1)
        faults[f"lies outside its {width}x{height} image"] = outside
        for fault, found in faults.items():
            if found.any():
                index = int(found.argmax())
                shown = ", ".join(f"{value:g}" for value in shapes[index])
                raise UserError(f"{scene.where}: {what} {index + 1} ({shown}) {fault}")
    checksum = digest([content, scene.points.tobytes(), scene.boxes.tobytes()])
    return dataclasses.replace(scene, size=size, checksum=checksum)
