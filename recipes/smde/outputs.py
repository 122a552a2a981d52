"""The files that prediction writes for one picture. Large ones are worked on in strips, to keep memory low."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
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
from .videos import video_of

_STRIP = 2_000_000  # pixels
_LEAST_PICTURE = 4096  # the bytes that the smallest file takes on a disk


def picture_budgets(frames: Sequence[Frame]) -> list[int]:
    """Return the bytes that each frame's picture may take, or 0 for none: a video has too few for all its frames."""
    lengths = Counter(video_of(frame.image) for frame in frames)
    budgets = []
    for frame in frames:
        if video := video_of(frame.image):
            share = video.stat().st_size / lengths[video]
            every = math.ceil(_LEAST_PICTURE / share)
            budgets.append(0 if int(frame.image.stem) % every else int(every * share))
        else:
            budgets.append(frame.image.stat().st_size)
    return budgets


def write_depth(
    folder: Path, stem: str, depth: Tensor, unit: str, as_array: bool = True, as_png: bool = True
) -> dict[str, Any]:
    """Write depth [H, W] as floats and as a 16-bit PNG, and return their entries for predictions.jsonl."""
    values = depth.cpu().numpy()
    row: dict[str, Any] = {}
    if as_array:
        row["depth"] = f"depth/{stem}.npy"
        with files.atomic(folder / row["depth"]) as draft, draft.open("wb") as file:
            np.save(file, values)

    if as_png:
        # Metres get KITTI's steps of 1/256, and stop at 256 m. Relative depth uses the whole range.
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
    folder: Path, stem: str, depth: Tensor, image: Image.Image, camera: Camera
) -> str:
    """Write a binary PLY with a coloured point for each pixel: x right, y down, z forward."""
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {depth.numel()}"]
    header += [f"property float {axis}" for axis in "xyz"]
    header += [f"property uchar {colour}" for colour in ("red", "green", "blue")]

    with files.atomic(folder / "depth" / f"{stem}.ply") as draft, draft.open("wb") as file:
        file.write("\n".join([*header, "end_header\n"]).encode())
        for rows in _strips(*depth.shape):
            intrinsics = camera.matrix(*depth.shape)
            intrinsics[1, 2] -= rows.start
            with torch.autocast("cpu", enabled=False):
                points = back_project(depth[rows].cpu(), intrinsics).flatten(1).T.numpy()

            vertices = np.empty(len(points), [("position", "<f4", 3), ("colour", "u1", 3)])
            vertices["position"] = points
            vertices["colour"] = np.asarray(
                image.crop((0, rows.start, image.width, rows.stop))
            ).reshape(-1, 3)
            file.write(vertices.tobytes())
    return f"depth/{stem}.ply"


def _strips(height: int, width: int) -> Iterator[slice]:
    rows = max(1, _STRIP // width)
    return (slice(top, min(top + rows, height)) for top in range(0, height, rows))
