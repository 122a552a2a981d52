"""Checking ground truth, and what a baseline answers with."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.errors import UserError
from common.inspecting import inspect_all
from common.samples import digest, refuse

from . import metrics
from .frame import Frame, Truth, read_depth_file

_FITTED_ON = 200  # training frames; the median of more would hardly differ
_BANDS = 32  # of rows, in the baseline by row
_NO_UNIT = "no unit"
_turns = threading.Semaphore(2)  # eight threads with a large map each would take gigabytes


def own_truth(path: Path, depth_scale: float | None) -> Truth:
    """Return the ground truth in a user's file: `.npy` in metres, or a PNG in a stated unit."""
    if path.suffix.lower() == ".npy":
        return Truth(path, read_depth_file)
    if depth_scale is None:
        return Truth(path, _refuse_to_guess, also_from=(_NO_UNIT,))
    reader = functools.partial(read_depth_file, per_metre=depth_scale)
    return Truth(path, reader, also_from=(str(depth_scale),))


def require_units(frames: Iterable[Frame]) -> None:
    """Name a PNG without a unit, whichever split has it: a later evaluation would stop there."""
    truths = (frame.truth for frame in frames if frame.truth and has_truth(frame))
    unclear = next((truth for truth in truths if _NO_UNIT in truth.also_from), None)
    try:
        if unclear:
            unclear.read()
    except UserError as error:
        refuse(error)


def _refuse_to_guess(path: Path) -> np.ndarray:
    values = read_depth_file(path, per_metre=1)
    raise UserError(
        f"{path}: a depth PNG does not tell its unit, and this one has values up to "
        f"{values.max():g}. State its value for one metre, as `depth_scale: 1000` in the camera "
        "file or as --depth_scale 1000: that is for millimetres, and 256 is for KITTI's unit"
    )


def has_truth(frame: Frame) -> bool:
    return frame.truth is not None and frame.truth.path.is_file()


def in_metres(values: Tensor, truth: Truth | None) -> Tensor:
    """Turn disparity into depth, if `truth` knows how. 0 stays "not measured"."""
    if truth is None or not truth.focal_baseline:
        return values
    return torch.where(values > 0, truth.focal_baseline / values, 0)


def inspect_truths(frames: Sequence[Frame], protocol: str) -> list[Any]:
    """Return the `content` and `medians` of each frame's ground truth, or its error.

    Every process must make the same call.
    """

    def inspect(frame: Frame) -> dict[str, Any]:
        if frame.truth is None or not has_truth(frame):
            missing = f" ({frame.truth.path})" if frame.truth else ""
            raise UserError(
                f"{frame.where}: its ground truth is missing{missing}, "
                "though other frames have theirs"
            )
        with _turns:
            return _describe(frame.truth, metrics.PROTOCOLS[protocol], frame.where)

    def about(frame: Frame) -> list[Any]:
        return [frame.where, *frame.truth.depends_on()] if frame.truth else [frame.where]

    return inspect_all(frames, inspect, f"depth truth 2 {protocol}", about)


def median_truth(inspected: Sequence[Any]) -> dict[str, Any]:
    """Return the medians over images of `depth`, of depth by `rows`, and of `disparity` / width."""
    described = [result for result in inspected if not isinstance(result, UserError)]
    medians = [result["medians"] for result in described]
    kinds = sorted({kind for found in medians for kind in found})
    fitted: dict[str, Any] = {
        kind: median(found[kind] for found in medians if kind in found) for kind in kinds
    }

    # A band in which nothing was ever measured takes its neighbours' depth.
    bands = zip(*(result["rows"] for result in described if result["rows"]), strict=True)
    known = {place: median(filter(None, band)) for place, band in enumerate(bands) if any(band)}
    if known:
        fitted["rows"] = np.interp(range(_BANDS), list(known), list(known.values())).tolist()
    return fitted


def fit_baseline(training: Sequence[Frame], protocol: str) -> dict[str, Any]:
    """Return the `median_truth` of training frames, which is empty if none has any."""
    labelled = [
        frame for frame in training if frame.truth and frame.protocol == training[0].protocol
    ]
    return median_truth(inspect_truths(labelled[:: len(labelled) // _FITTED_ON + 1], protocol))


def _describe(truth: Truth, protocol: metrics.Protocol, where: str) -> dict[str, Any]:
    values = torch.from_numpy(truth.read())
    metres = in_metres(values, truth)
    try:
        valid = metrics.valid_pixels(metres, protocol).numpy()
    except UserError as error:
        raise UserError(f"{where}: {error}") from None

    medians = {}
    rows = []
    if truth.focal_baseline or not truth.is_disparity:
        medians["depth"] = float(torch.from_numpy(metres.numpy()[valid]).median())
        for band in np.array_split(np.where(valid, metres.numpy(), 0), _BANDS):
            rows.append(float(np.median(band[band > 0])) if band.any() else 0.0)
    if truth.is_disparity:
        medians["disparity"] = float(values[values > 0].median()) / values.shape[1]
    return {"content": digest([values.numpy().tobytes()]), "medians": medians, "rows": rows}
