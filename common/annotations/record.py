"""What every format's reader returns, and the shapes that formats have in common."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..delimited import to_number
from ..errors import UserError, first_line
from ..files import composed
from ..images import ImageSource

BoxFormat = Literal["xyxy", "xywh", "cxcywh"]
Frame = Literal["upright", "stored"]  # an image after its EXIF rotation, or before
Box = tuple[float, float, float, float]
Point = tuple[float, float]


@dataclass(frozen=True)
class Hints:
    """What the files cannot say themselves."""

    box_format: BoxFormat | None = None
    frame: Frame | None = None


class Mark(NamedTuple):
    """One object. Whatever has an outline has the box x1, y1, x2, y2 around it."""

    label: str
    point: Point
    box: Box | None = None

    def moved(self, move: Callable[[float, float], Point]) -> Mark:
        if self.box is None:
            return Mark(self.label, move(*self.point))
        return outline(self.label, [move(*self.box[:2]), move(*self.box[2:])])


@dataclass
class Annotated:
    """One image. Once it has been placed, its marks are in pixels of the upright image."""

    name: str  # of the image: as the file states it, and later as results show it
    where: str  # the file, and the place in it
    marks: list[Mark] = field(default_factory=list)
    examples: list[Mark] = field(default_factory=list)  # boxes around some of the marks' objects
    size: tuple[int, int] | None = None  # the width and height that the file states
    in_fractions: bool = False  # of the width and height
    problem: str | None = None  # it costs this image only, and only if the image is used
    image: ImageSource | None = None
    split: str | None = None
    group: str = ""  # images of one group, such as a slide, belong in one split
    official: bool = False  # from a benchmark's own split

    @contextmanager
    def reading(self, place: str = "") -> Iterator[None]:
        """Keep the first fault that is met at a place in the file as this image's problem."""
        where = f"{self.where}, {place}" if place else self.where
        try:
            with expecting(where):
                yield
        except UserError as error:
            self.problem = self.problem or str(error)

    def state_size(self, width: Any, height: Any) -> None:
        if width and height and number(width) >= 1 and number(height) >= 1:
            self.size = int(number(width)), int(number(height))


# "train", "val" or "test" -> its images
Splits = dict[str, list[Annotated]]


@contextmanager
def expecting(where: object) -> Iterator[None]:
    """Turn whatever a file of another structure raises into one message."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{where}: {error} is missing") from None
    except ValueError as error:
        raise UserError(f"{where}: {first_line(error)}") from None
    except (AttributeError, IndexError, TypeError, OverflowError, RecursionError) as error:
        raise UserError(f"{where}: not as its format has it ({first_line(error)})") from None


def number(value: Any) -> float:
    """Return a finite number, which converters often leave in quotation marks."""
    try:
        found = float(value) if isinstance(value, int | float) else to_number(value, "")
    except UserError as error:
        raise ValueError(str(error).removeprefix(": ")) from None
    if not math.isfinite(found):
        raise ValueError(f"{value} is not a finite number")
    return found


def corners(numbers: Sequence[float], box_format: BoxFormat) -> Box:
    """Return x1, y1, x2, y2."""
    if box_format == "xyxy":
        x1, y1, x2, y2 = numbers
        return x1, y1, x2, y2

    x, y, width, height = numbers
    if box_format == "cxcywh":
        x, y = x - width / 2, y - height / 2
    return x, y, x + width, y + height


def ordered(box: Box) -> Box:
    """Return a box from its top left corner, whichever way it was drawn."""
    x1, y1, x2, y2 = box
    return min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)


def point(label: Any, x: Any, y: Any) -> Mark:
    return Mark(label_of(label), (number(x), number(y)))


def outline(label: Any, points: Iterable[Sequence[Any]]) -> Mark:
    """Return the mark of a polygon, or of two opposite corners in any order."""
    places = [(number(x), number(y)) for x, y in points]
    if not places:
        raise ValueError("the shape has no points")
    xs, ys = zip(*places, strict=True)
    x1, y1, x2, y2 = min(xs), min(ys), max(xs), max(ys)
    return Mark(label_of(label), (number((x1 + x2) / 2), number((y1 + y2) / 2)), (x1, y1, x2, y2))


def line(label: Any, points: Iterable[Sequence[Any]]) -> Mark:
    """Return the middle of a stroke along an object, which says nothing of its width."""
    return outline(label, points)._replace(box=None)


def box(label: Any, numbers: Sequence[Any], box_format: BoxFormat, degrees: Any = 0) -> Mark:
    """Return the mark of four numbers, turned clockwise about their centre."""
    if isinstance(numbers, str) or len(numbers) != 4:
        raise ValueError(f"a box needs four numbers, but this is {numbers or 'empty'}")
    x1, y1, x2, y2 = corners([number(value) for value in numbers], box_format)
    points = [(x1, y1), (x2, y1), (x2, y2), (x1, y2)]
    return outline(label, turned(points, ((x1 + x2) / 2, (y1 + y2) / 2), number(degrees or 0)))


def ellipse(label: Any, centre: Sequence[Any], radii: Sequence[Any], degrees: Any = 0) -> Mark:
    first, second = map(number, radii)
    angle = math.radians(number(degrees or 0))
    width = 2 * math.hypot(first * math.cos(angle), second * math.sin(angle))
    height = 2 * math.hypot(first * math.sin(angle), second * math.cos(angle))
    return box(label, [*centre, width, height], "cxcywh")


def turned(points: list[Point], pivot: Point, degrees: float) -> list[Point]:
    """Return points turned clockwise, as an image shows them."""
    if not degrees:
        return points
    turn = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    places = [complex(*pivot) + (complex(*place) - complex(*pivot)) * turn for place in points]
    return [(place.real, place.imag) for place in places]


def pairs(values: Sequence[Any]) -> list[Sequence[Any]]:
    """x, y, x, y, ... -> (x, y), (x, y), ..."""
    if len(values) % 2:
        raise ValueError(f"{len(values)} numbers are not pairs of x and y")
    return [values[start : start + 2] for start in range(0, len(values), 2)]


def label_of(value: Any) -> str:
    return "" if value is None else composed(str(value).strip())
