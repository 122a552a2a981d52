"""From each predicted map to its row and its files, for images and for videos."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from common import files
from common.errors import UserError
from common.results import file_stem
from common.run import Predictions

from . import outputs, pictures
from .frame import Frame
from .inference import DepthEstimator, camera_factor
from .metrics import resize
from .video_outputs import video_outputs
from .videos import video_of


@dataclass(frozen=True)
class Saving:
    """depth_estimation.py explains each entry."""

    draws: bool
    save_depth: bool
    save_depth_png: bool
    point_cloud: bool
    video_depth: str
    fused_cloud: bool


class Writer:
    """Every process must make one, and `add` its own frames."""

    def __init__(
        self, folder: Path, model: DepthEstimator, frames: Sequence[Frame], output: str, how: Saving
    ) -> None:
        self.folder = folder
        self.model = model
        self.frames = frames
        self.output = output
        self.how = how
        self.factors = [camera_factor(model, frame.camera, output, exact=True) for frame in frames]
        self.budgets = outputs.picture_budgets(frames)
        self.videos = video_outputs(frames, folder, (model.config.height, model.config.width))
        self.follows_camera = bool(self.videos) and model.has_motion

        if how.fused_cloud and not self.follows_camera:
            raise UserError("--fused_cloud needs a video, and a model that has trained on video")
        for video in self.videos.values() if how.fused_cloud else []:
            if outputs.known_camera(model, next(iter(video.frames.values())))[0] is None:
                raise UserError(f"{video.video}: --fused_cloud needs its camera; give --camera")

    def make_room(self, claim: Callable[[str], Path]) -> None:
        """The first process calls this before any writes."""
        how = self.how
        if self.videos or how.save_depth or how.save_depth_png or how.point_cloud:
            claim("depth")
        for video in self.videos.values():
            video.make_room()

    def add(self, out: Predictions, index: int, seen: Tensor, motion: Tensor | None) -> None:
        """Take the model's depth [h, w] of one frame, and any motion [3, 4] to the one before."""
        frame = self.frames[index]
        depth = self.factors[index] * seen
        video = self.videos.get(video_of(frame.image))
        has_own_files = video is None or self.how.video_depth == "files"

        row = self._row(index, depth, has_own_files)
        if video is not None:
            row |= video.add(index, depth, motion)
            if not self.how.save_depth:
                del row["depth_array"], row["array_index"]
        out.add(index, row)

        budget = self.budgets[index]
        if video is not None and not has_own_files:
            budget = video.picture_budget(index)
        if self.how.draws and budget:
            picture = pictures.coloured_depth(depth, frame.size)
            caption = f"median depth {row['median_depth']:.3g} ({row['unit']})"
            out.add_picture(index, frame.name, picture, caption, budget)

    def finish_videos(self, out: Predictions) -> None:
        """The first process calls this once all frames are in."""
        motions = defaultdict(list)
        for index, row in out.items() if self.follows_camera else []:
            if "motion" in row:
                motions[video_of(self.frames[index].image)].append(row["motion"])

        for path, video in self.videos.items():
            if self.how.draws:
                video.write_coloured()
            if self.follows_camera:
                poses = video.write_path(motions[path])
                camera, _ = outputs.known_camera(self.model, next(iter(video.frames.values())))
                if self.how.fused_cloud and camera:
                    video.write_fused_cloud(poses, camera)
            if not self.how.save_depth:
                files.remove(self.folder / video.array)

    def _row(self, index: int, depth: Tensor, has_own_files: bool) -> dict[str, Any]:
        frame, how = self.frames[index], self.how
        width, height = frame.size
        unit = self.model.unit_for(frame.size, frame.camera, self.output)
        camera, origin = outputs.known_camera(self.model, frame)

        row: dict[str, Any] = {"image": frame.name, "output": self.output, "camera": origin}
        if unit == "metres" and camera and camera.baseline:
            row["focal_baseline"] = camera.fx * width * camera.baseline  # depth times disparity
        if camera and camera.lenses:  # the outputs are this pinhole camera's
            row["rectified"] = [camera.fx * width, camera.fy * height]
            row["rectified"] += [camera.cx * width, camera.cy * height]

        # A frame's own files have the input's size.
        stem = file_stem(index, frame.name)
        if has_own_files or how.point_cloud:
            depth = resize(depth, (height, width))
        if how.point_cloud and camera:
            usable = frame.usable(frame.size) if frame.mask else None
            row["point_cloud"] = outputs.write_point_cloud(
                self.folder, stem, depth, frame.load(frame.image), camera, usable
            )
        kinds = has_own_files and how.save_depth, has_own_files and how.save_depth_png
        return row | outputs.write_depth(self.folder, stem, depth, unit, *kinds)
