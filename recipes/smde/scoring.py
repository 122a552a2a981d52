"""Scoring a split: every output of a model, against ground truth or else by the views that its depth rebuilds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import files
from common.errors import UserError
from common.results import Evaluation, Picture
from common.samples import check_all

from . import data, metrics
from .frame import Frame, Truth, check, read_depth_file
from .geometry import Warp, sideways_motion
from .inference import camera_factor, estimate, to_disparity
from .model import DepthModel
from .pictures import comparison
from .stages import Batch
from .transforms import to_floats

Scores = dict[str, float]
Row = dict[str, Scores]  # by output, and "baseline"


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
    """A checked split. `model` is None when stored depth maps are scored."""

    def __init__(self, frames: Sequence[Frame], split: str, model: DepthModel | None, how: Scoring) -> None:
        self.split, self.how, self.protocol_name = split, how, how.protocol or frames[0].protocol
        if self.protocol_name == "kitti_niantic" and frames[0].protocol != "kitti":  # a KITTI preset on other data
            self.protocol_name = frames[0].protocol
        if self.protocol_name == "kitti_niantic" and how.improved_truth:
            self.protocol_name = "kitti_niantic_improved"
        if self.protocol_name not in metrics.PROTOCOLS:
            raise UserError(f"--protocol {self.protocol_name}: there are {', '.join(metrics.PROTOCOLS)}")
        self.protocol = metrics.PROTOCOLS[self.protocol_name]
        metric = model is None or model.unit == "metres"
        self.scaled = self.protocol.always_scaled or (not metric if how.median_scaling is None else how.median_scaling)
        self.labelled = any(frame.truth and frame.truth.path.is_file() for frame in frames)
        self.stored = _read_stored(Path(how.stored_depth).expanduser(), frames) if how.stored_depth else {}
        if not self.labelled and (model is None or how.improved_truth):
            raise UserError(f"{frames[0].where}: no frame of the {split} split has ground truth")

        self.outputs, self.source, sources = ["stored"], "", []
        if model is not None:
            self.outputs = [model.choose_output(how.output)] if how.output else list(model.outputs)
            if how.output != "stereo" and not all(frame.other for frame in frames):
                self.outputs = [name for name in self.outputs if name != "stereo"]
            sources = ["other"] if "stereo" in self.outputs else []
            if not self.labelled or how.best_metric in metrics.VIEW_METRICS:
                self.source = "other" if metric else "next"
                sources = [self.source]
        frames = data.checked(frames, sources, how.skip_bad_samples) if self.source else frames
        self.frames = check_all(frames, lambda frame: self._check(frame, sources), how.skip_bad_samples)

        truth = self.frames[0].truth if self.labelled else None
        self.has_depth = bool(truth and (truth.focal_baseline or not truth.is_disparity))
        self.has_disparity = bool(truth and truth.is_disparity and model is not None and metric)
        offered = [*metrics.DEPTH_METRICS, "depth_score"] * self.has_depth + ["epe", "d1"] * self.has_disparity
        offered += metrics.VIEW_METRICS if self.source else ()
        if not offered:
            raise UserError("this ground truth is disparity, which only a model trained on stereo pairs predicts")
        self.main = how.best_metric or offered[0]
        if self.main not in offered:
            raise UserError(f"--best_metric {self.main}: on the {split} split there are {', '.join(offered)}")
        size = (model.config.height, model.config.width) if model else (192, 640)
        self.dataset = data.EvaluationSet(self.frames, size, sources, self.labelled)

    def _check(self, frame: Frame, sources: Sequence[str]) -> Frame:
        frame = check(frame, sources)
        if self.labelled:
            if not (frame.truth and frame.truth.path.is_file()):
                missing = f" ({frame.truth.path})" if frame.truth else ""
                raise UserError(f"{frame.where}: its ground truth is missing{missing}, though other frames have theirs")
            try:
                metrics.valid_pixels(_in_metres(torch.from_numpy(frame.truth.read()), frame.truth), self.protocol)
            except UserError as error:
                raise UserError(f"{frame.where}: {error}") from None
        return frame

    def score(self, model: DepthModel | None, batch: Batch) -> list[Row]:
        """Return the scores of each sample in a batch of `dataset`."""
        frames = [self.frames[index] for index in batch["index"].tolist()]
        reached = {*model.trained_outputs(), self.how.output} if model else {"stored"}
        depths = {
            name: self._predict(model, to_floats(batch), frames, name) for name in self.outputs if name in reached
        }
        motions = model.motion(batch["image"], batch["next"], False) if model and self.source == "next" else None
        rows = []
        for position, (frame, truth) in enumerate(zip(frames, batch["truth"], strict=True)):
            row: Row = {name: {} for name in (*depths, "baseline")}
            with torch.autocast(truth.device.type, enabled=False):
                for output, maps in depths.items():
                    depth = maps[position][0]
                    adapted = depth * camera_factor(model, frame.camera, output) if model else depth
                    if self.has_depth:
                        metres = _in_metres(truth, frame.truth)
                        row[output] |= metrics.depth_errors(adapted, metres, self.protocol, self.scaled)
                    if self.has_disparity and model:
                        row[output] |= metrics.disparity_errors(to_disparity(model, depth, frame.camera, output), truth)
                    if self.source:
                        motion = None if motions is None else motions[position]
                        rebuilt = _rebuild(frame, batch[self.source][position], adapted, motion)
                        row[output] |= metrics.view_errors(rebuilt, batch["image"][position])
                if self.has_depth:
                    row["baseline"] |= metrics.depth_errors(truth.new_ones(1, 1), metres, self.protocol, True)
                if self.has_disparity:
                    row["baseline"] |= metrics.disparity_errors(truth[truth > 0].median().expand_as(truth), truth)
                if self.source:
                    row["baseline"] |= metrics.view_errors(batch[self.source][position], batch["image"][position])
            rows.append(row)
        return rows

    def _predict(self, model: DepthModel | None, batch: Batch, frames: list[Frame], output: str) -> Sequence[Tensor]:
        """Return depth [1, h, w] for each frame."""
        image, other = batch["image"], batch.get("other")
        if model is None:
            return [_open_stored(self.stored[frame.name], frame).to(image.device)[None] for frame in frames]
        # Mirrored, a right view is the left one of its pair, which is what the stereo output expects.
        turned = image.new_tensor([output == "stereo" and not frame.is_left for frame in frames]).bool()

        def mirror(views: Tensor) -> Tensor:
            return torch.where(turned.view(-1, 1, 1, 1), views.flip(-1), views)

        other = None if other is None else mirror(other)
        return mirror(estimate(model, mirror(image), other, output, self.how.post_processing)).unbind()

    def evaluation(self, model: DepthModel | None, rows: list[Row], device: torch.device, draw: bool) -> Evaluation:
        """Return the means of all rows. The default output's have plain names; with several, each also has its own."""
        first = model.choose_output(self.how.output) if model else "stored"
        higher = self.main in metrics.HIGHER_IS_BETTER
        means = {name: self._means([row[name] for row in rows]) for name in rows[0]}
        several = [name for name in self.outputs if name in means and len(self.outputs) > 1]
        scores = means[first] | {f"{output}_{k}": v for output in several for k, v in means[output].items()}
        baseline = {name: value for name, value in means["baseline"].items() if not name.startswith("scale")}
        notes = [self.protocol_name, "median scaling" if self.scaled else "no scaling"] if self.labelled else ["views"]
        notes += ["improved truth"] * bool(self.how.improved_truth and self.frames[0].protocol == "kitti")
        notes += [f"{self.how.post_processing} post-processing"] * (
            self.how.post_processing != "none" and first != "stereo"
        )
        predictions = [{"image": frame.name, **row[first]} for frame, row in zip(self.frames, rows, strict=True)]
        worst = sorted(
            range(len(rows)), key=lambda i: metrics.with_combined(rows[i][first])[self.main], reverse=not higher
        )
        pictures = []
        for section, indices in {"Samples": range(len(rows))[:4], "Worst": worst[:4]}.items() if draw else ():
            for index in indices:
                frame, batch = self.frames[index], data.collate([self.dataset[index]])
                views = {name: batch[name].to(device) / 255 for name in ("image", *self.dataset.sources)}
                depth = self._predict(model, views, [frame], first)[0][0].cpu()
                depth = depth * camera_factor(model, frame.camera, first) if model else depth
                depth = depth * rows[index][first].get("scale", 1) if self.scaled else depth
                truth = _in_metres(batch["truth"][0], frame.truth) if self.has_depth else None
                caption = f"{self.main} {metrics.with_combined(rows[index][first])[self.main]:.3f}"
                pictures.append(
                    Picture(section, frame.name, caption, comparison(views["image"][0].cpu(), depth, truth))
                )
        return Evaluation(
            samples=len(rows),
            metrics=scores,
            main=self.main,
            higher_is_better=higher,
            baseline=baseline,
            baseline_name="the unwarped view" if self.main in metrics.VIEW_METRICS else "each picture's median truth",
            split=self.split,
            outputs={output: f"{output}_{self.main}" for output in several},
            predictions=predictions,
            pictures=pictures,
            protocol=", ".join([*notes, f"{first} output", f"{self.frames[0].image.suffix[1:]} files"]),
        )

    def _means(self, rows: list[Scores]) -> Scores:
        means = {name: float(np.mean([row[name] for row in rows])) for name in rows[0] if name != "scale"}
        if self.scaled and "scale" in rows[0]:
            ratios = np.array([row["scale"] for row in rows])
            means |= {"scale": float(np.median(ratios)), "scale_spread": float(np.std(ratios / np.median(ratios)))}
        return metrics.with_combined(means)


