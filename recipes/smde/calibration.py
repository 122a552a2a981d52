"""The calibration files of OpenCV, ROS, COLMAP and KITTI, each mapped into one record."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import yaml

from common import files
from common.errors import UserError, first_line

from .lens import opencv

MOST_BYTES = 1_000_000

# Our name -> the names that people give it in OpenCV's files, in lower case without `_`.
_OPENCV_NAMES = {
    "K1": ("cameramatrix", "cameramatrix1", "cameramatrixleft", "k", "k1", "m1", "mtx"),
    "D1": ("distortioncoefficients", "distcoeffs", "distcoeffs1", "distcoeffsleft", "distcoeff",
           "d", "d1", "dist"),
    "K2": ("cameramatrix2", "cameramatrixright", "k2", "m2"),
    "D2": ("distcoeffs2", "distcoeffsright", "d2"),
    "R1": ("rectificationmatrix", "r1"),
    "P1": ("projectionmatrix", "p", "p1"),
    **{name: (name.lower(),) for name in ("R2", "P2", "R", "T")},
}  # fmt: skip
# COLMAP's camera models, by their count of focal lengths and of distortion coefficients.
_COLMAP_MODELS = {
    "SIMPLE_PINHOLE": (1, 0),
    "PINHOLE": (2, 0),
    "SIMPLE_RADIAL": (1, 1),
    "RADIAL": (1, 2),
    "OPENCV": (2, 4),
    "FULL_OPENCV": (2, 8),
    "OPENCV_FISHEYE": (2, 4),
}
_MATRIX_KEY = re.compile(r"(?i)(camera_?matrix\w*|mtx|\b[km]1?)\"?\s*(:\s*(!!|[\[{\n])|type_id)")


@dataclass
class View:
    """One camera as its images come: K [3, 3] in pixels, and its turn [3, 3] to the pinhole."""

    matrix: np.ndarray
    distortion: np.ndarray = field(default_factory=lambda: np.zeros(5))
    rotation: np.ndarray = field(default_factory=lambda: np.eye(3))


@dataclass
class Calibration:
    pinhole: np.ndarray  # K [3, 3] of the images once they are undistorted and rectified
    size: tuple[float, float] | None = None  # the width and height that it was measured at
    baseline: float | None = None
    views: list[View] = field(default_factory=list)  # the left camera, and then the right
    fisheye: bool = False


def read_calibration(path: Path, size: tuple[int, int], raw: bool) -> Calibration | None:
    """Return another tool's calibration for images of (width, height), or None for our own file.

    Unless they are `raw`, the images have been undistorted and rectified already.
    """
    text = files.read_text(path, MOST_BYTES)
    try:
        if re.search(r"(?m)^\d+[ \t]+[A-Z_]+[ \t]+\d+[ \t]+\d+[ \t]", text):
            return _from_colmap(text, path)
        if re.search(r"(?m)^(P_rect_0\d|P0):", text):
            return _from_kitti(text, size, path)
        if _MATRIX_KEY.search(text):
            return _from_matrices(path, size, raw)
    except KeyError as error:
        raise UserError(f"{path}: this calibration lacks {error}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: not valid YAML ({error.problem})") from None
    except (
        ValueError,
        TypeError,
        IndexError,
        AttributeError,
        yaml.YAMLError,
        ElementTree.ParseError,
    ) as error:
        raise UserError(f"{path}: not a readable calibration ({first_line(error)})") from None
    return None


def _from_colmap(text: str, path: Path) -> Calibration:
    lines = [line.split()[1:] for line in text.split("\n") if line[:1].isdigit()]
    if any(line != lines[0] for line in lines):
        raise UserError(f"{path}: it has {len(lines)} cameras; keep the line of these images'")

    model, width, height, *words = lines[0]
    if model not in _COLMAP_MODELS:
        raise UserError(f"{path}: its model {model} is none of {', '.join(_COLMAP_MODELS)}")
    focals, coefficients = _COLMAP_MODELS[model]
    if len(words) != focals + 2 + coefficients:
        raise UserError(f"{path}: {model} has {focals + 2 + coefficients} parameters")

    numbers = np.array(words, float)
    cx, cy = numbers[focals : focals + 2] - 0.5  # COLMAP's pixels have their corner at 0
    matrix = np.array([[numbers[0], 0, cx], [0, numbers[focals - 1], cy], [0, 0, 1]])
    distortion = np.pad(numbers[focals + 2 :], (0, max(0, 4 - coefficients)))
    views = [View(matrix, distortion)]
    return Calibration(matrix, (float(width), float(height)), None, views, "FISHEYE" in model)


def _from_kitti(text: str, size: tuple[int, int], path: Path) -> Calibration:
    """The odometry set's calib.txt, or a day's calib_cam_to_cam.txt. Colour cameras come first."""
    entries = {
        name: np.array(words.split(), float)
        for name, words in re.findall(r"(?m)^([SKDRTP]\w*):(.*)$", text)
    }
    if "P0" in entries:
        left, right = ("P2", "P3") if "P3" in entries else ("P0", "P1")
        return _rectified(entries[left], entries.get(right), None, path)

    # The file describes the raw images and the rectified ones, which differ in shape.
    def misfit(name: str) -> float:
        return abs(entries[name][0] / entries[name][1] - size[0] / size[1])

    if misfit("S_rect_02") <= misfit("S_02"):
        return _rectified(entries["P_rect_02"], entries["P_rect_03"], entries["S_rect_02"], path)

    turn = entries["R_03"].reshape(3, 3) @ entries["R_02"].reshape(3, 3).T
    step = entries["T_03"] - turn @ entries["T_02"]
    views = [View(entries[f"K_0{n}"].reshape(3, 3), entries[f"D_0{n}"]) for n in (2, 3)]
    return _rectify(views, turn, step, tuple(entries["S_02"]), False, path)


def _from_matrices(path: Path, size: tuple[int, int], raw: bool) -> Calibration:
    """OpenCV's FileStorage, and ROS's camera_info."""
    found, given_size, fisheye = _read_matrices(path)

    # ROS keeps a pair's cameras in two files, and OpenCV's stereo sample its two halves.
    left, right = (path.with_stem(side) for side in ("left", "right"))
    if path in (left, right) and left.is_file() and right.is_file():
        found = _read_matrices(left)[0]
        of_right = _read_matrices(right)[0]
        found |= {f"{name[0]}2": values for name, values in of_right.items() if name[1:] == "1"}
    elif "K2" in found and "T" not in found and path.with_stem("extrinsics").is_file():
        found |= _read_matrices(path.with_stem("extrinsics"))[0]

    # A right camera's file alone cannot describe the raw left images.
    is_lone_right = "P1" in found and "P2" not in found and found["P1"][3] != 0
    if is_lone_right:
        return _rectified(
            np.where(np.arange(12) == 3, 0, found["P1"]), found["P1"], given_size, path
        )

    views = [
        View(
            found[f"K{side}"].reshape(3, 3),
            found.get(f"D{side}", np.zeros(5)),
            found.get(f"R{side}", np.eye(3)).reshape(3, 3),
        )
        for side in "12"
        if side == "1" or "K2" in found
    ]
    if "P1" in found:
        calibration = _rectified(found["P1"], found.get("P2"), given_size, path)
        if raw:
            calibration.views = views
        calibration.fisheye = fisheye and raw
        return calibration
    if len(views) == 1:
        return Calibration(views[0].matrix, given_size, None, views if raw else [], fisheye)
    if not raw:
        raise UserError(f"{path}: for a pair that is rectified already, it needs P1 and P2")
    return _rectify(views, found["R"].reshape(3, 3), found["T"], given_size or size, fisheye, path)


def _read_matrices(path: Path) -> tuple[dict[str, np.ndarray], Any, bool]:
    """Return the flat matrices under our names, any size, and whether the lens is a fisheye."""
    text = files.read_text(path, MOST_BYTES)
    entries: Any
    if text.lstrip().startswith("<"):
        root = ElementTree.fromstring(text)
        entries = {node.tag: (node.findtext("data") or node.text or "").split() for node in root}
    else:
        text = re.sub(r"%YAML:1.0|[^\S\n]", " ", text)  # OpenCV's own directive, and tabs
        entries = next(yaml.load_all(text, yaml.BaseLoader))
    entries = {name.lower().replace("_", ""): value for name, value in entries.items()}

    def numbers(value: Any) -> np.ndarray:
        flat = np.array(value["data"] if isinstance(value, dict) else value, float).ravel()
        if not np.isfinite(flat).all():
            raise ValueError("a value is not finite")
        return flat

    found = {
        ours: numbers(entries[name])
        for ours, names in _OPENCV_NAMES.items()
        for name in names
        if name in entries
    }
    known = {name for names in _OPENCV_NAMES.values() for name in names} | {"distortionmodel"}
    for name in sorted(entries.keys() - known):
        if re.search("dist(or|co)", name):  # it must not be passed over
            raise ValueError(f"rename `{name}` to D1, or to D2 for a right camera")
    if "P1" in found and "K2" not in found and "R" in found:  # as a ROS message names it
        found.setdefault("R1", found.pop("R"))

    size = tuple(numbers(entries["imagesize"])) if "imagesize" in entries else None
    for width, height in (("imagewidth", "imageheight"), ("width", "height")):
        if width in entries:
            size = numbers(entries[width])[0], numbers(entries[height])[0]

    model = str(entries.get("distortionmodel", "")).lower()
    fisheye = "equidistant" in model or "fisheye" in model or "1" in entries.get("fisheyemodel", "")
    return found, size, fisheye


def _rectified(left: np.ndarray, right: np.ndarray | None, size: Any, path: Path) -> Calibration:
    """Return the calibration of images that have these 3x4 projection matrices."""
    left = left.reshape(3, 4)
    calibration = Calibration(left[:, :3], None if size is None else (size[0], size[1]))
    if right is not None:
        right = right.reshape(3, 4)
        across, down = (left[:2, 3] - right[:2, 3]) / left[0, 0]
        if across <= abs(down):
            raise UserError(f"{path}: its second camera is not to the right of its first")
        calibration.baseline = float(across)
        calibration.views = [View(left[:, :3]), View(right[:, :3])]  # their centres may differ
    return calibration


def _rectify(
    views: list[View], turn: np.ndarray, step: np.ndarray, size: Any, fisheye: bool, path: Path
) -> Calibration:
    """Choose the pinhole pair for two cameras, such that both images are filled."""
    cv2 = opencv()
    size = round(size[0]), round(size[1])
    cameras = [value for view in views for value in (view.matrix, view.distortion)]
    rig = (*cameras, size, turn, step.reshape(3, 1))
    try:
        if fisheye:
            result = cv2.fisheye.stereoRectify(*rig, cv2.CALIB_ZERO_DISPARITY)
        else:
            result = cv2.stereoRectify(*rig, flags=cv2.CALIB_ZERO_DISPARITY, alpha=0)
    except cv2.error as error:
        raise ValueError(error.err) from None

    views[0].rotation, views[1].rotation, left, right = result[:4]
    calibration = _rectified(left, right, size, path)
    calibration.views = views
    calibration.fisheye = fisheye
    return calibration
