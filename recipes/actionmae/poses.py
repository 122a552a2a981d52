"""Keypoints that pose estimators write: COCO, OpenPose, MMPose and MediaPipe, as JSON or CSV."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common import files
from common.errors import UserError, first_line

from . import skeletons
from .columns import Log, on_even_grid
from .skeletons import Bodies

OPENPOSE_FRAME = re.compile(r".*\d{12}_keypoints\.json")
_PEOPLE = "people", "instances", "pose_landmarks", "landmarks", "poses"
_JOINTS = "pose_keypoints_2d", "keypoints", "landmark", "landmarks", "pose_landmarks"
_MARK = re.compile(rf'"({"|".join((*_PEOPLE, *_JOINTS, "visibility", "z"))})"\s*:'.encode())
_NUMBER = "x|y|z|v|c|vis|visibility|conf|confidence|score"
_COLUMN = re.compile(rf"({_NUMBER})_?(\d+)|(.+?)_?({_NUMBER})")
_Number = int | float | str | None
_LEAST_JOINTS = 12  # a log of several inertial sensors also has columns that end in x and y


def is_pose_json(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1 << 20).replace(b"\0", b"")  # UTF-16 has zeros between the letters
    return bool(_MARK.search(start)) and not re.search(rb'"(label|class|action)"\s*:', start)


def read_json(paths: Sequence[Path], source: Path) -> Bodies:
    """Read one file with all the frames, or a file for each."""
    frames: list[list[np.ndarray]] = []
    for path in paths:
        content = files.read_json(path)
        try:
            for frame in _frames(content) if path == source else [content]:
                frames.append(_people(frame))
        except (KeyError, TypeError, ValueError, IndexError, RecursionError) as error:
            raise UserError(
                f"{path}, frame {len(frames) + 1}: not keypoints as COCO, OpenPose, MMPose or "
                f"MediaPipe write them ({first_line(error)})"
            ) from None
    if not any(frames):
        raise UserError(f"{source}: holds no person in any frame")

    # A passer-by is smaller, or less certain, than the people who act.
    foremost = [sorted(people, key=_prominence, reverse=True)[:2] for people in frames]
    points = skeletons.stack(foremost, 0, source)
    presence = np.nan_to_num(points[..., 3]).sum((0, 2)) * points.any((2, 3)).mean(0)
    if len(presence) == 2 and presence[1] > 2 * presence[0]:
        points = points[:, ::-1]
    return Bodies(points, np.array([len(people) for people in frames]))


def joint_columns(names: Sequence[str]) -> list[dict[str, int]]:
    """Return the columns of each joint's numbers, from names such as `x0` or `nose_x`, or none."""
    joints: dict[str, dict[str, int]] = defaultdict(dict)
    for column, name in enumerate(names):
        match = _COLUMN.fullmatch(name)
        if match:
            number = match[1] or match[4]
            joints[match[2] or match[3]][number if number in "xyz" else "confidence"] = column
    whole = [joint for joint in joints.values() if {"x", "y"} <= joint.keys()]
    return whole if len(whole) >= _LEAST_JOINTS else []


def from_log(log: Log, path: Path) -> Bodies:
    joints = joint_columns(log.names)
    if not joints:
        raise UserError(
            f"{path}: expected keypoints in columns such as x0, y0, x1 or nose_x, nose_y, "
            f"for at least {_LEAST_JOINTS} joints"
        )
    values, rate = on_even_grid(log, path)
    points = np.zeros((len(values), 1, len(joints), 4), np.float32)
    points[..., 3] = 1
    for index, joint in enumerate(joints):
        for number, column in joint.items():
            points[:, 0, index, ("x", "y", "z", "confidence").index(number)] = values[:, column]
    return Bodies(points, rate=rate)


def _frames(content: Any) -> list[Any]:
    if isinstance(content, dict):
        content = next(
            (content[key] for key in ("annotations", "frames", "instance_info") if key in content),
            [content],
        )
    if not isinstance(content, list):
        raise ValueError("expected a list of frames")
    if not (content and isinstance(content[0], dict) and "image_id" in content[0]):
        return content

    # COCO lists people, and a frame without any is not mentioned.
    by_image = defaultdict(list)
    for person in content:
        by_image[person["image_id"]].append(person)
    ids: Sequence[Any] = sorted(by_image, key=lambda name: files.natural(str(name)))
    if all(isinstance(name, int) for name in ids) and ids[-1] - ids[0] < 10 * len(ids):
        ids = range(ids[0], ids[-1] + 1)
    return [by_image[name] for name in ids]


def _people(frame: Any) -> list[np.ndarray]:
    """Return [J, 4] for each person of a frame: x, y, z and the confidence."""
    if not frame:
        return []
    if isinstance(frame, dict):
        if "keypoint_scores" in frame:  # MMPose
            scores = np.array(frame["keypoint_scores"], np.float32)[:, None]
            return [_with_depth(np.hstack([np.array(frame["keypoints"])[:, :2], scores]))]
        for key in (*_PEOPLE, *_JOINTS):
            if key in frame:
                return _people(frame[key])
        raise ValueError(f"it has no `keypoints`, only {', '.join(frame)}")

    first = frame[0]
    if all(
        isinstance(number, _Number) for number in frame
    ):  # COCO and OpenPose: x, y and confidence, in one list
        return [_with_depth(np.array(frame, np.float32).reshape(-1, 3))]
    if isinstance(first, dict) and "x" in first:  # MediaPipe
        return [np.array([_landmark(joint) for joint in frame], np.float32)]
    if isinstance(first, list) and first and isinstance(first[0], _Number):
        return [_with_depth(np.array(frame, np.float32))]
    return [body for person in frame for body in _people(person)]


def _landmark(joint: dict[str, Any]) -> list[float]:
    confidence = joint.get("visibility", joint.get("score"))
    return [joint["x"], joint["y"], joint.get("z") or 0, 1 if confidence is None else confidence]


def _with_depth(joints: np.ndarray) -> np.ndarray:
    """[J, 2 to 4] -> [J, 4]. Of three numbers, the last is a confidence."""
    if joints.shape[1] == 2:
        joints = np.insert(joints, 2, 1, axis=1)
    if joints.shape[1] == 3:
        joints = np.insert(joints, 2, 0, axis=1)
    if joints.shape[1] != 4:
        raise ValueError(f"a joint has {joints.shape[1]} numbers")
    return joints


def _prominence(body: np.ndarray) -> float:
    seen = body[np.isfinite(body).all(1) & (body[:, 3] > 0)]
    return float(np.ptp(seen[:, :2], axis=0).sum() * seen[:, 3].sum()) if len(seen) else 0.0
