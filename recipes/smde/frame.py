"""One sample as every reader describes it, and the check that it passes before anything is trained."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from common.errors import UserError, first_line
from common.images import open_image
from common.samples import digest

from .camera import Camera

_ROLES = {"other": "the other camera's picture", "previous": "the previous frame", "next": "the next frame"}


@dataclass(frozen=True)
class Truth:
    """Measured depth in metres, or disparity in pixels. Only evaluation reads it."""

    path: Path
    reader: Callable[[Path], np.ndarray]
    is_disparity: bool = False
    focal_baseline: float | None = None  # turns that disparity into metres

    def read(self) -> np.ndarray:
        """Return [H, W] in float32, with 0 where nothing was measured."""
        try:
            values = np.squeeze(np.asarray(self.reader(self.path), dtype=np.float32))
        except (OSError, ValueError, KeyError, IndexError, EOFError, SyntaxError) as error:
            raise UserError(f"{self.path}: not readable as ground truth ({first_line(error)})") from None
        if values.ndim != 2:
            raise UserError(f"{self.path}: ground truth needs one value a pixel, but has the shape {values.shape}")
        return np.nan_to_num(values, nan=0, posinf=0, neginf=0).clip(0)


@dataclass(frozen=True)
class Frame:
    name: str
    where: str  # the file, or the line of a list, that a message should point at
    image: Path
    camera: Camera | None = None
    other: Path | None = None  # the same moment, from the pair's other camera
    is_left: bool = True
    previous: Path | None = None  # None at the ends of a sequence
    next: Path | None = None
    truth: Truth | None = None
    protocol: str = "plain"
    sequence: str = ""  # frames of one sequence are never split between training and validation, if there are more
    open: Callable[[Path], Image.Image] = open_image  # also crops, where a benchmark does
    resample: Image.Resampling = Image.Resampling.LANCZOS
    always_jitter: bool = False
    checksum: str = ""


def check(frame: Frame, sources: Sequence[str]) -> Frame:
    """Return the frame with its checksum, if its picture and those of `sources` are there, whole, and of one size."""
    size, marks = _inspect(frame.image, frame.where, "the picture")
    for source in sources:
        path = getattr(frame, source)
        if path is None:
            raise UserError(f"{frame.where}: {_ROLES[source]} is needed, and this data has none")
        found, mark = _inspect(path, frame.where, _ROLES[source])
        if found != size:
            raise UserError(f"{path} has {found[0]}x{found[1]} pixels, but {frame.image} has {size[0]}x{size[1]}")
        marks += mark
    return dataclasses.replace(frame, checksum=digest([frame.name, str(frame.camera), marks]))


def check_with_truth(frame: Frame) -> Frame:
    if frame.truth is not None:
        frame.truth.read()
    return check(frame, ["other"] if frame.other else [])


def picture_size(path: Path) -> tuple[int, int]:
    """Return the upright (width, height) without decoding the picture."""
    try:
        with Image.open(path) as image:
            # Asking a PNG for its EXIF decodes it, unless the header has some.
            exif = image.getexif() if image.format != "PNG" or "exif" in image.info else {}
            return (image.height, image.width) if exif.get(ExifTags.Base.Orientation, 1) > 4 else image.size
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return open_image(path).size  # which says what is wrong


def read_depth_file(path: Path) -> np.ndarray:
    """Read `.npy` as it is, or a 16-bit PNG in KITTI's unit of 1/256."""
    if path.suffix.lower() == ".npy":
        return np.asarray(np.load(path, allow_pickle=False))
    with Image.open(path) as image:
        if not image.mode.startswith("I"):
            raise ValueError("a PNG must have one 16-bit channel")
        return np.asarray(image) / 256


def _inspect(path: Path, where: str, role: str) -> tuple[tuple[int, int], bytes]:
    if not path.is_file():
        raise UserError(f"{where}: {role} is missing ({path})")
    with path.open("rb") as file:
        length = file.seek(0, os.SEEK_END)
        file.seek(max(0, length - 64))
        tail = file.read()
    if path.suffix == ".h5":
        return (0, 0), tail
    # Decoding all of KITTI would take an hour. A file that ends as its format should has not been cut short.
    size = picture_size(path) if tail.endswith((b"IEND\xaeB`\x82", b"\xff\xd9")) else open_image(path).size
    return size, str(length).encode() + tail
