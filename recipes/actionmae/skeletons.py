"""Keypoints from Kinect's text files and from arrays, and the people that they belong to.

T frames, P people, J joints. A joint that is not tracked is all zeros.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common import files
from common.errors import UserError

from .sensors import Sensor

# A text file is read whole, so these bound its memory.
MOST_TEXT_BYTES = 64_000_000
MOST_FRAMES = 200_000
_MOST_BODIES = 100
_MOST_JOINTS = 1000
_MOST_POINTS = 5_000_000
_LEAST_CONFIDENCE = 0.2

_LINE = re.compile(r"\S[^\n]*")
_NOT_A_NUMBER = re.compile(r"[-+]?(nan\(\w*\)|1\.#\w+)", re.IGNORECASE)  # as Windows prints it


class Bodies(NamedTuple):
    points: np.ndarray  # [T, P, J, 2 to 4]: x, y, and perhaps z, a confidence, or both
    counts: np.ndarray | None = None  # [T], where frames may have had more than P bodies
    rate: float = 0.0  # frames a second, where the file has times


def read_ntu(path: Path, people: int = 1) -> Bodies:
    """Read the first bodies of `.skeleton` text.

    It has a count of frames. Each frame has a count of bodies, and each body a line of flags, a
    count of joints and a line for each joint.
    """
    lines = _Lines(path)
    frames, counts = [], []
    for frame in range(1, lines.count("the number of frames", MOST_FRAMES) + 1):
        bodies = []
        for _ in range(lines.count(f"the number of bodies in frame {frame}", _MOST_BODIES)):
            lines.take(1, f"a body of frame {frame}")
            count = lines.count(f"the number of joints in frame {frame}", _MOST_JOINTS)
            bodies.append(lines.take(count, f"the joints of frame {frame}"))
        counts.append(len(bodies))
        frames.append([_ntu_body(body, path) for body in bodies[:people] if body])

    extra = next(lines.remaining, None)
    if extra:
        raise UserError(
            f"{_place(path, extra)}: more lines than its {len(frames)} frame(s) account for"
        )
    return Bodies(stack(frames, 25, path), np.array(counts))


def read_nw_ucla(paths: Sequence[Path]) -> Bodies:
    """Read a file for each frame: a header, then 20 lines of `x,y,z,confidence` for each body."""
    frames, counts = [], []
    for path in paths:
        joint_lines = (line for line in _Lines(path).remaining if line[0].count(",") >= 2)
        rows = list(islice(joint_lines, 21))
        counts.append(1 + (len(rows) > 20))
        first = np.array([_xyz(line[0].split(","), line, path) for line in rows[:20]])
        frames.append([first] if rows else [])
    return Bodies(stack(frames, 20, paths[0].parent), np.array(counts))


def is_keypoints(shape: Sequence[int]) -> bool:
    return len(shape) in (3, 4) and shape[-1] in (2, 3, 4) and all(shape)


def from_array(array: np.ndarray, path: Path) -> Bodies:
    """Take [T, J, K], [T, P, J, K] or [P, T, J, K]. A mapped array stays on the disk."""
    if not is_keypoints(array.shape):
        raise UserError(
            f"{path}: expected frames x joints x 2, 3 or 4 numbers, perhaps with an axis of "
            f"people, but found the shape {list(array.shape)}"
        )
    if array.ndim == 3:
        array = array[:, None]
    elif len(array) < array.shape[1]:  # there are fewer people than frames
        array = array.swapaxes(0, 1)
    if array.shape[1] > _MOST_BODIES:
        raise UserError(f"{path}: {array.shape[1]} people are past the limit of {_MOST_BODIES}")
    _require_within_limits(1, array.shape[2], path)
    return Bodies(array)


def axes_of(points: np.ndarray) -> int:
    """Return 2 for keypoints in an image, and 3 for those in space."""
    if points.shape[-1] == 2:
        return 2
    points = np.nan_to_num(points, posinf=0, neginf=0)
    third = points[..., 2]
    in_pixels = np.abs(points[..., :2]).max() > 20
    is_confidence = points.shape[-1] == 3 and in_pixels and 0 <= third.min() <= third.max() <= 2
    return 2 if is_confidence or not third.any() else 3


def to_joints(bodies: Bodies, sensor: Sensor, path: Path) -> tuple[np.ndarray, dict[str, int]]:
    """Return the sensor's people side by side, [T, P * J, 3], and counts of what was lost."""
    points = np.array(bodies.points, np.float32)
    frames, _, count, numbers = points.shape
    if sensor.joints not in (0, count):
        raise UserError(
            f"{path}: has {count} joints, but the model's skeletons have {sensor.joints}"
        )

    joints = np.zeros((frames, max(sensor.people, points.shape[1]), count, 3), np.float32)
    given = joints[:, : points.shape[1]]
    axes = min(sensor.axes, numbers)
    given[..., :axes] = points[..., :axes]

    lost = ~np.isfinite(given).all(3)
    unsure = np.zeros_like(lost)
    if numbers == 3 and sensor.axes == 2 and (points[..., 2] < 0).any():
        raise UserError(f"{path}: has keypoints in 3D, but the model's are in 2D")
    if numbers > sensor.axes:
        unsure = (points[..., -1] < _LEAST_CONFIDENCE) & given.any(3) & ~lost
    given[lost | unsure] = 0

    counts = joints.any((2, 3)).sum(1) if bodies.counts is None else bodies.counts
    kept = joints[:, : sensor.people].reshape(frames, -1, 3)
    first = "first" if sensor.people == 1 else "first two"
    faults = {
        "frames without a body became zeros": ~kept.any((1, 2)),
        f"frames with several bodies kept only the {first}": counts > sensor.people,
        "joints that are not numbers became zeros": lost,
        f"joints with a confidence below {_LEAST_CONFIDENCE} count as not tracked": unsure,
    }
    return kept, {fault: int(cases.sum()) for fault, cases in faults.items()}


