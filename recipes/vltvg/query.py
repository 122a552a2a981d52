"""One phrase about one image, and the checks that it must pass before a run starts."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from common.annotations.record import Box
from common.errors import UserError
from common.images import ImageSource, open_image, read_source
from common.inspecting import inspect_all
from common.samples import attempt_all, digest, usable

from .phrases import is_empty

# Of a side. People draw a little past the border; further out, the numbers mean something else.
_MARGIN = 0.05


@dataclass(frozen=True, slots=True)
class Query:
    name: str  # of the image
    image: ImageSource
    where: str  # the labels' file and the place in it
    phrase: str = ""
    box: Box | None = None  # x1, y1, x2, y2 on the upright image
    relative: bool = False  # the box is in fractions of the image; once checked, it is in pixels
    problem: str | None = None  # met while reading; it matters only if this query is used
    size: tuple[int, int] = (0, 0)  # the image's width and height, once checked
    picture_id: str = ""  # a digest of its bytes, once checked: tables store one image many times
    benchmark: str = ""  # the published dataset that it is from, if any


def checked(queries: Sequence[Query], skip_bad: bool) -> list[Query]:
    return usable(_check_each(queries), skip_bad)


def sound(queries: Sequence[Query]) -> list[Query]:
    """Return the queries that pass the check, for uses in which the others do not matter."""
    return [query for query in _check_each(queries) if isinstance(query, Query)]


def _check_each(queries: Sequence[Query]) -> list[Query | UserError]:
    """Decode each image, unless an earlier launch has, and compare every phrase and box with it."""

    def inspect(image: ImageSource) -> tuple[tuple[int, int], str]:
        content = read_source(image)
        return open_image(image, content).size, digest([content])

    images = list(dict.fromkeys(query.image for query in queries if not query.problem))
    results = inspect_all(images, inspect, "image 1", lambda image: [image])
    inspected = dict(zip(images, results, strict=True))

    def check(query: Query) -> Query:
        if query.problem:
            raise UserError(query.problem)
        if is_empty(query.phrase):
            raise UserError(f"{query.where}: the phrase is empty")

        found = inspected[query.image]
        if isinstance(found, UserError):
            place = "" if query.where == str(query.image) else f"{query.where}: "
            raise UserError(f"{place}{found}")

        (width, height), picture_id = found
        box = query.box and _in_pixels(query, query.box, width, height)
        return dataclasses.replace(
            query, box=box, relative=False, size=(width, height), picture_id=picture_id
        )

    return attempt_all(queries, check)


def _in_pixels(query: Query, box: Box, width: int, height: int) -> Box:
    x1, y1, x2, y2 = box
    if query.relative:
        x1, y1, x2, y2 = x1 * width, y1 * height, x2 * width, y2 * height

    described = f"{query.where}: the box from ({x1:g}, {y1:g}) to ({x2:g}, {y2:g})"
    if x2 <= x1 or y2 <= y1:
        raise UserError(f"{described} has no area")
    if not query.relative and max(box) <= 1 + _MARGIN < min(width, height):
        raise UserError(
            f"{described} lies within one pixel; for fractions of the image, pass --relative_boxes"
        )
    for start, end, side in ((x1, x2, width), (y1, y2, height)):
        if start < -_MARGIN * side or end > (1 + _MARGIN) * side or start >= side or end <= 0:
            raise UserError(f"{described} lies outside {query.name}, which is {width}x{height}")
    return x1, y1, x2, y2