def _in_metres(values: Tensor, truth: Truth | None) -> Tensor:
    return torch.where(values > 0, truth.focal_baseline / values, 0) if truth and truth.focal_baseline else values


def _rebuild(frame: Frame, source: Tensor, depth: Tensor, motion: Tensor | None) -> Tensor:
    """Warp source [3, H, W] by the target's depth [H, W] and a motion [3, 4], or else the step to the other camera."""
    assert frame.camera is not None
    if motion is None:
        motion = sideways_motion(depth.new_tensor([(frame.camera.baseline or 0) * (-1 if frame.is_left else 1)]))[0]
    return Warp(source[None], frame.camera.matrix(*depth.shape).to(depth)[None], motion[None])(depth[None, None])[0]


def _read_stored(path: Path, frames: Sequence[Frame]) -> dict[str, Any]:
    """Return each frame's map or file, from one array [N, h, w] or a folder of `.npy` files, in the split's order."""
    try:
        maps = [p for p in files.visible(path) if p.suffix == ".npy"] if path.is_dir() else np.load(path, mmap_mode="r")
    except (ValueError, EOFError):
        raise UserError(f"{path}: not a plain `.npy` array") from None
    if len(maps) != len(frames):
        raise UserError(f"{path}: holds {len(maps)} depth map(s) for {len(frames)} frame(s)")
    return {frame.name: entry for frame, entry in zip(frames, maps, strict=True)}


def _open_stored(entry: Any, frame: Frame) -> Tensor:
    depth = Truth(entry, read_depth_file).read() if isinstance(entry, Path) else np.array(entry, np.float32).squeeze()
    if depth.ndim != 2 or not (np.isfinite(depth) & (depth > 0)).all():
        raise UserError(f"--stored_depth: the map for {frame.name} must hold one positive number for each pixel")
    return torch.from_numpy(depth)
