"""Skeleton files. Each reader returns the first body's joints [T, J, 3], with zeros where nothing was tracked."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from common import files
from common.errors import UserError

FAULTS = ("frames without a body", "frames with several bodies", "joints that are not numbers")
Skeleton = tuple[np.ndarray, tuple[int, ...]]  # the joints, and a count for each of FAULTS

_NOT_A_NUMBER = re.compile(r"[-+]?(nan\(\w*\)|1\.#\w+)", re.IGNORECASE)  # as Windows programs print it


def read_ntu(path: Path) -> Skeleton:
    """Read `.skeleton` text: a frame count; per frame a body count; per body a line of flags and its counted joints."""
    rows = [(number, line) for number, line in enumerate(files.read_text(path).split("\n"), 1) if line.strip()]
    position = 0

    def take(count: int, what: str) -> list[tuple[int, str]]:
        nonlocal position
        position += count
        if position > len(rows):
            raise UserError(f"{path}: the file ends before {what}")
        return rows[position - count : position]

    def take_count(what: str) -> int:
        ((number, line),) = take(1, what)
        if not re.fullmatch(r"\d{1,9}", line.strip()):
            raise UserError(f"{path}, line {number}: expected {what}, found `{line.strip()[:40]}`")
        return int(line)

    frames: list[list[list[float]]] = []
    crowded = 0
    for frame in range(1, take_count("the number of frames") + 1):
        bodies = []
        for _ in range(take_count(f"the number of bodies in frame {frame}")):
            take(1, f"a body of frame {frame}")
            bodies.append(take(take_count(f"the number of joints in frame {frame}"), f"the joints of frame {frame}"))
        crowded += len(bodies) > 1
        frames.append([_xyz(line.replace(",", ".").split(), path, n) for body in bodies[:1] for n, line in body])
    if position < len(rows):
        raise UserError(f"{path}, line {rows[position][0]}: more lines than its {len(frames)} frame(s) account for")
    return _stack(frames, 25, crowded, path)


def read_nw_ucla(paths: Sequence[Path]) -> Skeleton:
    """Read a file for each frame: a header line, then 20 lines of `x,y,z,confidence` for each body."""
    frames, crowded = [], 0
    for path in paths:
        rows = [(n, line) for n, line in enumerate(files.read_text(path).split("\n"), 1) if line.count(",") >= 2]
        crowded += len(rows) > 20
        frames.append([_xyz(line.split(","), path, number) for number, line in rows[:20]])
    return _stack(frames, 20, crowded, paths[0].parent)


def from_array(joints: np.ndarray, path: Path, crowded: int = 0) -> Skeleton:
    if joints.ndim != 3 or joints.shape[2] not in (2, 3) or not joints.size:
        raise UserError(f"{path}: expected frames x joints x 3 (or 2) numbers, found the shape {list(joints.shape)}")
    joints = np.pad(joints.astype(np.float32), [(0, 0), (0, 0), (0, 3 - joints.shape[2])])
    lost = ~np.isfinite(joints).all(2)
    joints[lost] = 0
    return joints, (int((~joints.any((1, 2))).sum()), crowded, int(lost.sum()))


def centred(joints: np.ndarray) -> np.ndarray:
    """Move the origin to the middle of the first body seen. Joints that were not tracked stay at zero."""
    tracked = np.asarray(joints.any(2))
    if not tracked.any():
        return joints
    first = tracked.any(1).argmax()
    return (joints - joints[first, tracked[first]].mean(0)) * tracked[..., None]


def _xyz(words: list[str], path: Path, number: int) -> list[float]:
    try:
        x, y, z = (np.nan if _NOT_A_NUMBER.fullmatch(word.strip()) else float(word) for word in words[:3])
    except ValueError:
        raise UserError(
            f"{path}, line {number}: expected a joint's x, y and z, found `{' '.join(words[:3])}`"
        ) from None
    return [x, y, z]


def _stack(frames: list[list[list[float]]], usual_joints: int, crowded: int, path: Path) -> Skeleton:
    if not frames:
        raise UserError(f"{path}: holds no frames")
    count = next((len(frame) for frame in frames if frame), usual_joints)
    joints = np.zeros((len(frames), count, 3))
    for index, frame in enumerate(frames):
        if len(frame) not in (0, count):
            raise UserError(f"{path}: frame {index + 1} has {len(frame)} joints, but earlier frames have {count}")
        joints[index] = frame or 0
    return from_array(joints, path, crowded)
