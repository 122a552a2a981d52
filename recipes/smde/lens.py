"""Removing a lens's distortion and rectifying a pair, with OpenCV."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from common.errors import UserError

Intrinsics = tuple[float, float, float, float]  # fx, fy, cx and cy, as fractions of the image


class Lens(NamedTuple):
    """How one real camera differs from the pinhole camera that the model sees."""

    intrinsics: Intrinsics
    distortion: tuple[float, ...]  # in OpenCV's order
    rotation: tuple[float, ...]  # 3x3 by rows, from the real camera to the pinhole one
    fisheye: bool


def opencv(reason: str = "this calibration has distortion or an unrectified pair") -> Any:
    try:
        import cv2
    except ImportError:
        raise UserError(
            f"{reason}, which needs OpenCV: pip install opencv-python-headless"
        ) from None
    cv2.setNumThreads(0)  # loader workers are the parallelism, and must not inherit a pool
    return cv2


def rectify_image(image: Image.Image, lens: Lens, pinhole: Intrinsics) -> Image.Image:
    """Return what the pinhole camera would have seen, at the same size."""
    cv2 = opencv()
    columns, rows = _sources(lens, pinhole, image.size)
    pixels = cv2.remap(
        np.asarray(image), columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
    return Image.fromarray(pixels)


def rectify_depth(depth: np.ndarray, lens: Lens, pinhole: Intrinsics) -> np.ndarray:
    """Do the same to depth [H, W], blending no two measurements. 0 stays "not measured"."""
    cv2 = opencv()
    height, width = depth.shape
    moved = cv2.remap(depth, *_sources(lens, pinhole, (width, height)), cv2.INTER_NEAREST)

    # Depth is measured along the axis, which the rotation has tilted.
    fx, fy, cx, cy = pinhole
    x = (np.arange(width) / width - cx) / fx
    y = (np.arange(height)[:, None] / height - cy) / fy
    axis = np.reshape(lens.rotation, (3, 3))[:, 2]
    along_real_axis = axis[0] * x + axis[1] * y + axis[2]
    return np.asarray(moved / along_real_axis, np.float32)


@functools.lru_cache(maxsize=4)
def _sources(lens: Lens, pinhole: Intrinsics, size: tuple[int, int]) -> Any:
    """Return the column and the row [H, W] of the real image that each pixel comes from."""
    cv2 = opencv()
    model = cv2.fisheye if lens.fisheye else cv2
    return model.initUndistortRectifyMap(
        _matrix(lens.intrinsics, size),
        np.array(lens.distortion),
        np.reshape(lens.rotation, (3, 3)),
        _matrix(pinhole, size),
        size,
        cv2.CV_32FC1,
    )


def _matrix(intrinsics: Intrinsics, size: tuple[int, int]) -> np.ndarray:
    fx, fy, cx, cy = np.multiply(intrinsics, [*size, *size])
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
