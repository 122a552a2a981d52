"""From a file and a time to the frames that a model sees."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common import video
from common.errors import UserError
from common.images import open_image

from .contract import WindowFormat

# A square of the frame's own pixels; its largest square, scaled; or all of it, scaled.
Crop = Literal["native", "square", "squash"]


class Clip(NamedTuple):
    frames: Tensor  # [T, S, S, 3], uint8; black after the video's end
    count: int  # type: ignore[assignment]  # of real frames
    size: tuple[int, int]  # the video's width and height


class Decoder:
    """Stays open between reads. One that begins where the last one ended then needs no seek."""

    def __init__(self) -> None:
        self._stream: Any = None
        self._next: tuple[Path, int] | None = None  # the video and frame that it stands before

    def take(self, path: Path, start: float, fps: float, count: int) -> Iterator[Image.Image]:
        first = round(start * fps)
        if self._next != (path, first):
            self.close()
            self._stream = pictures(path, start, fps)

        self._next = None  # an error ends the stream
        yield from itertools.islice(self._stream, count)
        self._next = path, first + count

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._stream = self._next = None


def window(
    path: Path,
    start: float,
    config: WindowFormat,
    crop: Crop,
    place: tuple[float, float] = (0.5, 0.5),
    decoder: Decoder | None = None,
) -> Clip:
    """Return the frames that a model sees at once."""
    shape = config.fps, config.num_frames, config.image_size
    return read(path, start, *shape, crop, place, config.resample, decoder)


def read(
    path: Path,
    start: float,
    fps: float,
    count: int,
    size: int,
    crop: Crop,
    place: tuple[float, float] = (0.5, 0.5),
    resample: int = Image.Resampling.BICUBIC,
    decoder: Decoder | None = None,
) -> Clip:
    """Return `count` frames. `place` puts the crop across and down the frame, each from 0 to 1.

    Captions often outlast their video: a start past the end gives the last frames instead.
    """
    frames = np.zeros((count, size, size, 3), np.uint8)
    taken = 0
    for attempt in range(2):
        with closing(Decoder()) as own:
            for image in (decoder or own).take(path, start, fps, count):
                cropped = _cropped(image, size, crop, place)
                frames[taken] = np.asarray(cropped.resize((size, size), resample))
                taken += 1
        if taken:
            return Clip(torch.from_numpy(frames), taken, image.size)
        if decoder is not None:  # a seek may still find the video's last moment
            return read(path, start, fps, count, size, crop, place, resample)
        if attempt == 0:
            start = max(0.0, min(start, length(path, fps)) - count / fps)
    raise UserError(f"{path}: no frame could be decoded at {start:g} s; is the file cut short?")


def pictures(path: Path, start: float, fps: float) -> Iterator[Image.Image]:
    if path.suffix == ".bcf":
        return _packed_pictures(path, round(start * fps))
    return video.sample_frames(path, start, fps)


def length(path: Path, fps: float) -> float:
    return len(_packed_sizes(path)) / fps if path.suffix == ".bcf" else video.duration(path)


def _cropped(image: Image.Image, size: int, crop: Crop, place: tuple[float, float]) -> Image.Image:
    if crop != "squash":
        side = min(image.size)
        if crop == "native":
            side = min(side, size)  # an undersized video is enlarged
        left = round((image.width - side) * place[0])
        top = round((image.height - side) * place[1])
        image = image.crop((left, top, left + side, top + side))
    return image


def _packed_sizes(path: Path) -> np.ndarray:
    """A `.bcf` file holds a count, that many byte lengths, and images at training's frame rate."""
    try:
        total = path.stat().st_size
        header = np.fromfile(path, "<u8", 1)
        count = int(header[0]) if len(header) else 0
        if 0 < 8 * count < total:
            sizes = np.fromfile(path, "<u8", count, offset=8)
            if sum(sizes.tolist()) <= total:
                return sizes
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    raise UserError(f"{path}: not a .bcf file, or cut short")


def _packed_pictures(path: Path, first: int) -> Iterator[Image.Image]:
    sizes = _packed_sizes(path).tolist()
    with path.open("rb") as file:
        file.seek(8 + 8 * len(sizes) + sum(sizes[:first]), io.SEEK_SET)
        for size in sizes[first:]:
            yield open_image(path, file.read(size))
