"""Checking ground truth, and the constant that a baseline answers with."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from statistics import median
from typing import Any

import torch
from torch import Tensor

from common.errors import UserError
from common.inspecting import inspect_all
from common.samples import digest

from . import metrics
from .frame import Frame, Truth

_FITTED_ON = 200  # training frames; the median of more would hardly differ
_turns = threading.Semaphore(2)  # eight threads with a large map each would take gigabytes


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

    return inspect_all(frames, inspect, f"depth truth 1 {protocol}", about)


def median_truth(inspected: Sequence[Any]) -> dict[str, float]:
    """Return the median of the images' median `depth`, and `disparity` over width, if known."""
    medians = [result["medians"] for result in inspected if not isinstance(result, UserError)]
    kinds = sorted({kind for found in medians for kind in found})
    return {kind: median(found[kind] for found in medians if kind in found) for kind in kinds}


def fit_baseline(training: Sequence[Frame], protocol: str) -> dict[str, float]:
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
    if truth.focal_baseline or not truth.is_disparity:
        medians["depth"] = float(torch.from_numpy(metres.numpy()[valid]).median())
    if truth.is_disparity:
        medians["disparity"] = float(values[values > 0].median()) / values.shape[1]
    return {"content": digest([values.numpy().tobytes()]), "medians": medians}
