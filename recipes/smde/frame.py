"""One sample as every reader describes it, and the check that it passes before it is used."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from common import files
from common.errors import UserError, first_line
from common.images import open_image, open_map
from common.inspecting import inspect_all, passed
from common.samples import digest

from . import videos
from .camera import Camera
from .lens import rectify_image

MOST_MAP_PIXELS = 25_000_000  # scoring holds several copies of a map, in double precision
_ROLES = {
    "other": "the other camera's image",
    "previous": "the previous frame",
    "next": "the next frame",
}

Opener = Callable[[Path], Image.Image]
Inspected = Mapping[Path, Any]  # what `inspect_pictures` returns


@dataclass(frozen=True)
class Truth:
    """Measured depth in metres, or disparity in pixels."""

    path: Path
    reader: Callable[[Path], np.ndarray]
    is_disparity: bool = False
    focal_baseline: float | None = None  # turns that disparity into metres
    also_from: tuple[Path | str, ...] = ()  # other files and settings that the reader uses

    def depends_on(self) -> list[Path | str]:
        return [self.path, *self.also_from]

    def read(self) -> np.ndarray:
        """Return [H, W] in float32, with 0 where nothing was measured."""
        try:
            values = np.squeeze(np.array(self.reader(self.path), dtype=np.float32))
        except (OSError, ValueError, TypeError, LookupError, EOFError, SyntaxError) as error:
            raise UserError(
                f"{self.path}: not readable as ground truth ({first_line(error)})"
            ) from None
        if values.ndim != 2:
            raise UserError(
                f"{self.path}: ground truth needs one value a pixel, "
                f"but has the shape {values.shape}"
            )
        np.nan_to_num(values, copy=False, nan=0, posinf=0, neginf=0)
        return values.clip(0, out=values)


@dataclass(frozen=True, slots=True)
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
    sequence: str = ""  # if there are several, none is split between training and validation
    open: Opener = open_image  # also crops, where a benchmark does
    resample: Image.Resampling = Image.Resampling.LANCZOS
    always_jitter: bool = False
    unlisted: bool = False  # a benchmark's frame that no official split has placed
    mask: Path | None = None  # an image that is black where pixels are left out
    camera_assumed: bool = False  # it has no camera file, and was given the model's camera
    labels: Path | None = None  # an image of Cityscapes' label ids

    # What `check` finds
    size: tuple[int, int] = (0, 0)  # width, height
    checksum: str = ""  # of its name, its camera, and the length and end of each file
    content: str = ""  # of all the bytes of those files

    def load(self, path: Path) -> Image.Image:
        """Return one of the frame's images as its pinhole camera sees it."""
        return self._rectified(self.open(path), is_right=path == self.other)

    def usable(self, size: tuple[int, int]) -> Image.Image:
        """Return an image of (width, height) that is 0 where the mask leaves pixels out."""
        if self.mask is None:
            return Image.new("L", size, 255)
        mask = self._rectified(read_mask(self.mask), is_right=False)
        return mask.resize(size, Image.Resampling.NEAREST)

    def _rectified(self, image: Image.Image, is_right: bool) -> Image.Image:
        if self.camera is None or not self.camera.lenses:
            return image
        lens = self.camera.lenses[-1 if is_right else 0]
        return rectify_image(image, lens, self.camera.intrinsics)


def inspect_pictures(frames: Sequence[Frame], sources: Sequence[str]) -> Inspected:
    """Decode each file of the frames, unless an earlier launch has. Every process must call it."""
    openers = {}
    for frame in frames:
        for name in ("image", *sources):
            path = getattr(frame, name)
            if path is not None:
                openers[path] = frame.open

    found = videos.describe_frames(openers)
    stills = [path for path in openers if path not in found]
    results = inspect_all(
        stills, lambda path: _inspect(path, openers[path]), "depth picture 1", lambda path: [path]
    )
    return found | dict(zip(stills, results, strict=True))


