"""Depth maps from elsewhere, to score in place of a model's."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import files
from common.errors import UserError

from .frame import Frame, Truth, read_depth_file, require_small_map

log = logging.getLogger(__name__)


def read_stored(path: Path, frames: Sequence[Frame]) -> dict[str, Any]:
    """Return each frame's map or file by its name, from an array [N, h, w] or `.npy` files."""
    maps: Any
    if path.is_dir():
        maps = [file for file in files.walk(path) if file.suffix.lower() == ".npy"]
        named = _by_name(maps, path, frames)
        if named:
            return named
        maps = files.in_order(maps)
    else:
        try:
            maps = np.atleast_1d(files.map_array(path))
        except (ValueError, EOFError):
            raise UserError(f"{path}: not a plain `.npy` array") from None
        require_small_map(maps.shape[1:], path)

    if len(maps) != len(frames):
        raise UserError(f"{path}: holds {len(maps)} depth map(s) for {len(frames)} frame(s)")
    if path.is_dir():
        log.warning(
            f"the maps are not named as the frames, and go by order: "
            f"{maps[-1].name} for {frames[-1].name}"
        )
    return {frame.name: entry for frame, entry in zip(frames, maps, strict=True)}


def open_stored(entry: Any, frame: Frame) -> Tensor:
    if isinstance(entry, Path):
        depth = Truth(entry, read_depth_file).read()
    else:
        depth = np.array(entry, np.float32).squeeze()
    if depth.ndim != 2 or not (np.isfinite(depth) & (depth > 0)).all():
        raise UserError(
            f"--stored_depth: the map for {frame.name} must hold one positive number for each pixel"
        )
    return torch.from_numpy(depth)


def _by_name(maps: Sequence[Path], folder: Path, frames: Sequence[Frame]) -> dict[str, Path] | None:
    """Give each frame the map named most like the end of its path, if no two then share one."""
    by_words = {_words(file.relative_to(folder).as_posix()): file for file in maps}
    named = {}
    for frame in frames:
        words = _words(frame.name)
        endings = (words[start:] for start in range(len(words)))
        found = next((by_words[ending] for ending in endings if ending in by_words), None)
        if found is None:
            return None
        named[frame.name] = found
    return named if len(set(named.values())) == len(named) and len(by_words) == len(maps) else None


def _words(name: str) -> tuple[str | int, ...]:
    """`drive_1/left/007.png` and `drive_1_7_depth.npy` both give ("drive", 1, 7)."""
    words = re.findall(r"\d+|[^\W\d_]+", re.sub(r"\.[a-z]\w*$", "", files.composed(name).lower()))
    return tuple(
        int(word) if word.isdecimal() else word
        for word in words
        if word not in ("left", "depth", "pred")
    )
