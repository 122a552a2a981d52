"""Pinhole cameras, and the small file that describes a user's own."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path

import torch
import yaml
from torch import Tensor

from common import files
from common.errors import UserError, first_line

CAMERA_FILES = ("camera.yaml", "camera.yml", "camera.json", "camera.txt")
_KEYS = ("fx", "fy", "cx", "cy", "width", "height", "baseline")
_MOST_BYTES = 1_000_000


@dataclass(frozen=True)
class Camera:
    """Intrinsics as fractions of the width (fx, cx) and height (fy, cy), which no resize alters."""

    fx: float
    fy: float
    cx: float
    cy: float
    baseline: float | None = None  # metres between the two cameras of a rectified pair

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


NIANTIC_CAMERA = Camera(0.58, 1.92, 0.5, 0.5, 0.54)


def rig_ratio(value: float | None, reference: float | None) -> float:
    """Return value / reference, or 1 within 3%: papers treat KITTI's five calibrations as one."""
    if value is None or reference is None or math.isclose(value, reference, rel_tol=0.03):
        return 1.0
    return value / reference


def read_camera(path: Path, size: tuple[int, int]) -> Camera:
    """Read a camera file for images of (width, height), and refuse what no real camera has."""
    values = _read_entries(path)
    if "fx" not in values:
        raise UserError(f"{path}: has no `fx`, the focal length in pixels")
    if ("width" in values) != ("height" in values):
        raise UserError(
            f"{path}: give both `width` and `height` of the calibrated image, or neither"
        )

    width = values.get("width", size[0])
    height = values.get("height", size[1])
    if not math.isclose(width / height, size[0] / size[1], rel_tol=0.03):
        raise UserError(
            f"{path}: it is for {width:g}x{height:g} pixels, "
            f"but the images have another shape, {size[0]}x{size[1]}"
        )

    fx = values["fx"]
    fy = values.get("fy", fx)
    view = math.degrees(2 * math.atan(width / 2 / fx))
    if not 3 <= view <= 150:
        raise UserError(
            f"{path}: fx {fx:g} means a {view:.0f} degree view over {width:g} pixels; "
            "give it in pixels, not in millimetres or as a fraction of the width"
        )
    if not 0.5 <= fy / fx <= 2:
        raise UserError(
            f"{path}: fx {fx:g} and fy {fy:g} differ more than twofold; give both in pixels"
        )

    cx = values.get("cx", (width - 1) / 2)
    cy = values.get("cy", (height - 1) / 2)
    if not (0.1 < cx / width < 0.9 and 0.1 < cy / height < 0.9):
        raise UserError(
            f"{path}: the centre ({cx:g}, {cy:g}) is not well inside {width:g}x{height:g} pixels; "
            "give it in pixels, with the `width` and `height` that it was measured at"
        )

    baseline = values.get("baseline")
    if baseline is not None and not 0.001 <= baseline <= 5:
        raise UserError(f"{path}: a baseline of {baseline} m is implausible; give it in metres")
    return Camera.from_pixels(fx, fy, cx, cy, (width, height), baseline)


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
        if not 0 < values[name] < math.inf:
            raise UserError(f"{where}: {name} must be above 0, but is {node.value}")
    return values


def _parse(path: Path) -> yaml.MappingNode:
    """Return the file's YAML nodes, which know their line numbers. YAML reads JSON too."""
    text = files.read_text(path, _MOST_BYTES)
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
