"""Skeleton files. A reader returns the first body's joints [T, J, 3], with zeros if untracked."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from common import files
from common.errors import UserError

FAULTS = (
    "frames without a body became zeros",
    "frames with several bodies kept only the first",
    "joints that are not numbers became zeros",
)
Skeleton = tuple[np.ndarray, tuple[int, ...]]  # the joints, and a count for each of FAULTS

# A skeleton is read whole, so these bound its memory.
MOST_TEXT_BYTES = 64_000_000
_MOST_FRAMES = 200_000
_MOST_BODIES = 100
_MOST_JOINTS = 1000
_MOST_POINTS = 5_000_000

_LINE = re.compile(r"\S[^\n]*")
_NOT_A_NUMBER = re.compile(r"[-+]?(nan\(\w*\)|1\.#\w+)", re.IGNORECASE)  # as Windows prints it


def read_ntu(path: Path) -> Skeleton:
    """Read `.skeleton` text.

    It has a count of frames. Each frame has a count of bodies, and each body a line of flags, a
    count of joints and a line for each joint.
    """
    lines = _Lines(path)
    frames, crowded = [], 0
    for frame in range(1, lines.count("the number of frames", _MOST_FRAMES) + 1):
        bodies = []
        for _ in range(lines.count(f"the number of bodies in frame {frame}", _MOST_BODIES)):
            lines.take(1, f"a body of frame {frame}")
            count = lines.count(f"the number of joints in frame {frame}", _MOST_JOINTS)
            bodies.append(lines.take(count, f"the joints of frame {frame}"))
        crowded += len(bodies) > 1
        first = bodies[0] if bodies else []
        joints = [_xyz(line[0].replace(",", ".").split(), line, path) for line in first]
        frames.append(np.array(joints))

    extra = next(lines.remaining, None)
    if extra:
        raise UserError(
            f"{_place(path, extra)}: more lines than its {len(frames)} frame(s) account for"
        )
    return _stack(frames, 25, crowded, path)


def read_nw_ucla(paths: Sequence[Path]) -> Skeleton:
    """Read a file for each frame: a header, then 20 lines of `x,y,z,confidence` for each body."""
    frames, crowded = [], 0
    for path in paths:
        joint_lines = (line for line in _Lines(path).remaining if line[0].count(",") >= 2)
        rows = list(islice(joint_lines, 21))
        crowded += len(rows) > 20
        frames.append(np.array([_xyz(line[0].split(","), line, path) for line in rows[:20]]))
    return _stack(frames, 20, crowded, paths[0].parent)


def from_array(joints: np.ndarray, path: Path, crowded: int = 0) -> Skeleton:
    if joints.ndim != 3 or joints.shape[2] not in (2, 3) or not joints.size:
        raise UserError(
            f"{path}: expected frames x joints x 3 (or 2) numbers, "
            f"found the shape {list(joints.shape)}"
        )
    _require_within_limits(len(joints), joints.shape[1], path)
    joints = np.pad(joints.astype(np.float32), [(0, 0), (0, 0), (0, 3 - joints.shape[2])])
    lost = ~np.isfinite(joints).all(2)
    joints[lost] = 0
    empty_frames = ~joints.any((1, 2))
    return joints, (int(empty_frames.sum()), crowded, int(lost.sum()))


def centred(joints: np.ndarray) -> np.ndarray:
    """Move the origin to the middle of the first body seen. Untracked joints stay at zero."""
    tracked = np.asarray(joints.any(2))
    if not tracked.any():
        return joints
    first = tracked.any(1).argmax()
    return (joints - joints[first, tracked[first]].mean(0)) * tracked[..., None]


class _Lines:
    """A file's lines that are not blank, one after another."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.remaining = _LINE.finditer(files.read_text(path, MOST_TEXT_BYTES))

    def take(self, count: int, what: str) -> list[re.Match[str]]:
        lines = list(islice(self.remaining, count))
        if len(lines) < count:
            raise UserError(f"{self.path}: the file ends before {what}")
        return lines

    def count(self, what: str, most: int) -> int:
        (line,) = self.take(1, what)
        word = line[0].strip()
        if not re.fullmatch(r"\d{1,9}", word):
            raise UserError(f"{_place(self.path, line)}: expected {what}, found `{word[:40]}`")
        if int(word) > most:
            raise UserError(
                f"{_place(self.path, line)}: {what}, {word}, is past the limit of {most:,}"
            )
        return int(word)


def _place(path: Path, line: re.Match[str]) -> str:
    number = line.string.count("\n", 0, line.start()) + 1
    return f"{path}, line {number}"


def _xyz(words: list[str], line: re.Match[str], path: Path) -> list[float]:
    try:
        x, y, z = (
            np.nan if _NOT_A_NUMBER.fullmatch(word.strip()) else float(word) for word in words[:3]
        )
    except ValueError:
        found = " ".join(words[:3])[:80]
        raise UserError(
            f"{_place(path, line)}: expected a joint's x, y and z, found `{found}`"
        ) from None
    return [x, y, z]


def _stack(frames: list[np.ndarray], usual_joints: int, crowded: int, path: Path) -> Skeleton:
    if not frames:
        raise UserError(f"{path}: holds no frames")
    count = next((len(frame) for frame in frames if len(frame)), usual_joints)
    _require_within_limits(len(frames), count, path)

    joints = np.zeros((len(frames), count, 3), np.float32)
    for index, frame in enumerate(frames):
        if len(frame) not in (0, count):
            raise UserError(
                f"{path}: frame {index + 1} has {len(frame)} joints, "
                f"but earlier frames have {count}"
            )
        if len(frame):
            joints[index] = frame
    return from_array(joints, path, crowded)


def _require_within_limits(frames: int, joints: int, path: Path) -> None:
    if joints > _MOST_JOINTS or frames * joints > _MOST_POINTS:
        raise UserError(
            f"{path}: {frames:,} frames of {joints:,} joints are past the limit of "
            f"{_MOST_JOINTS:,} joints in a frame and {_MOST_POINTS:,} in all"
        )
