"""What the options say about a user's own recordings, applied to their frames."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from common.errors import UserError

from . import videos
from .camera import Camera, guessed_camera
from .frame import Frame, picture_size, read_depth_file, read_mask
from .inference import DepthEstimator
from .lens import rectify_depth

log = logging.getLogger(__name__)

Reader = Callable[[Path], np.ndarray]


def described(frame: Frame, depth_scale: float | None, mask: str | None) -> Frame:
    """Return the frame with its mask, and with ground truth in metres that fits its image."""
    if mask:
        frame = dataclasses.replace(frame, mask=Path(mask).expanduser())
    if frame.truth and frame.protocol == "plain" and depth_scale is not None:
        reader = functools.partial(read_depth_file, per_metre=depth_scale)
        frame = _with_reader(frame, reader, str(depth_scale))
    if frame.truth and frame.mask:
        reader = functools.partial(_masked, frame.truth.reader, frame.mask)
        frame = _with_reader(frame, reader, frame.mask)
    return _with_camera(frame, frame.camera)


def with_guessed_camera(frames: Sequence[Frame]) -> list[Frame]:
    """Give an ordinary lens to the frames that have no camera file."""
    return [
        _with_camera(frame, guessed_camera(_size(frame))) if frame.camera is None else frame
        for frame in frames
    ]


def with_training_camera(frames: Sequence[Frame], model: DepthEstimator) -> list[Frame]:
    """Give frames without a camera file the lens that the model has removed or learned."""
    if not (model.config.camera.lenses or model.learns_focal):
        return list(frames)

    def assumed(frame: Frame) -> Frame:
        if frame.camera is not None or not model.has_training_shape(_size(frame)):
            return frame
        return dataclasses.replace(_with_camera(frame, model.config.camera), camera_assumed=True)

    return list(map(assumed, frames))


def _size(frame: Frame) -> tuple[int, int]:
    with suppress(UserError):  # the frames' check reports a damaged file, and can also skip it
        video = videos.video_of(frame.image)
        return tuple(videos.describe(video)["size"]) if video else picture_size(frame.image)
    return 1, 1


def _with_camera(frame: Frame, camera: Camera | None) -> Frame:
    if camera is not frame.camera:
        frame = dataclasses.replace(frame, camera=camera)
    if frame.truth is None or camera is None or not camera.lenses:
        return frame
    reader = functools.partial(_rectified, frame.truth.reader, camera)
    return _with_reader(frame, reader, repr(camera.lenses))


def _with_reader(frame: Frame, reader: Reader, depends_on: Path | str) -> Frame:
    assert frame.truth is not None
    also_from = (*frame.truth.also_from, depends_on)
    truth = dataclasses.replace(frame.truth, reader=reader, also_from=also_from)
    return dataclasses.replace(frame, truth=truth)


def _masked(reader: Reader, mask: Path, path: Path) -> np.ndarray:
    values = np.squeeze(reader(path))
    kept = read_mask(mask).resize(values.shape[::-1], Image.Resampling.NEAREST)
    return np.where(np.asarray(kept) > 0, values, 0)


def _rectified(reader: Reader, camera: Camera, path: Path) -> np.ndarray:
    values = np.array(np.squeeze(reader(path)), np.float32)
    return rectify_depth(values, camera.lenses[0], camera.intrinsics)