def check(frame: Frame, sources: Sequence[str], inspected: Inspected | None = None) -> Frame:
    """Return the frame with what identifies it, if its image and `sources` decode to one size."""
    views = []
    for name in ("image", *sources):
        path = getattr(frame, name)
        role = _ROLES.get(name, "the image")
        if path is None:
            raise UserError(f"{frame.where}: {role} is needed, and this data has none")
        view = _inspect(path, frame.open) if inspected is None else passed(inspected[path])
        if view is None:
            raise UserError(f"{frame.where}: {role} is missing ({path})")
        views.append(view)

        width, height = views[0]["size"]
        if view["size"] != views[0]["size"]:
            found = "x".join(map(str, view["size"]))
            raise UserError(f"{path} has {found} pixels, but {frame.image} has {width}x{height}")

    if frame.mask:
        mask = read_mask(frame.mask)
        if not math.isclose(mask.width / mask.height, width / height, rel_tol=0.03):
            raise UserError(
                f"{frame.mask} has {mask.width}x{mask.height} pixels, "
                f"which is not the shape of {frame.image} with {width}x{height}"
            )

    marks = b"".join(bytes.fromhex(view["mark"]) for view in views)
    return dataclasses.replace(
        frame,
        size=(width, height),
        checksum=digest([frame.name, str(frame.camera), marks]),
        content=digest(view["content"] for view in views),
    )


def check_with_truth(frame: Frame, inspected: Inspected | None = None) -> Frame:
    if frame.truth is not None:
        frame.truth.read()
    return check(frame, ["other"] if frame.other else [], inspected)


def picture_size(path: Path) -> tuple[int, int]:
    """Return the upright (width, height) without decoding the image."""
    try:
        with Image.open(path) as image:
            # Asking a PNG for its EXIF decodes it, unless the header has some.
            exif = image.getexif() if image.format != "PNG" or "exif" in image.info else {}
            is_turned = exif.get(ExifTags.Base.Orientation, 1) > 4
            return (image.height, image.width) if is_turned else image.size
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return open_image(path).size  # which says what is wrong


@functools.lru_cache(maxsize=2)
def read_mask(path: Path) -> Image.Image:
    """Return 255 where a mask has over half of its greatest value, and 0 elsewhere."""
    values = np.asarray(open_map(path).convert("L"))
    kept = values > values.max() / 2
    if not kept.any():
        raise UserError(f"{path}: this mask is all black, and would leave out every pixel")
    return Image.fromarray(kept.astype(np.uint8) * 255)


def read_depth_file(path: Path, per_metre: float = 256) -> np.ndarray:
    """Read `.npy` as it is, or a 16-bit PNG, by default in KITTI's unit."""
    if path.suffix.lower() == ".npy":
        values = files.map_array(path)
        require_small_map(values.shape, path)
        return np.asarray(values)
    with opened_map(path) as image:
        if not image.mode.startswith("I"):
            raise ValueError("a PNG must have one 16-bit channel")
        return np.asarray(image) / np.float32(per_metre)


@contextmanager
def opened_map(path: Path) -> Iterator[Image.Image]:
    """Yield an image of depth or disparity, not yet decoded, if it is within the limit."""
    try:
        image = Image.open(path)
    except Image.DecompressionBombError:
        raise _too_large(path) from None
    with image:
        require_small_map(image.size, path)
        yield image


def require_small_map(shape: Sequence[int], source: object) -> None:
    if math.prod(map(int, shape)) > MOST_MAP_PIXELS:
        raise _too_large(source)


def _too_large(source: object) -> UserError:
    return UserError(
        f"{source}: the depth map is past the limit of {MOST_MAP_PIXELS / 1e6:g} megapixels"
    )


def _inspect(path: Path, opener: Opener) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    size, content = opener(path).size, files.read_bytes(path)
    length = b"" if path.suffix == ".h5" else str(len(content)).encode()
    return {
        "size": list(size),
        "mark": (length + content[-64:]).hex(),
        "content": digest([content]),
    }
