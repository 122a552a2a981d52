"""What a split is scored by: its usable frames, outputs, metrics, scaling and baseline."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.inspecting import passed
from common.samples import check_all
from common.splits import fitted

from . import data, metrics
from .frame import Frame, check, inspect_pictures
from .inference import DepthEstimator
from .stored import open_stored, read_stored
from .truth import fit_baseline, has_truth, inspect_truths, median_truth

log = logging.getLogger(__name__)

DISPARITY_METRICS = ("epe", "d1")


@dataclass(frozen=True)
class Scoring:
    """depth_estimation.py explains each entry."""

    output: str | None = None
    protocol: str | None = None
    median_scaling: bool | None = None
    post_processing: str = "none"
    best_metric: str | None = None
    improved_truth: str | None = None
    stored_depth: str | None = None
    skip_bad_samples: bool = False


class Criteria:
    """Checks a split, and decides how it is scored. Every process must make one."""

    def __init__(
        self,
        frames: Sequence[Frame],
        split: str,
        model: DepthEstimator | None,
        how: Scoring,
        training: Sequence[Frame],
        stored_baseline: Mapping[str, float] | None,
    ) -> None:
        self.split = split
        self.how = how
        self.protocol_name = _protocol_name(frames[0], how)
        self.protocol = metrics.PROTOCOLS[self.protocol_name]

        # What is scored: a model's outputs, or stored maps by their frame's name
        self.outputs = _scored_outputs(model, frames, how.output)
        self.stored: dict[str, Any] = {}
        if how.stored_depth:
            self.stored = read_stored(Path(how.stored_depth).expanduser(), frames)

        # Against what: ground truth, or how well depth rebuilds the image from the view `source`
        self.labelled = any(map(has_truth, frames))
        if not self.labelled and (model is None or how.improved_truth):
            raise UserError(f"{frames[0].where}: no frame of the {split} split has ground truth")
        self.source = ""
        if model is not None and (not self.labelled or how.best_metric in metrics.VIEW_METRICS):
            self.source = "other" if model.unit == "metres" else "next"

        self.views = []  # that a sample needs besides its image
        if self.source:
            self.views = [self.source]
        elif "stereo" in self.outputs:
            self.views = ["other"]
        self.frames, self.truths = self._usable(frames)

        # By which metrics
        self.has_depth = False
        self.has_disparity = False
        truth = self.frames[0].truth
        if self.labelled and truth is not None:
            self.has_depth = bool(truth.focal_baseline) or not truth.is_disparity
            self.has_disparity = truth.is_disparity and model is not None and model.unit == "metres"
        self.main = self._main_metric()
        self.scaled = self._needs_scaling(model)

        # Beside which baseline
        self.training_baseline = fit_baseline(training, self.protocol_name)
        self.constant, self.baseline_name = self._baseline(stored_baseline)

    def describe(self, output: str) -> str:
        """Return the `protocol` of results.json."""
        how, first = self.how, self.frames[0]
        if self.labelled:
            notes = [self.protocol_name, "median scaling" if self.scaled else "no scaling"]
        else:
            notes = ["views"]

        if how.improved_truth and first.protocol == "kitti":
            notes.append("improved truth")
        if how.post_processing != "none" and output != "stereo":
            notes.append(f"{how.post_processing} post-processing")
        return ", ".join([*notes, f"{output} output", f"{first.image.suffix[1:]} files"])

    def _usable(self, frames: Sequence[Frame]) -> tuple[list[Frame], list[dict[str, Any]]]:
        """Return the frames that can be scored, and what `inspect_truths` found for them."""
        skip_bad = self.how.skip_bad_samples
        if self.source:
            frames = data.checked(frames, self.views, skip_bad)

        images = inspect_pictures(frames, self.views)
        truths = [None] * len(frames)
        if self.labelled:
            truths = inspect_truths(frames, self.protocol_name)

        def check_scorable(index: int) -> tuple[Frame, Any]:
            frame = frames[index]
            if self.stored:
                open_stored(self.stored[frame.name], frame)
            return check(frame, self.views, images), passed(truths[index])

        usable = check_all(range(len(frames)), check_scorable, skip_bad)
        return [frame for frame, _ in usable], [truth for _, truth in usable if truth]

    def _main_metric(self) -> str:
        offered: list[str] = []
        if self.has_depth:
            offered += [*metrics.DEPTH_METRICS, "depth_score"]
        if self.has_disparity:
            offered += DISPARITY_METRICS
        if self.source:
            offered += metrics.VIEW_METRICS
        if not offered:
            raise UserError(
                "this ground truth is disparity, "
                "which only a model trained on stereo pairs predicts"
            )

        main = self.how.best_metric or offered[0]
        if main not in offered:
            raise UserError(
                f"--best_metric {main}: on the {self.split} split there are {', '.join(offered)}"
            )
        return main

    def _needs_scaling(self, model: DepthEstimator | None) -> bool:
        """Unless the protocol or the user decides, depth is median-scaled if not in metres."""
        if self.protocol.always_scaled:
            return True
        if self.how.median_scaling is not None:
            return self.how.median_scaling
        if model is None:
            return False
        if model.unit != "metres":
            return True
        if not self.has_depth:
            return False

        for frame in self.frames:
            units = {model.unit_for(frame.size, frame.camera, output) for output in self.outputs}
            if "relative" in units:
                log.warning(
                    f"depth is median-scaled: {frame.name} does not have "
                    "the training camera's shape"
                )
                return True

        assumed = sum(frame.camera is None for frame in self.frames)
        if assumed:
            log.warning(
                f"{assumed} image(s) have no camera file, "
                "and are taken to be from the training camera"
            )
        return False

    def _baseline(self, stored: Mapping[str, float] | None) -> tuple[Mapping[str, float], str]:
        """Return the constant `depth` and `disparity` that the baseline answers, and its name."""
        of_scored = median_truth(self.truths)

        def if_complete(constant: Mapping[str, float] | None) -> Mapping[str, float] | None:
            return constant if constant and of_scored.keys() <= constant.keys() else None

        kind = "disparity" if self.main in DISPARITY_METRICS else "depth"
        own = if_complete(self.training_baseline)
        constant, name = fitted(own, if_complete(stored), lambda: of_scored, f"median {kind}")

        if self.main in metrics.VIEW_METRICS:
            return constant, "the unwarped view"
        if self.scaled and kind == "depth":  # the model is told each image's median too
            return constant, "a constant, median-scaled"
        return constant, name


def _protocol_name(frame: Frame, how: Scoring) -> str:
    name = how.protocol or frame.protocol
    if name == "kitti_niantic" and frame.protocol != "kitti":  # a KITTI preset on other data
        name = frame.protocol
    if name == "kitti_niantic" and how.improved_truth:
        name = "kitti_niantic_improved"
    if name not in metrics.PROTOCOLS:
        raise UserError(f"--protocol {name}: there are {', '.join(metrics.PROTOCOLS)}")
    return name


def _scored_outputs(
    model: DepthEstimator | None, frames: Sequence[Frame], asked: str | None
) -> list[str]:
    if model is None:
        return ["stored"]
    if asked:
        return [model.choose_output(asked)]
    paired = all(frame.other for frame in frames)
    return [name for name in model.outputs if paired or name != "stereo"]
