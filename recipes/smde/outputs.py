"""The files that prediction writes for one image. Large ones go in strips, to keep memory low."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common import files

from .camera import Camera
from .frame import Frame
from .geometry import back_project
from .inference import TRAINED_FOR_NO_CAMERA, DepthEstimator
from .videos import video_of

log = logging.getLogger(__name__)

_STRIP = 2_000_000  # pixels
LEAST_PICTURE = 4096  # the bytes that the smallest file takes on a disk


def picture_budgets(frames: Sequence[Frame]) -> list[int]:
    """Return the bytes that each frame's picture may take, or 0 for no picture.

    A video may have too few bytes for a picture of every frame.
    """
    lengths = Counter(video_of(frame.image) for frame in frames)
    positions: Counter[Path] = Counter()
    budgets = []
    for frame in frames:
        video = video_of(frame.image)
        if video is None:
            budgets.append(frame.image.stat().st_size)
            continue

        per_frame = video.stat().st_size / lengths[video]
        every = math.ceil(LEAST_PICTURE / per_frame)
        budgets.append(0 if positions[video] % every else int(every * per_frame))
        positions[video] += 1
    return budgets


def known_camera(model: DepthEstimator, frame: Frame) -> tuple[Camera | None, str]:
    """Return a frame's camera, and whether it is "given", "assumed" or "unknown"."""
    if frame.camera is not None and not frame.camera_assumed:
        return frame.camera, "given"
    if model.has_training_shape(frame.size) and TRAINED_FOR_NO_CAMERA not in model.provenance.facts:
        return model.camera, "assumed"
    return None, "unknown"


def warn_of_guesses(
    model: DepthEstimator, frames: Sequence[Frame], output: str, point_cloud: bool
) -> None:
    if model.unit != "metres":
        log.warning("depth is relative, not in metres: this model knows no scale")

    units = [model.unit_for(frame.size, frame.camera, output) for frame in frames]
    relative = len(units) - units.count(model.unit)
    if relative:
        log.warning(
            f"depth is relative for {relative} image(s) "
            "that do not have the training camera's shape"
        )

    cameras = Counter(known_camera(model, frame)[1] for frame in frames)
    if cameras["assumed"] and (model.unit == "metres" or point_cloud):
        log.warning(
            f"{cameras['assumed']} image(s) are taken to be from the training camera; "
            "--camera names another"
        )
    if cameras["unknown"] and point_cloud:
        log.warning(
            f"no point cloud for {cameras['unknown']} image(s) from an unknown camera; "
            "give --camera"
        )


def write_depth(
    folder: Path, stem: str, depth: Tensor, unit: str, as_array: bool = True, as_png: bool = True
) -> dict[str, Any]:
    """Write depth [H, W] as floats and as a 16-bit PNG, and return the entries of its row."""
    values = depth.cpu().numpy()
    row: dict[str, Any] = {}
    if as_array:
        row["depth"] = f"depth/{stem}.npy"
        with files.atomic(folder / row["depth"]) as draft, draft.open("wb") as file:
            np.save(file, values)

    if as_png:
        # Metres get KITTI's steps of 1/256, and stop at 256 m. Relative depth fills the range.
        row["depth_png"] = f"depth/{stem}.png"
        row["png_scale"] = 256.0 if unit == "metres" else 65535 / float(values.max())
        levels = np.empty(values.shape, np.uint16)
        for rows in _strips(*values.shape):
            levels[rows] = np.rint(values[rows] * row["png_scale"]).clip(1, 65535)
        with files.atomic(folder / row["depth_png"]) as draft:
            Image.fromarray(levels).save(draft, "PNG", compress_level=1)

    step = math.isqrt(values.size // (8 * _STRIP)) + 1
    return row | {"unit": unit, "median_depth": float(np.median(values[::step, ::step]))}


def write_point_cloud(
    folder: Path,
    stem: str,
    depth: Tensor,
    image: Image.Image,
    camera: Camera,
    usable: Image.Image | None = None,
) -> str:
    """Write a coloured point for each pixel that is `usable`: x right, y down, z forward."""

    def parts() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for rows in _strips(*depth.shape):
            intrinsics = camera.matrix(*depth.shape)
            intrinsics[1, 2] -= rows.start
            with torch.autocast("cpu", enabled=False):
                points = back_project(depth[rows].cpu(), intrinsics).flatten(1).T.numpy()

            box = 0, rows.start, image.width, rows.stop
            kept = np.asarray(usable.crop(box)).ravel() > 0 if usable else slice(None)
            yield points[kept], np.asarray(image.crop(box)).reshape(-1, 3)[kept]

    left_out = usable.histogram()[0] if usable else 0
    write_ply(folder / "depth" / f"{stem}.ply", depth.numel() - left_out, parts())
    return f"depth/{stem}.ply"


def write_ply(path: Path, count: int, parts: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
    """Write a binary PLY from parts of positions [N, 3] and colours [N, 3], `count` in all."""
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {count}"]
    header += [f"property float {axis}" for axis in "xyz"]
    header += [f"property uchar {colour}" for colour in ("red", "green", "blue")]

    with files.atomic(path) as draft, draft.open("wb") as file:
        file.write("\n".join([*header, "end_header\n"]).encode())
        for points, colours in parts:
            vertices = np.empty(len(points), [("position", "<f4", 3), ("colour", "u1", 3)])
            vertices["position"] = points
            vertices["colour"] = colours
            file.write(vertices.tobytes())


def _strips(height: int, width: int) -> Iterator[slice]:
    rows = max(1, _STRIP // width)
    return (slice(top, min(top + rows, height)) for top in range(0, height, rows))
