"""What prediction writes for a whole video: its depth, a coloured video, a path and a cloud."""

from __future__ import annotations

import dataclasses
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import scipy
import torch
from PIL import Image
from torch import Tensor

from common import files
from common.results import file_stem
from common.video import write_video

from . import videos
from .camera import Camera
from .frame import Frame
from .geometry import back_project
from .outputs import LEAST_PICTURE, write_ply
from .pictures import draw

_HEADER = 128  # bytes of a `.npy` file before its values
_LONGEST = 960  # pixels of the coloured video's side
_PICTURES = 12  # of one video, for the report
_FUSED_FRAMES = 300


def with_earlier_frames(frames: Sequence[Frame]) -> list[Frame]:
    """Make `previous` the frame that is predicted before each one of a video, or else itself."""
    last: dict[Path | None, Path] = {}
    linked = []
    for frame in frames:
        video = videos.video_of(frame.image)
        earlier = last.get(video, frame.image) if video else frame.image
        linked.append(dataclasses.replace(frame, previous=earlier))
        last[video] = frame.image
    return linked


@dataclass
class VideoOutput:
    """One video's files. Any process may `add` frames; the first does the rest."""

    video: Path
    folder: Path  # the output folder
    stem: str
    size: tuple[int, int]  # the model's height and width
    frames: dict[int, Frame] = field(default_factory=dict)  # by their index among all inputs

    def __post_init__(self) -> None:
        self.places = {index: place for place, index in enumerate(self.frames)}
        all_times = videos.describe(self.video)["times"]
        self.times = [all_times[int(frame.image.stem)] for frame in self.frames.values()]
        self.array = f"depth/{self.stem}.npy"

    def make_room(self) -> None:
        """Write the array without values, unless a launch that was stopped has."""
        path = self.folder / self.array
        if not path.is_file():
            with files.atomic(path) as draft:
                np.lib.format.open_memmap(draft, "w+", "<f2", (len(self.frames), *self.size))

    def picture_budget(self, index: int) -> int:
        """Return the bytes for a frame's picture: 0 for all but a few, which share the video's."""
        size = self.video.stat().st_size
        count = min(_PICTURES, max(1, size // LEAST_PICTURE))
        is_shown = self.places[index] % math.ceil(len(self.frames) / count) == 0
        return size // count if is_shown else 0

    def add(self, index: int, depth: Tensor, motion: Tensor | None) -> dict[str, Any]:
        """Store depth [h, w], and return the frame's part of a row.

        `motion` [3, 4] leads from this frame's camera to the one before.
        """
        place = self.places[index]
        values = depth.clamp(max=65504).cpu().numpy().astype("<f2")
        with (
            files.writing(self.folder / self.array),
            (self.folder / self.array).open("r+b") as file,
        ):
            os.pwrite(file.fileno(), values.tobytes(), _HEADER + place * values.nbytes)

        row = {"source": self.video.name, "frame": int(self.frames[index].image.stem)}
        row |= {"time": self.times[place], "depth_array": self.array, "array_index": place}
        if motion is not None:
            row["motion"] = (motion if place else torch.eye(4)[:3]).tolist()
        return row

    def read(self, place: int) -> Tensor:
        count = math.prod(self.size)
        offset = _HEADER + 2 * place * count
        values = np.fromfile(self.folder / self.array, "<f2", count, offset=offset)
        return torch.from_numpy(values.astype(np.float32)).view(self.size)

    def write_coloured(self) -> None:
        """Write the depth as a video, in which a colour is the same distance throughout."""
        count = len(self.frames)
        sampled = [self.read(place)[::4, ::4] for place in range(0, count, count // 100 + 1)]
        top = float(np.percentile(torch.stack(sampled), 95))

        size = next(iter(self.frames.values())).size
        width, height = (max(2, round(side * min(1, _LONGEST / max(size)))) for side in size)
        images = (
            draw("depth", self.read(place)[None], top).resize(
                (width, height), Image.Resampling.BILINEAR
            )
            for place in range(count)
        )
        seconds = self.times[-1] - self.times[0]
        fps = (count - 1) / seconds if seconds > 0 else 1
        write_video(self.folder / f"depth/{self.stem}.mp4", images, fps, preset="veryfast")

    def write_path(self, motions: Iterable[Any]) -> list[np.ndarray]:
        """Write the camera's path in TUM's format, and return its poses [4, 4]."""
        pose = np.eye(4)
        poses, lines = [], ["# timestamp tx ty tz qx qy qz qw"]
        for time, motion in zip(self.times, motions, strict=True):
            pose = pose @ np.vstack([motion, [0, 0, 0, 1]])
            poses.append(pose)
            numbers = [
                time,
                *pose[:3, 3],
                *scipy.spatial.transform.Rotation.from_matrix(pose[:3, :3]).as_quat(),
            ]
            lines.append(" ".join(f"{number:.6f}" for number in numbers))
        files.write_text(self.folder / f"depth/{self.stem}_path.txt", "\n".join(lines) + "\n")
        return poses

    def write_fused_cloud(self, poses: list[np.ndarray], camera: Camera) -> None:
        """Write the frames' nearer points in the first camera's axes, one for each small cube."""
        height, width = self.size
        frames = list(self.frames.values())
        cube = float(self.read(0).median()) / 100
        points, colours = np.empty((0, 3), np.float32), np.empty((0, 3), np.uint8)

        for place in range(0, len(frames), len(frames) // _FUSED_FRAMES + 1):
            frame, depth, pose = frames[place], self.read(place), poses[place]
            kept = (depth <= depth.flatten().quantile(0.8)).numpy()  # errors grow with distance
            kept &= np.asarray(frame.usable((width, height))) > 0
            own = back_project(depth, camera.matrix(height, width)).numpy()[:, kept].T
            image = np.asarray(frame.load(frame.image).resize((width, height)))

            points = np.vstack([points, own @ pose[:3, :3].T + pose[:3, 3]], dtype=np.float32)
            colours = np.vstack([colours, image[kept]])
            cells = np.floor(points / cube).astype(np.int64) @ [1 << 42, 1 << 21, 1]
            _, first = np.unique(cells, return_index=True)
            points, colours = points[first], colours[first]
        write_ply(self.folder / f"depth/{self.stem}_fused.ply", len(points), [(points, colours)])


def video_outputs(
    frames: Sequence[Frame], folder: Path, size: tuple[int, int]
) -> dict[Path | None, VideoOutput]:
    """Return the output of each video among the frames. Every process must make the same call."""
    by_video: dict[Path, dict[int, Frame]] = defaultdict(dict)
    for index, frame in enumerate(frames):
        video = videos.video_of(frame.image)
        if video is not None:
            by_video[video][index] = frame
    return {
        video: VideoOutput(video, folder, file_stem(min(own), video.name), size, own)
        for video, own in by_video.items()
    }
