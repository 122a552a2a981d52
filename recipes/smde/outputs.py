"""The files that prediction writes for one picture."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common import files

from .camera import Camera
from .geometry import back_project


def write_depth(folder: Path, stem: str, depth: Tensor, unit: str) -> dict[str, Any]:
    """Write depth [H, W] as floats and as a 16-bit PNG, and return their entries for predictions.jsonl."""
    values = depth.cpu().numpy()
    # Metres get KITTI's steps of 1/256, and stop at 256 m. Relative depth uses the whole range.
    scale = 256.0 if unit == "metres" else 65535 / float(values.max())
    row = {"depth": f"depth/{stem}.npy", "depth_png": f"depth/{stem}.png"}
    with files.atomic(folder / row["depth"]) as draft, draft.open("wb") as file:
        np.save(file, values)
    with files.atomic(folder / row["depth_png"]) as draft:
        Image.fromarray(np.rint(values * scale).clip(1, 65535).astype(np.uint16)).save(draft, "PNG", compress_level=1)
    return row | {"png_scale": scale, "unit": unit, "median_depth": float(np.median(values))}


def write_point_cloud(folder: Path, stem: str, depth: Tensor, image: Image.Image, camera: Camera) -> str:
    """Write a binary PLY with a coloured point for each pixel: x right, y down, z forward."""
    with torch.autocast("cpu", enabled=False):
        points = back_project(depth.cpu(), camera.matrix(*depth.shape)).flatten(1).T.numpy()
    vertices = np.empty(len(points), [("position", "<f4", 3), ("colour", "u1", 3)])
    vertices["position"], vertices["colour"] = points, np.asarray(image).reshape(-1, 3)
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(points)}"]
    header += [f"property float {axis}" for axis in "xyz"] + [f"property uchar {c}" for c in ("red", "green", "blue")]
    with files.atomic(folder / "depth" / f"{stem}.ply") as draft:
        draft.write_bytes("\n".join([*header, "end_header\n"]).encode() + vertices.tobytes())
    return f"depth/{stem}.ply"
