"""Scoring frames: against ground truth, or else by the view that their depth rebuilds."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from common.cache import stamp
from common.results import Evaluation, Picture, example_pictures

from . import data, metrics
from .criteria import Criteria, Scoring
from .frame import Frame
from .geometry import Warp, sideways_motion
from .inference import DepthEstimator, camera_factor, estimate, to_disparity
from .pictures import comparison
from .stages import Batch
from .stored import open_stored
from .summary import Row, Scores, summarise
from .transforms import to_floats
from .truth import in_metres

_SIZE_WITHOUT_MODEL = 192, 640  # of the images in the report


class Evaluator:
    """Scores one split. `model` is None when stored depth maps are scored.

    The baseline is fitted on `training`, or else is the model's `stored_baseline`.
    Every process must make one.
    """

    def __init__(
        self,
        frames: Sequence[Frame],
        split: str,
        model: DepthEstimator | None,
        how: Scoring,
        training: Sequence[Frame] = (),
        stored_baseline: Mapping[str, Any] | None = None,
    ) -> None:
        criteria = Criteria(frames, split, model, how, training, stored_baseline)
        self.criteria = criteria
        self.frames = criteria.frames
        self.how = how

        size = (model.config.height, model.config.width) if model else _SIZE_WITHOUT_MODEL
        self.dataset = data.EvaluationSet(self.frames, size, criteria.views, criteria.labelled)
        if model and model.keeps_size and not (criteria.source or criteria.has_disparity):
            self.dataset.keeps_size = True
        self.dataset.contents += [truth["content"] for truth in criteria.truths]

    def about(self) -> str:
        """Return what the rows depend on besides the options and the dataset."""
        files = [entry for entry in self.criteria.stored.values() if isinstance(entry, Path)]
        return repr(self.criteria.constant) + stamp(files)

    def score(self, model: DepthEstimator | None, batch: Batch) -> list[Row]:
        """Return the scores of each sample in a batch of `dataset`."""
        batch = to_floats(batch)
        indices = batch["index"].tolist()
        frames = [self.frames[index] for index in indices]

        outputs = self.criteria.outputs
        if model is not None and not self.how.output:
            outputs = [name for name in outputs if name in model.trained_outputs()]
        depths = {output: self._depths(model, batch, frames, output) for output in outputs}

        views = {name: batch[name] for name in ("image", "truth", *self.criteria.views)}
        if model is not None and self.criteria.source == "next":
            views["motion"] = model.travel(batch["image"], batch["next"], False)

        rows = []
        with torch.autocast(batch["image"].device.type, enabled=False):
            for position, frame in enumerate(frames):
                sample = {name: values[position] for name, values in views.items()}
                sample["metres"] = in_metres(sample["truth"], frame.truth)
                scores = {
                    output: self._score_depth(model, output, maps[position][0], frame, sample)
                    for output, maps in depths.items()
                }
                scores["baseline"] = self._score_baseline(sample)
                if self.criteria.has_depth and "rows" in self.criteria.constant:
                    by_row = sample["truth"].new_tensor(self.criteria.constant["rows"])[:, None]
                    scores["by row"] = scores["baseline"] | self._depth_errors(by_row, sample)
                rows.append({"index": indices[position], "scores": scores})
        return rows

    def evaluation(
        self, model: DepthEstimator | None, rows: list[Row], device: torch.device, draw: bool
    ) -> Evaluation:
        """Return the means of all rows, with the report's pictures if `draw`."""
        output = model.choose_output(self.how.output) if model else "stored"
        result = summarise(self.criteria, rows, output)
        if draw:
            result.pictures = self._pictures(model, output, rows, device)
        return result

    def _depths(
        self, model: DepthEstimator | None, batch: Batch, frames: list[Frame], output: str
    ) -> Sequence[Tensor]:
        """Return depth [1, h, w] for each frame."""
        image = batch["image"]
        if model is None:
            maps = [open_stored(self.criteria.stored[frame.name], frame) for frame in frames]
            return [depth.to(image.device)[None] for depth in maps]

        if "unresized" in batch:  # a narrower image has smaller disparities
            post_processing, width = self.how.post_processing, model.config.width
            return [
                estimate(model, own[None] / 255, None, output, post_processing)[0]
                * (own.shape[-1] / width)
                for own in batch["unresized"]
            ]

        # Mirrored, a right view is the left one of its pair, as the stereo output expects.
        is_turned = [output == "stereo" and not frame.is_left for frame in frames]
        turned = image.new_tensor(is_turned).bool().view(-1, 1, 1, 1)

        def mirror(views: Tensor) -> Tensor:
            return torch.where(turned, views.flip(-1), views)

        other = mirror(batch["other"]) if "other" in batch else None
        depth = estimate(model, mirror(image), other, output, self.how.post_processing)
        return mirror(depth).unbind()

    def _score_depth(
        self,
        model: DepthEstimator | None,
        output: str,
        depth: Tensor,
        frame: Frame,
        sample: Mapping[str, Tensor],
    ) -> Scores:
        """Score one output's depth [h, w], which is for the training camera."""
        criteria = self.criteria
        adapted = depth * camera_factor(model, frame.camera, output) if model else depth

        scores: Scores = {}
        if criteria.has_depth:
            scores |= self._depth_errors(adapted, sample)
        if criteria.has_disparity and model:
            disparity = to_disparity(model, depth, frame.camera, output)
            scores |= metrics.disparity_errors(disparity, sample["truth"])
        if criteria.source:
            if model and frame.camera == model.config.camera:
                frame = dataclasses.replace(frame, camera=model.camera)  # with a learned focal
            rebuilt = _rebuild(frame, sample[criteria.source], adapted, sample.get("motion"))
            scores |= metrics.view_errors(rebuilt, sample["image"])
        return scores

    def _score_baseline(self, sample: Mapping[str, Tensor]) -> Scores:
        criteria = self.criteria
        truth = sample["truth"]

        scores: Scores = {}
        if criteria.has_depth:
            depth = truth.new_full((1, 1), criteria.constant["depth"])
            scores |= self._depth_errors(depth, sample)
        if criteria.has_disparity:
            disparity = truth.new_full((1, 1), criteria.constant["disparity"])
            scores |= metrics.disparity_errors(disparity, truth)
        if criteria.source:
            scores |= metrics.view_errors(sample[criteria.source], sample["image"])
        return scores

    def _depth_errors(self, depth: Tensor, sample: Mapping[str, Tensor]) -> Scores:
        criteria = self.criteria
        return metrics.depth_errors(depth, sample["metres"], criteria.protocol, criteria.scaled)

    def _pictures(
        self, model: DepthEstimator | None, output: str, rows: list[Row], device: torch.device
    ) -> list[Picture]:
        criteria = self.criteria
        scores = {row["index"]: row["scores"][output] for row in rows}
        main = {index: metrics.with_combined(scores[index])[criteria.main] for index in scores}

        def draw(index: int) -> tuple[str, str, Image.Image]:
            frame = self.frames[index]
            batch = data.collate([self.dataset[index]])
            views = {name: batch[name].to(device) / 255 for name in ("image", *criteria.views)}

            depth = self._depths(model, views, [frame], output)[0][0].cpu()
            if model:
                depth = depth * camera_factor(model, frame.camera, output)
            if criteria.scaled:
                depth = depth * scores[index].get("scale", 1)

            truth = in_metres(batch["truth"][0], frame.truth) if criteria.has_depth else None
            # The model's input may be stretched, and the picture should not be.
            image = views["image"].cpu()
            rows = round(image.shape[3] * frame.size[1] / frame.size[0])
            image = F.interpolate(image, (max(1, rows), image.shape[3]), mode="bilinear")[0]
            picture = comparison(image, depth, truth)
            return frame.name, f"{criteria.main} {main[index]:.3f}", picture

        badness = main
        if criteria.main in metrics.HIGHER_IS_BETTER:  # reverse the order, and stay above 0
            badness = {index: math.exp(-score) for index, score in main.items()}
        return example_pictures(badness, draw)


Benchmark = Evaluator  # the name that copies of the first release's script import


def _rebuild(frame: Frame, source: Tensor, depth: Tensor, motion: Tensor | None) -> Tensor:
    """Warp `source` [3, H, W] by the target's depth [H, W] and a motion [3, 4].

    Without a motion, `source` is from the pair's other camera.
    """
    assert frame.camera is not None
    if motion is None:
        baseline = frame.camera.baseline or 0
        step = -baseline if frame.is_left else baseline
        motion = sideways_motion(depth.new_tensor([step]))[0]

    intrinsics = frame.camera.matrix(*depth.shape).to(depth)
    warp = Warp(source[None], intrinsics[None], motion[None])
    return warp(depth[None, None])[0]
