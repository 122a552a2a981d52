"""Faults that only pixels show: a pair that is not rectified, and a camera that stands still."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from common.errors import UserError
from common.inspecting import inspect_all, passed

from .frame import Frame

log = logging.getLogger(__name__)

_WIDTH = 480  # at which images are compared, unless they are smaller
_PATCH = 15
_REACH = 8  # rows above and below in which a patch is looked for
_MOST_SEQUENCES = 20


def require_rectified(frames: Sequence[Frame]) -> None:
    """Refuse recordings whose right images show things in other rows, or further right."""
    for sequence, chosen in _samples(frames, 3).items():
        matches = np.array(_inspected(chosen, "other", _matches))
        if len(matches) < 20:  # too little texture to tell
            continue

        across, down = matches.T
        rows_off = np.median(abs(down)) * max(1, chosen[0].size[0] / _WIDTH)
        if np.median(abs(down)) > 1:
            advice = "Give a calibration of both cameras as --camera"
            if chosen[0].camera and chosen[0].camera.lenses:
                advice = "If its images were rectified already, give --undistort false"
            raise UserError(
                f"{chosen[0].where}: the pairs of `{sequence}` are not rectified: what the left "
                f"image shows is about {rows_off:.0f} rows off in the right one. {advice}"
            )
        if np.mean(across > 1) > 0.8:
            raise UserError(f"{chosen[0].where}: `{sequence}` has its left and right exchanged")


def warn_if_still(frames: Sequence[Frame]) -> None:
    """Name the recordings from which video alone can teach nothing."""
    for sequence, chosen in _samples(frames, 8).items():
        if not _inspected(chosen, "next", _moves):
            log.warning(
                f"the camera does not move in `{sequence}`, so its frames teach no depth; "
                "if it moves slowly, raise --frame_stride"
            )


def _inspected(frames: list[Frame], view: str, inspect: Callable[[list[Frame]], Any]) -> Any:
    """Return `inspect(frames)`, which an earlier launch may have found already."""
    about = [getattr(frame, name) for frame in frames for name in ("image", view)]
    about.append(repr(frames[0].camera and frames[0].camera.lenses))
    return passed(inspect_all([frames], inspect, f"depth {view} views 2", lambda _: about)[0])


def _samples(frames: Sequence[Frame], count: int) -> dict[str, list[Frame]]:
    """Return some frames from all over each of the user's own sequences."""
    sequences = defaultdict(list)
    for frame in frames:
        if frame.protocol == "plain":
            sequences[frame.sequence].append(frame)
    names = list(sequences)[:: len(sequences) // _MOST_SEQUENCES + 1]
    return {name: sequences[name][:: len(sequences[name]) // count + 1] for name in names}


def _grey(frame: Frame, path: Path | None) -> Tensor:
    assert path is not None
    image = frame.load(path).convert("L")
    image.thumbnail((_WIDTH, 4 * _WIDTH), Image.Resampling.BILINEAR)
    return torch.tensor(np.asarray(image), dtype=torch.float32)


def _matches(frames: Sequence[Frame]) -> list[tuple[int, int]]:
    """Return how far right and down the right images show distinct patches of the left ones."""
    matches = []
    for frame in frames:
        left, right = _grey(frame, frame.image), _grey(frame, frame.other)
        tops = range(_REACH, len(left) - _PATCH - _REACH, max(_PATCH, len(left) // 8))
        starts = range(0, left.shape[1] - _PATCH, _PATCH)
        for top in tops if starts else []:
            band = right[top - _REACH : top + _PATCH + _REACH]
            places = band.unfold(0, _PATCH, 1).unfold(1, _PATCH, 1).flatten(2)
            patches = left[top : top + _PATCH].unfold(1, _PATCH, _PATCH).transpose(0, 1).flatten(1)
            scores = torch.einsum("pv,rcv->prc", _standard(patches), _standard(places))

            for start, score in zip(starts, scores, strict=False):
                by_row, columns = score.max(1)
                row = int(by_row.argmax())
                # An upright edge matches as well in every row, and tells nothing.
                others = by_row[(torch.arange(len(by_row)) - row).abs() > 1]
                if by_row[row] > 0.9 and by_row[row] > others.max() + 0.05:
                    matches.append((int(columns[row]) - start, row - _REACH))
    return matches


def _standard(patches: Tensor) -> Tensor:
    return F.normalize(patches - patches.mean(-1, keepdim=True), dim=-1)


def _moves(frames: Sequence[Frame]) -> bool:
    """A moving camera changes most of an image's edges; a passer-by changes few."""
    for frame in frames:
        now, then = _grey(frame, frame.image), _grey(frame, frame.next)
        contrast = torch.stack(torch.gradient(now)).norm(dim=0)
        edges = contrast >= contrast.flatten().quantile(0.9)
        change = (now - then).abs()[edges] / contrast[edges].clamp(min=1)
        # Edges along the motion stay as they are, and in a built scene those are half of all.
        if change.median() > 0.15 or change.quantile(0.75) > 1:
            return True
    return False
