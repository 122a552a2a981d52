"""Finding the images that a file names, and bringing the marks into their upright pixels."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from .. import files
from ..errors import UserError
from ..images import is_image, stored_shape
from ..inspecting import inspect_all
from .record import Annotated, Frame, Point

_OVERSHOOT = 0.05  # of a side, by which drawn boxes run past the border
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}[-_]+")  # Label Studio's


def find_images(records: Sequence[Annotated], path: Path, root: Path) -> None:
    """Give each record of the file `path` its image, from the dataset's folder `root`."""
    for record in records:
        record.name = record.name.replace("\\", "/")

    subset = path.stem.removeprefix("instances_")  # instances_val2017.json -> val2017/
    inner = (subset, f"images/{subset}", "images", "")
    places = [base / name for base in (root, root.parent) for name in inner]

    def images_in(folder: Path) -> int:
        return sum(files.is_file(folder / record.name) for record in records[:20])

    folder = max(places, key=images_in)
    if images_in(folder):
        for record in records:
            record.image = files.spelled(folder / record.name)
    else:
        _find_by_endings(records, root)

    # One image under two entries has two counts, and neither need be whole.
    first: dict[tuple[object, str | None], Annotated] = {}
    for record in records:
        other = first.setdefault((record.image, record.split), record)
        if other is not record:
            problem = f"{record.where}: {record.image} has another entry, {other.where}"
            record.problem, other.problem = record.problem or problem, other.problem or problem


def _find_by_endings(records: Sequence[Annotated], root: Path) -> None:
    """The paths are another machine's: take the image whose own path ends most like each."""
    folders = [root]
    if root.name.lower() in ("annotations", "labels") and (root.parent / "images").is_dir():
        folders.append(root.parent / "images")
    by_name = defaultdict(list)
    for folder in folders:
        for path in filter(is_image, files.walk(folder)):
            by_name[files.composed(path.name).lower()].append((files.name_in(folder, path), path))

    for record in records:
        *above, name = files.composed(record.name).lower().split("/")
        found = by_name.get(name) or by_name.get(_UPLOAD_PREFIX.sub("", name)) or []
        hints = {*above, record.split}
        likeness = [len(hints & set(other.lower().split("/")[:-1])) for other, _ in found]
        best = [pair for pair, like in zip(found, likeness, strict=True) if like == max(likeness)]

        record.image = root / record.name
        if len(best) == 1:
            record.name, record.image = best[0]
        elif best and not record.problem:
            record.problem = f"{record.where}: its image could be {best[0][1]} or {best[1][1]}"
        elif not record.problem:
            record.problem = f"{record.where}: there is no image of this name under {root}"


def to_upright_pixels(records: Sequence[Annotated], frame: Frame | None) -> None:
    """Scale fractions, and turn marks that were drawn before an EXIF rotation.

    Every process must make the same call.
    """
    needed = [
        record
        for record in records
        if not record.problem and (record.in_fractions or record.size or frame == "stored")
    ]
    images = [record.image for record in needed if record.image]
    shapes = inspect_all(images, stored_shape, "stored shape 1", lambda image: [image])

    unclear = []
    for record, shape in zip(needed, shapes, strict=True):
        if isinstance(shape, UserError):
            record.problem = f"{shape}; named by {record.where}"
            continue

        width, height, orientation = shape
        stored = width, height
        upright = (height, width) if orientation > 4 else stored
        if record.in_fractions:
            _scale(record, stored if frame == "stored" else upright)
        if frame == "stored" and record.size in (None, stored):
            _turn(record, stored, orientation)
        elif record.size == stored != upright:
            unclear.append((record, stored, orientation))
    _settle_frames(unclear, frame)


def _settle_frames(
    unclear: list[tuple[Annotated, tuple[int, int], int]], asked: Frame | None
) -> None:
    """Some tools state the stored size but draw upright. Often the marks fit only one way."""
    evidence = [_only_frame(record, stored) for record, stored, _ in unclear]
    seen = set(evidence) - {None}
    usual = seen.pop() if len(seen) == 1 else None

    for (record, stored, orientation), own in zip(unclear, evidence, strict=True):
        frame = asked or own or usual
        if frame == "stored":
            _turn(record, stored, orientation)
        elif frame == "upright" or not record.marks:
            record.size = None
        else:
            record.problem = (
                f"{record.where}: it states the size of {record.image} before its EXIF rotation, "
                "and the labels fit either way; give --label_frame upright or stored"
            )


def _only_frame(record: Annotated, stored: tuple[int, int]) -> Frame | None:
    def fits(width: int, height: int) -> bool:
        ends = [mark.box[2:] if mark.box else mark.point for mark in record.marks]
        return all(max(x / width, y / height) <= 1 + _OVERSHOOT for x, y in ends)

    if fits(*stored) == fits(*stored[::-1]):
        return None
    return "stored" if fits(*stored) else "upright"


def _scale(record: Annotated, size: tuple[int, int]) -> None:
    _move(record, lambda x, y: (round(x * size[0], 3), round(y * size[1], 3)))
    record.in_fractions = False


def _turn(record: Annotated, stored: tuple[int, int], orientation: int) -> None:
    def move(x: float, y: float) -> Point:
        if orientation in (2, 3, 7, 8):
            x = stored[0] - x
        if orientation in (3, 4, 6, 7):
            y = stored[1] - y
        return (y, x) if orientation > 4 else (x, y)

    _move(record, move)
    record.size = None


def _move(record: Annotated, move: Callable[[float, float], Point]) -> None:
    with record.reading():
        record.marks = [mark.moved(move) for mark in record.marks]
        record.examples = [mark.moved(move) for mark in record.examples]
