"""Scoring a split: every output of a model, against ground truth or else by the views that its depth rebuilds."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.cache import stamp
from common.errors import UserError
from common.inspecting import passed
from common.results import Evaluation, Picture
from common.samples import check_all
from common.splits import fitted

from . import data, metrics
from .frame import Frame, check, inspect_pictures
from .geometry import Warp, sideways_motion
from .inference import camera_factor, estimate, to_disparity
from .model import DepthModel
from .pictures import comparison
from .stages import Batch
from .stored import open_stored, read_stored
from .transforms import to_floats
from .truth import fit_baseline, has_truth, in_metres, inspect_truths, median_truth

log = logging.getLogger(__name__)

Scores = dict[str, float]
Row = dict[str, Any]  # a frame's `index`, and its `scores` by output and for "baseline"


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


class Benchmark:
    """A checked split. `model` is None when stored depth maps are scored. Every process must make one.

    The baseline is fitted on `training`, or else is the model's `stored_baseline`.
    """

    def __init__(
        self,
        frames: Sequence[Frame],
        split: str,
        model: DepthModel | None,
        how: Scoring,
        training: Sequence[Frame] = (),
        stored_baseline: Mapping[str, float] | None = None,
    ) -> None:
        self.split, self.how = split, how
        self.protocol_name = _protocol_name(frames[0], how)
        self.protocol = metrics.PROTOCOLS[self.protocol_name]
        self.labelled = any(map(has_truth, frames))
        self.stored = (
            read_stored(Path(how.stored_depth).expanduser(), frames) if how.stored_depth else {}
        )
        if not self.labelled and (model is None or how.improved_truth):
            raise UserError(f"{frames[0].where}: no frame of the {split} split has ground truth")

        # Without truth, depth is scored by how well it rebuilds the picture from the view named `source`.
        from_pairs = model is None or model.unit == "metres"
        self.outputs, self.source, sources = ["stored"], "", []
        if model is not None:
            self.outputs = [model.choose_output(how.output)] if how.output else list(model.outputs)
            if how.output != "stereo" and not all(frame.other for frame in frames):
                self.outputs = [name for name in self.outputs if name != "stereo"]
            sources = ["other"] if "stereo" in self.outputs else []
            if not self.labelled or how.best_metric in metrics.VIEW_METRICS:
                self.source = "other" if from_pairs else "next"
                sources = [self.source]
        self.frames, truths = self._checked(frames, sources)

        truth = self.frames[0].truth if self.labelled else None
        self.has_depth = bool(truth and (truth.focal_baseline or not truth.is_disparity))
        self.has_disparity = bool(truth and truth.is_disparity and model is not None and from_pairs)
        self.main = self._main_metric()
        self.scaled = self._needs_scaling(model)
        self.training_baseline = fit_baseline(training, self.protocol_name)
        self.constant, self.baseline_name = self._baseline(median_truth(truths), stored_baseline)

        size = (model.config.height, model.config.width) if model else (192, 640)
        self.dataset = data.EvaluationSet(self.frames, size, sources, self.labelled)
        self.dataset.contents += [truth["content"] for truth in truths]

    def about(self) -> str:
        """Return what the rows depend on besides the options and the dataset."""
        return repr(self.constant) + stamp(
            entry for entry in self.stored.values() if isinstance(entry, Path)
        )

    def _checked(
        self, frames: Sequence[Frame], sources: Sequence[str]
    ) -> tuple[list[Frame], list[dict[str, Any]]]:
        """Return the usable frames, and what `inspect_truths` found for them."""
        if self.source:
            frames = data.checked(frames, sources, self.how.skip_bad_samples)
        pictures = inspect_pictures(frames, sources)
        truths = (
            inspect_truths(frames, self.protocol_name) if self.labelled else [None] * len(frames)
        )

        def check_scorable(index: int) -> tuple[Frame, Any]:
            if self.stored:
                open_stored(self.stored[frames[index].name], frames[index])
            return check(frames[index], sources, pictures), passed(truths[index])

        usable = check_all(range(len(frames)), check_scorable, self.how.skip_bad_samples)
        return [frame for frame, _ in usable], [truth for _, truth in usable if truth]

    def _main_metric(self) -> str:
        offered = [*metrics.DEPTH_METRICS, "depth_score"] if self.has_depth else []
        offered += ["epe", "d1"] if self.has_disparity else []
        offered += metrics.VIEW_METRICS if self.source else []
        if not offered:
            raise UserError(
                "this ground truth is disparity, which only a model trained on stereo pairs predicts"
            )
        main = self.how.best_metric or offered[0]
        if main not in offered:
            raise UserError(
                f"--best_metric {main}: on the {self.split} split there are {', '.join(offered)}"
            )
        return main

    def _needs_scaling(self, model: DepthModel | None) -> bool:
        """Unless the protocol or the user decides, depth is scaled to the truth's median where it is not in metres."""
        if self.protocol.always_scaled or self.how.median_scaling is not None:
            return self.protocol.always_scaled or bool(self.how.median_scaling)
        if model is None or model.unit != "metres":
            return model is not None
        if not self.has_depth:
            return False

        for frame in self.frames:
            if any(
                model.unit_for(frame.size, frame.camera, output) != "metres"
                for output in self.outputs
            ):
                log.warning(
                    f"depth is median-scaled: {frame.name} does not have the training camera's shape"
                )
                return True
        if assumed := sum(frame.camera is None for frame in self.frames):
            log.warning(
                f"{assumed} picture(s) have no camera file, and are taken to be from the training camera"
            )
        return False

    def _baseline(
        self, scored: Scores, stored: Mapping[str, float] | None
    ) -> tuple[Mapping[str, float], str]:
        """Return the constant `depth` and `disparity` that the baseline answers with, and its name."""
        own, stored = (
            found if found and scored.keys() <= found.keys() else None
            for found in (self.training_baseline, stored)
        )
        kind = "disparity" if self.main in ("epe", "d1") else "depth"
        constant, name = fitted(own, stored, lambda: scored, f"median {kind}")
        if self.main in metrics.VIEW_METRICS:
            return constant, "the unwarped view"
        if self.scaled and kind == "depth":  # the model is told each picture's median too
            return constant, "a constant, median-scaled"
        return constant, name

    def score(self, model: DepthModel | None, batch: Batch) -> list[Row]:
        """Return the scores of each sample in a batch of `dataset`."""
        indices = batch["index"].tolist()
        frames = [self.frames[index] for index in indices]
        reached = {*model.trained_outputs(), self.how.output} if model else {"stored"}
        depths = {
            name: self._predict(model, to_floats(batch), frames, name)
            for name in self.outputs
            if name in reached
        }
        motions = (
            model.motion(batch["image"], batch["next"], False)
            if model and self.source == "next"
            else None
        )

        rows = []
        for position, (frame, truth) in enumerate(zip(frames, batch["truth"], strict=True)):
            row: dict[str, Scores] = {name: {} for name in (*depths, "baseline")}
            metres = in_metres(truth, frame.truth)
            with torch.autocast(truth.device.type, enabled=False):
                for output, maps in depths.items():
                    depth = maps[position][0]
                    adapted = depth * camera_factor(model, frame.camera, output) if model else depth
                    if self.has_depth:
                        row[output] |= metrics.depth_errors(
                            adapted, metres, self.protocol, self.scaled
                        )
                    if self.has_disparity and model:
                        row[output] |= metrics.disparity_errors(
                            to_disparity(model, depth, frame.camera, output), truth
                        )
                    if self.source:
                        motion = None if motions is None else motions[position]
                        rebuilt = _rebuild(frame, batch[self.source][position], adapted, motion)
                        row[output] |= metrics.view_errors(rebuilt, batch["image"][position])

                if self.has_depth:
                    constant = truth.new_full((1, 1), self.constant["depth"])
                    row["baseline"] |= metrics.depth_errors(
                        constant, metres, self.protocol, self.scaled
                    )
                if self.has_disparity:
                    constant = truth.new_full((1, 1), self.constant["disparity"])
                    row["baseline"] |= metrics.disparity_errors(constant, truth)
                if self.source:
                    row["baseline"] |= metrics.view_errors(
                        batch[self.source][position], batch["image"][position]
                    )
            rows.append({"index": indices[position], "scores": row})
        return rows

    def _predict(
        self, model: DepthModel | None, batch: Batch, frames: list[Frame], output: str
    ) -> Sequence[Tensor]:
        """Return depth [1, h, w] for each frame."""
        image, other = batch["image"], batch.get("other")
        if model is None:
            return [
                open_stored(self.stored[frame.name], frame).to(image.device)[None]
                for frame in frames
            ]
        # Mirrored, a right view is the left one of its pair, which is what the stereo output expects.
        turned = image.new_tensor(
            [output == "stereo" and not frame.is_left for frame in frames]
        ).bool()

        def mirror(views: Tensor) -> Tensor:
            return torch.where(turned.view(-1, 1, 1, 1), views.flip(-1), views)

        other = None if other is None else mirror(other)
        return mirror(
            estimate(model, mirror(image), other, output, self.how.post_processing)
        ).unbind()

    def evaluation(
        self, model: DepthModel | None, rows: list[Row], device: torch.device, draw: bool
    ) -> Evaluation:
        """Return the means of all rows. The default output's have plain names; with several, each also has its own."""
        first = model.choose_output(self.how.output) if model else "stored"
        means = {
            name: self._means([row["scores"][name] for row in rows]) for name in rows[0]["scores"]
        }
        several = [name for name in self.outputs if name in means and len(self.outputs) > 1]
        by_output = {
            f"{output}_{name}": value for output in several for name, value in means[output].items()
        }
        by_frame = {row["index"]: row["scores"][first] for row in rows}
        return Evaluation(
            samples=len(rows),
            metrics=means[first] | by_output,
            main=self.main,
            higher_is_better=self.main in metrics.HIGHER_IS_BETTER,
            baseline={
                name: value
                for name, value in means["baseline"].items()
                if not name.startswith("scale")
            },
            baseline_name=self.baseline_name,
            split=self.split,
            outputs={output: f"{output}_{self.main}" for output in several},
            predictions=[
                {"image": self.frames[index].name, **scores} for index, scores in by_frame.items()
            ],
            pictures=self._pictures(model, first, by_frame, device) if draw else [],
            protocol=self._describe(first),
        )

    def _describe(self, output: str) -> str:
        notes = (
            [self.protocol_name, "median scaling" if self.scaled else "no scaling"]
            if self.labelled
            else ["views"]
        )
        if self.how.improved_truth and self.frames[0].protocol == "kitti":
            notes.append("improved truth")
        if self.how.post_processing != "none" and output != "stereo":
            notes.append(f"{self.how.post_processing} post-processing")
        return ", ".join([*notes, f"{output} output", f"{self.frames[0].image.suffix[1:]} files"])

    def _pictures(
        self,
        model: DepthModel | None,
        output: str,
        by_frame: dict[int, Scores],
        device: torch.device,
    ) -> list[Picture]:
        main = {
            index: metrics.with_combined(scores)[self.main] for index, scores in by_frame.items()
        }
        worst = sorted(
            main, key=main.__getitem__, reverse=self.main not in metrics.HIGHER_IS_BETTER
        )

        pictures = []
        for section, indices in {"Samples": list(main)[:4], "Worst": worst[:4]}.items():
            for index in indices:
                frame, batch = self.frames[index], data.collate([self.dataset[index]])
                views = {
                    name: batch[name].to(device) / 255 for name in ("image", *self.dataset.sources)
                }
                depth = self._predict(model, views, [frame], output)[0][0].cpu()
                if model:
                    depth = depth * camera_factor(model, frame.camera, output)
                if self.scaled:
                    depth = depth * by_frame[index].get("scale", 1)

                truth = in_metres(batch["truth"][0], frame.truth) if self.has_depth else None
                image = comparison(views["image"][0].cpu(), depth, truth)
                pictures.append(
                    Picture(section, frame.name, f"{self.main} {main[index]:.3f}", image)
                )
        return pictures

    def _means(self, rows: list[Scores]) -> Scores:
        means = {
            name: float(np.mean([row[name] for row in rows])) for name in rows[0] if name != "scale"
        }
        if self.scaled and "scale" in rows[0]:
            ratios = np.array([row["scale"] for row in rows])
            means |= {
                "scale": float(np.median(ratios)),
                "scale_spread": float(np.std(ratios / np.median(ratios))),
            }
        return metrics.with_combined(means)


def _protocol_name(frame: Frame, how: Scoring) -> str:
    name = how.protocol or frame.protocol
    if name == "kitti_niantic" and frame.protocol != "kitti":  # a KITTI preset on other data
        name = frame.protocol
    if name == "kitti_niantic" and how.improved_truth:
        name = "kitti_niantic_improved"
    if name not in metrics.PROTOCOLS:
        raise UserError(f"--protocol {name}: there are {', '.join(metrics.PROTOCOLS)}")
    return name


def _rebuild(frame: Frame, source: Tensor, depth: Tensor, motion: Tensor | None) -> Tensor:
    """Warp source [3, H, W] by the target's depth [H, W] and a motion [3, 4], or else the step to the other camera."""
    assert frame.camera is not None
    if motion is None:
        motion = sideways_motion(
            depth.new_tensor([(frame.camera.baseline or 0) * (-1 if frame.is_left else 1)])
        )[0]
    return Warp(source[None], frame.camera.matrix(*depth.shape).to(depth)[None], motion[None])(
        depth[None, None]
    )[0]
