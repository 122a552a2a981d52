"""The names of a user's clips and classes."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from itertools import pairwise

from common.files import composed, natural

from ..clip import Clip

log = logging.getLogger(__name__)


def as_name(value: object) -> str:
    """Return text that is the same however it was spaced, and on whichever system it was saved."""
    return composed(" ".join(str(value).split()))


def classes_of(clips: Iterable[Clip]) -> tuple[str, ...]:
    labels = {clip.label for clip in clips if clip.label}
    names = sorted(labels, key=lambda name: (natural(name), name))
    for first, second in pairwise(names):
        if natural(first) == natural(second):
            log.warning(f"`{first}` and `{second}` count as two classes")
    return tuple(names)
