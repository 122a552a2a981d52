"""Pinhole cameras, and the small file that describes a user's own."""

from __future__ import annotations

import dataclasses
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor

from common import files
from common.delimited import to_number
from common.errors import UserError, first_line

from . import demo
from .calibration import MOST_BYTES, Calibration, View, read_calibration
from .lens import Intrinsics, Lens, opencv

CAMERA_FILES = ("camera.yaml", "camera.yml", "camera.json", "camera.txt", "camera.xml")
_DISTORTION = ("k1", "k2", "p1", "p2", "k3")
_KEYS = ("fx", "fy", "cx", "cy", "fov", "width", "height", "baseline", "depth_scale", *_DISTORTION)
_DEPTH_SCALE = re.compile(r"""(?i)\bdepth_scale["']?\s*[:=>]\s*["']?([^\s"'<}#]*[^\s"'<}#,])""")


@dataclass(frozen=True)
class Camera:
    """Intrinsics as fractions of the width (fx, cx) and height (fy, cy), which no resize alters."""

    fx: float
    fy: float
    cx: float
    cy: float
    baseline: float | None = None  # metres between the two cameras of a rectified pair
    # The left and right cameras as they really are, if their images must be rectified to this one.
    lenses: tuple[Lens, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        # JSON gives lists, which could not be hashed.
        stored: Any = self.lenses
        lenses = [Lens(tuple(k), tuple(d), tuple(r), fisheye) for k, d, r, fisheye in stored]
        object.__setattr__(self, "lenses", tuple(lenses))

    @property
    def intrinsics(self) -> Intrinsics:
        return self.fx, self.fy, self.cx, self.cy

    @classmethod
    def from_pixels(
        cls,
        fx: float,
        fy: float,
        cx: float,
        cy: float,
        size: tuple[float, float],
        baseline: float | None,
    ) -> Camera:
        """`size` is (width, height)."""
        return cls(
            float(fx / size[0]),
            float(fy / size[1]),
            float(cx / size[0]),
            float(cy / size[1]),
            baseline,
        )

    def matrix(self, height: int, width: int) -> Tensor:
        """Return K [3, 3] in pixels of an image of that size."""
        return torch.tensor(
            [
                [self.fx * width, 0, self.cx * width],
                [0, self.fy * height, self.cy * height],
                [0, 0, 1],
            ]
        )


def kitti_camera(size: tuple[float, float] = (1242, 375), baseline: float = 0.54) -> Camera:
    """The one calibration that the toolbox applies to all of KITTI."""
    return Camera.from_pixels(721.54, 721.54, 609.56, 172.85, size, baseline)


def guessed_camera(size: tuple[int, int]) -> Camera:
    """An ordinary lens, which sees 64 degrees along the longer side."""
    focal = 0.8 * max(size)
    return Camera.from_pixels(focal, focal, (size[0] - 1) / 2, (size[1] - 1) / 2, size, None)


NIANTIC_CAMERA = Camera(0.58, 1.92, 0.5, 0.5, 0.54)


def rig_ratio(value: float | None, reference: float | None) -> float:
    """Return value / reference, or 1 within 3%: papers treat KITTI's five calibrations as one."""
    if value is None or reference is None or math.isclose(value, reference, rel_tol=0.03):
        return 1.0
    return value / reference


def stated_depth_scale(path: Path | None) -> float | None:
    """Return a depth PNG's value for one metre, from a line that any camera file may have."""
    text = _without_comments(path) if path else ""
    if text == demo.CAMERA:
        return demo.DEPTH_SCALE
    found = _DEPTH_SCALE.search(text)
    if not found:
        return None
    scale = to_number(found[1], f"{path}, depth_scale")
    if not 1 <= scale < math.inf:
        raise UserError(
            f"{path}: depth_scale is {found[1]}, but must be a depth PNG's value for one metre, "
            "such as 1000 for millimetres"
        )
    return scale


def states_only_depth_scale(path: Path) -> bool:
    """Scoring a pretrained model needs no lens, and so a file may describe none."""
    rest, found = _DEPTH_SCALE.subn("", _without_comments(path))
    return bool(found) and not re.search(r"\w", rest)


def _without_comments(path: Path) -> str:
    return re.sub("#.*", "", files.read_text(path, MOST_BYTES))


def read_camera(path: Path, size: tuple[int, int], raw: bool = True) -> Camera:
    """Read a camera file for images of (width, height), and refuse what no real camera has.

    Unless they are `raw`, the images have been undistorted and rectified already.
    """
    calibration = read_calibration(path, size, raw) or _read_own_file(path, size)
    width, height = calibration.size or size
    if min(width, height) <= 0 or not math.isclose(width / height, size[0] / size[1], rel_tol=0.03):
        raise UserError(
            f"{path}: it is for {width:g}x{height:g} pixels, "
            f"but the images have another shape, {size[0]}x{size[1]}"
        )

    fx, fy, cx, cy = _in_pixels(calibration.pinhole)
    view = math.degrees(2 * math.atan2(width / 2, fx))
    if not 3 <= view <= 150:
        raise UserError(
            f"{path}: fx {fx:g} means a {view:.0f} degree view over {width:g} pixels; "
            "give it in pixels, not in millimetres or as a fraction of the width"
        )
    if not 0.5 <= fy / fx <= 2:
        raise UserError(
            f"{path}: fx {fx:g} and fy {fy:g} differ more than twofold; give both in pixels"
        )

    # Without a size of its own, a calibration's centre is all that tells which images it is for.
    margin = 0.1 if calibration.size else 0.3
    if not (margin < cx / width < 1 - margin and margin < cy / height < 1 - margin):
        raise UserError(
            f"{path}: the centre ({cx:g}, {cy:g}) is not well inside {width:g}x{height:g} pixels; "
            "give it in pixels, with the width and height that it was measured at"
        )

    baseline = calibration.baseline
    if baseline is not None and not 0.001 <= baseline <= 5:
        raise UserError(f"{path}: a baseline of {baseline} m is implausible; give it in metres")
    camera = Camera.from_pixels(fx, fy, cx, cy, (width, height), baseline)
    return dataclasses.replace(camera, lenses=_lenses(calibration, (width, height), raw, path))


def _lenses(
    calibration: Calibration, size: tuple[float, float], raw: bool, path: Path
) -> tuple[Lens, ...]:
    """Return the lenses to remove: none, if the images are the pinhole camera's already."""

    def is_pinhole(view: View) -> bool:
        if calibration.fisheye or view.distortion.any():
            return not raw
        turned = not np.allclose(view.rotation, np.eye(3))
        return not turned and np.allclose(view.matrix, calibration.pinhole)

    if all(map(is_pinhole, calibration.views)):
        return ()

    opencv()
    lenses = []
    for view in calibration.views:
        if len(view.distortion) not in ((4,) if calibration.fisheye else (4, 5, 8, 12, 14)):
            raise UserError(f"{path}: no lens has {len(view.distortion)} distortion coefficients")
        intrinsics = Camera.from_pixels(*_in_pixels(view.matrix), size, None).intrinsics
        distortion, rotation = view.distortion.tolist(), view.rotation.ravel().tolist()
        lenses.append(Lens(intrinsics, distortion, rotation, calibration.fisheye))
    return tuple(lenses)


def _in_pixels(matrix: np.ndarray) -> Intrinsics:
    return matrix[0, 0], matrix[1, 1], matrix[0, 2], matrix[1, 2]


def _read_own_file(path: Path, size: tuple[int, int]) -> Calibration:
    values = _read_entries(path)
    if "fx" not in values and "fov" not in values:
        raise UserError(
            f"{path}: has no `fx`, the focal length in pixels, nor `fov`, the degrees across"
        )
    if "fov" in values and ("fx" in values or not 3 <= values["fov"] <= 150):
        raise UserError(f"{path}: `fov` goes without `fx`, and is 3 to 150 degrees across")
    if ("width" in values) != ("height" in values):
        raise UserError(
            f"{path}: give both `width` and `height` of the calibrated image, or neither"
        )

    width = values.get("width", size[0])
    height = values.get("height", size[1])
    fx = values.get("fx") or width / 2 / math.tan(math.radians(values["fov"] / 2))
    matrix = np.array(
        [
            [fx, 0, values.get("cx", (width - 1) / 2)],
            [0, values.get("fy", fx), values.get("cy", (height - 1) / 2)],
            [0, 0, 1],
        ]
    )
    view = View(matrix, np.array([values.get(name, 0.0) for name in _DISTORTION]))
    return Calibration(matrix, (width, height), values.get("baseline"), [view])


def _read_entries(path: Path) -> dict[str, float]:
    values: dict[str, float] = {}
    for key, node in _parse(path).value:
        name = str(key.value).strip().lower()
        where = f"{path}, line {key.start_mark.line + 1}"
        if name not in _KEYS:
            raise UserError(f"{where}: unknown entry `{name}`; there are {', '.join(_KEYS)}")
        if name in values:
            raise UserError(f"{where}: {name} is set twice")
        if node.tag.endswith(":null"):
            continue

        try:
            values[name] = float(node.value)
        except (TypeError, ValueError):
            found = f"`{node.value}`" if isinstance(node.value, str) else "a list or a mapping"
            raise UserError(
                f"{where}: {name} is {found}; write a number with a decimal point and no unit"
            ) from None
        if name in _DISTORTION and math.isfinite(values[name]):
            continue
        if not 0 < values[name] < math.inf:
            raise UserError(f"{where}: {name} must be above 0, but is {node.value}")
    return values


def _parse(path: Path) -> yaml.MappingNode:
    """Return the file's YAML nodes, which know their line numbers. YAML reads JSON too."""
    text = files.read_text(path, MOST_BYTES)
    text = re.sub(r"[^\S\n]", " ", text)  # tabs and no-break spaces
    text = re.sub(r"(?m)^ *(\w+) *[=:] *", r"\1: ", text)  # people type `fx = 500` and `fx:500`

    expected = "expected lines such as `fx: 720.5`"
    try:
        document = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", first_line(error))
        raise UserError(f"{path}{place}: {expected} ({cause})") from None
    except RecursionError:
        raise UserError(f"{path}: nested too deeply; {expected}") from None

    if not isinstance(document, yaml.MappingNode):
        raise UserError(f"{path}: {expected}")
    if not all(isinstance(key.value, str) for key, _ in document.value):
        raise UserError(f"{path}: {expected}")
    return document