def normalised(joints: np.ndarray, people: int) -> np.ndarray:
    """Centre a clip [T, P * J, 3] on its main person, in units of that body's radius.

    The main person is the one who is tracked most. A joint's gaps are bridged.
    """
    bodies = joints.reshape(len(joints), people, -1, 3)
    bodies = bodies[:, np.argsort(-bodies.any(3).sum((0, 2)), kind="stable")]  # a copy
    tracked = np.asarray(bodies.any(3))
    seen = np.asarray(tracked.any(0))  # [P, J]
    if not seen.any():
        return joints

    times = np.arange(len(bodies))
    for person, joint in np.argwhere(seen & ~tracked.all(0)):
        known = tracked[:, person, joint]
        for track in bodies[:, person, joint].T:
            track[:] = np.interp(times, times[known], track[known])

    main = bodies[:, 0, seen[0]]
    middles = main.mean(1, keepdims=True)
    radius = np.median(np.sqrt(np.square(main - middles).sum(2).mean(1)))
    bodies = (bodies - middles.mean(0)) / (radius or 1) * seen[..., None]
    return np.asarray(bodies, np.float32).reshape(joints.shape)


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


def _ntu_body(lines: list[re.Match[str]], path: Path) -> np.ndarray:
    return np.array([_xyz(line[0].replace(",", ".").split(), line, path) for line in lines])


def stack(frames: list[list[np.ndarray]], usual_joints: int, path: Path) -> np.ndarray:
    """Return [T, P, J, K] from up to two bodies [J, K] a frame. Each person keeps one place."""
    if not frames:
        raise UserError(f"{path}: holds no frames")
    count, numbers = next((bodies[0].shape for bodies in frames if bodies), (usual_joints, 3))
    _require_within_limits(len(frames), count, path)

    people = max(1, *map(len, frames))
    points = np.zeros((len(frames), people, count, numbers), np.float32)
    last_seen = np.full((people, 2), np.nan)
    for index, bodies in enumerate(frames):
        for body in bodies:
            if len(body) != count:
                raise UserError(
                    f"{path}: frame {index + 1} has {len(body)} joints, "
                    f"but earlier frames have {count}"
                )
        places = _places(bodies, last_seen) if people > 1 else [0]
        for body, place in zip(bodies, places, strict=False):
            points[index, place] = body
    return points


def _places(bodies: list[np.ndarray], last_seen: np.ndarray) -> list[int]:
    """Return which of two people each body is, as files list them in any order.

    `last_seen` [2, 2] is where each person was, and is brought up to date.
    """
    middles = np.full((len(bodies), 2), np.nan)
    for middle, body in zip(middles, bodies, strict=True):
        tracked = np.isfinite(body).all(1) & body[:, :2].any(1)
        if tracked.any():
            middle[:] = body[tracked, :2].mean(0)

    def distance(places: list[int]) -> float:
        steps = np.linalg.norm(middles - last_seen[places], axis=1)
        return float(np.nansum(steps)) if np.isfinite(steps).any() else np.inf

    places = min([0, 1][: len(bodies)], [1, 0][: len(bodies)], key=distance)
    last_seen[places] = np.where(np.isnan(middles), last_seen[places], middles)
    return places


def _require_within_limits(frames: int, joints: int, path: Path) -> None:
    if joints > _MOST_JOINTS or frames * joints > _MOST_POINTS:
        raise UserError(
            f"{path}: {frames:,} frames of {joints:,} joints are past the limit of "
            f"{_MOST_JOINTS:,} joints in a frame and {_MOST_POINTS:,} in all"
        )
