"""Telling a sensor's kind from what its file holds."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from common.delimited import tidy_name
from common.errors import UserError
from common.images import is_image
from common.video import is_video, opened

from . import columns, poses, skeletons
from .arrays import ARRAY_SUFFIXES, open_array
from .clip import Stream
from .sensors import IMAGE_KINDS, MODALITY_WORDS, Kind
from .streams import files_of

SIGNAL_SUFFIXES = (".skeleton", ".json", *columns.LOG_SUFFIXES)


def kind_of(path: Path) -> Kind | None:
    """Return the likeliest kind of a file or folder of frames, or None if it cannot be told."""
    suffix = path.suffix.lower()
    with suppress(UserError, OSError, ValueError, Image.DecompressionBombError):
        if is_video(path):
            return _of_video(path)
        if suffix in ARRAY_SUFFIXES:
            return _of_array(open_array(path, ""))
        if suffix in columns.LOG_SUFFIXES:
            return _of_rows(columns.head(path))
        if suffix == ".skeleton" or (suffix == ".json" and poses.is_pose_json(path)):
            return "keypoints"

        first = files_of(Stream(path))[0]
        if poses.OPENPOSE_FRAME.fullmatch(first.name):
            return "keypoints"
        with Image.open(first) as image:
            return "depth" if image.mode.startswith(("I", "F")) else "video"
    return None


def may_be(path: Path, kind: Kind) -> bool:
    """Whether a file could be read as this kind. Where it is damaged, reading it will say so."""
    if is_video(path) or is_image(path):
        return kind in IMAGE_KINDS  # without opening it, as there may be very many
    if path.suffix.lower() in SIGNAL_SUFFIXES and kind in IMAGE_KINDS:
        return False
    found = kind_of(path)
    return found in (None, kind) or {found, kind} == set(IMAGE_KINDS)


def _of_video(path: Path) -> Kind:
    with suppress(UserError), opened(path) as stream:
        if (stream.codec_context.pix_fmt or "").startswith("gray1"):  # of 10 to 16 bits
            return "depth"
    return "video"


def _of_array(array: np.ndarray) -> Kind:
    if array.ndim <= 2:
        return "series"
    if array.dtype == np.uint8:
        return "video"
    return "keypoints" if skeletons.is_keypoints(array.shape) else "depth"


def _of_rows(rows: list[list[str]]) -> Kind | None:
    if not columns.is_log(rows):
        return None
    for name, cell in zip(map(tidy_name, rows[0]), rows[-1], strict=False):
        if name in (*MODALITY_WORDS, "video") and not columns.is_number(cell):
            return None  # a table of clips
    has_joints = any(poses.joint_columns([tidy_name(cell) for cell in row]) for row in rows[:5])
    return "keypoints" if has_joints else "series"
