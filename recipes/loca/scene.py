"""One image with its labels, and the checks that it must pass before a run starts."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from common.errors import UserError
from common.images import ImageSource, open_image, read_source
from common.inspecting import inspect_all
from common.samples import digest

Item = TypeVar("Item")

# Drawn boxes often run a little past the border. Further out, they belong to another image.
_OVERSHOOT = 0.05
# On one image. Each takes a convolution, and attention grows with the square of their number.
_MOST_EXEMPLARS = 1000


@dataclass(frozen=True, eq=False)
class Scene:
    """`points` [N, 2] has each object's x, y, and `boxes` [K, 4] each exemplar's x1, y1, x2, y2."""

    name: str
    image: ImageSource
    where: str  # the labels' file and their place in it
    points: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))
    category: str = ""
    size: tuple[int, int] | None = None  # width, height: as the labels say; once checked, as it is
    problem: str | None = None  # met while reading; it matters only if this scene is used
    checksum: str = ""  # of the image and the labels, once checked
    official: bool = False  # from a benchmark's own split
    group: str = ""  # from a table: images of one group, such as a slide, stay in one split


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
    shape = "[x, y]" if columns == 2 else "[x1, y1, x2, y2]"
    raise UserError(f"{where}: {what} must be a list of {shape} numbers")


def centres(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """Return at most `count` items, from all over a sequence."""
    count = min(count, len(items))
    return [items[number * len(items) // count] for number in range(count)]


def given_boxes(boxes: ArrayLike, size: tuple[int, int]) -> np.ndarray:
    """Return a Python caller's exemplars as [K, 4], checked against an image of `size`."""
    if isinstance(boxes, Tensor):
        boxes = boxes.detach().cpu().double()
    try:
        corners = np.reshape(np.asarray(boxes, float), (-1, 4))
    except (TypeError, ValueError):
        raise UserError("boxes: they must be a list of [x1, y1, x2, y2] numbers") from None
    require_few_exemplars(len(corners), "boxes")
    require_inside(to_array(corners, 4, "boxes", "they"), np.zeros((0, 2)), size, "boxes")
    return corners


def require_few_exemplars(count: int, where: str) -> None:
    if count > _MOST_EXEMPLARS:
        raise UserError(
            f"{where}: {count:,} exemplar boxes are past the limit of {_MOST_EXEMPLARS}; "
            "a few are enough"
        )


def check_each(scenes: Sequence[Scene]) -> list[Scene | UserError]:
    """Return each scene checked, or its problem. One that passed in an earlier launch is quick."""

    def inspect(scene: Scene) -> tuple[Any, str]:
        checked = check(scene)
        return checked.size, checked.checksum

    def about(scene: Scene) -> list[Any]:
        labels = f"{scene.name} {scene.size} {scene.problem} {len(scene.points)}"
        return [scene.image, labels, scene.points.tobytes(), scene.boxes.tobytes()]

    results: list[Scene | UserError] = []
    for scene, found in zip(scenes, inspect_all(scenes, inspect, "scene 1", about), strict=True):
        if isinstance(found, UserError):
            results.append(found)
        else:
            size, checksum = found
            results.append(dataclasses.replace(scene, size=tuple(size), checksum=checksum))
    return results


def check(scene: Scene) -> Scene:
    """Decode the whole image and compare the labels with it. They refer to the upright image."""
    if scene.problem:
        raise UserError(scene.problem)
    try:
        content = read_source(scene.image)
        size = open_image(scene.image, content).size
    except UserError as error:
        named_by = "" if scene.where == str(scene.image) else f"; named by {scene.where}"
        raise UserError(f"{error}{named_by}") from None

    if scene.size not in (None, size):
        problem = f"labels are for an image of {scene.size}, but {scene.image} is {size}"
        if scene.size == size[::-1]:
            problem += "; were they drawn before its EXIF rotation?"
        raise UserError(f"{scene.where}: {problem}")
    require_inside(scene.boxes, scene.points, size, scene.where)

    checksum = digest([content, scene.points.tobytes(), scene.boxes.tobytes()])
    return dataclasses.replace(scene, size=size, checksum=checksum)


def require_inside(
    boxes: np.ndarray, points: np.ndarray, size: tuple[int, int], where: str
) -> None:
    """Refuse a box [K, 4] without area, and a box or a point [N, 2] that is not on the image."""

    def refuse(what: str, shapes: np.ndarray, is_faulty: Any, fault: str) -> None:
        if is_faulty.any():
            index = int(is_faulty.argmax())
            shown = ", ".join(f"{value:g}" for value in shapes[index])
            raise UserError(f"{where}: {what} {index + 1} ({shown}) {fault}")

    def is_far_out(places: np.ndarray) -> np.ndarray:
        return np.any(np.abs(places / size - 0.5) > 0.5 + _OVERSHOOT, axis=1)

    starts, ends = boxes[:, :2], boxes[:, 2:]
    outside = f"lies outside its {size[0]}x{size[1]} image"
    covers_nothing = ((starts >= size) | (ends <= 0)).any(1)
    refuse("box", boxes, (ends < starts).any(1), "has no area, as its corners are swapped")
    refuse("box", boxes, (ends <= starts).any(1), "has no area")
    refuse("box", boxes, is_far_out(starts) | is_far_out(ends) | covers_nothing, outside)
    refuse("point", points, is_far_out(points), outside)
