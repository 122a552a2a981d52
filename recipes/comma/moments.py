"""Moments: neighbouring windows that match a phrase, merged into one start and one end."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

# A window is part of a moment if its odds are at least a twentieth of the best one's nearby.
_MARGIN = 3.0
_GAP = 1  # windows that may miss inside a moment, as when a hand passes before the camera


class Moment(NamedTuple):
    logit: float  # of its best window
    first: int
    last: int
    best: int


def find(windows: np.ndarray, logits: np.ndarray, is_hit: np.ndarray) -> Iterator[Moment]:
    """Yield one video's moments for one phrase, in time order.

    windows: [W], the numbers of the windows that could be read, in order.
    logits, is_hit: [W], their scores, and whether those are high enough to count.
    """
    for hits in _runs(np.flatnonzero(is_hit), windows):
        # In a video about one subject everything is a weak hit, and the moment is what stands out.
        strong = hits[logits[hits] >= logits[hits].max() - _MARGIN]
        for run in _runs(strong, windows):
            best = run[logits[run].argmax()]
            first, last = windows[run[[0, -1]]].tolist()
            yield Moment(float(logits[best]), first, last, int(windows[best]))


def _runs(rows: np.ndarray, windows: np.ndarray) -> list[np.ndarray]:
    """Split some rows of `windows` wherever more than `_GAP` windows lie between two of them."""
    if not len(rows):
        return []
    breaks = np.flatnonzero(np.diff(windows[rows]) > _GAP + 1)
    return np.split(rows, breaks + 1)
