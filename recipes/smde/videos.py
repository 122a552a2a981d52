"""Video files as lists of images: unpacked to be read in any order, or decoded in order."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from common import files
from common.cache import stamp
from common.errors import UserError
from common.images import open_image
from common.inspecting import inspect_all, passed
from common.samples import digest
from common.video import frame_times, is_video, read_frames

log = logging.getLogger(__name__)

_MOST_DECODERS = 4  # both views of a pair, for the model and again for a point cloud's colours


class DamagedVideo(UserError):
    """The fault of one file, which --skip_bad_samples may leave out; a full disk is not."""


def unpack(video: Path, scratch: Path) -> Path:
    """Return a folder in `scratch` with the video's frames as JPEG files."""
    status = video.stat()
    folder = scratch / digest([str(video.resolve()), str((status.st_size, status.st_mtime_ns))])
    if folder.is_dir():
        return folder

    log.info(f"unpacking {video} into {folder}")
    with files.atomic(folder) as draft:
        draft.mkdir()
        try:
            for number, image in enumerate(read_frames(video)):
                image.save(draft / _frame_name(number), quality=95, subsampling=0)
        except UserError as error:
            files.remove(draft)
            raise DamagedVideo(str(error)) from None
    return folder


def list_frames(video: Path) -> list[Path]:
    """Return a path below the video for each frame, which `Playback` opens. No such file exists."""
    return [video / _frame_name(number) for number in range(describe(video)["frames"])]


def describe(video: Path) -> dict[str, Any]:
    """Return the count of `frames`, their `size` and `times`. Every process must call this."""
    try:
        return dict(passed(inspect_all([video], _inspect, "depth video 3", lambda path: [path])[0]))
    except UserError as error:
        raise DamagedVideo(str(error)) from None


def paired_by_time(left: Path, right: Path) -> list[int | None]:
    """Return the right video's frame at the time of each left one, or None if it has none."""
    wanted, times = (np.array(describe(video)["times"]) for video in (left, right))
    steps = [np.median(np.diff(each)) for each in (wanted, times) if len(each) > 1]
    nearest = np.rint(np.interp(wanted, times, np.arange(len(times)))).astype(int)
    is_paired = np.abs(times[nearest] - wanted) <= min(steps, default=0) / 4

    lone = len(wanted) - is_paired.sum()
    if 2 * is_paired.sum() < min(len(wanted), len(times)):
        raise DamagedVideo(
            f"{left} has {len(wanted)} frames and {right} has {len(times)}, "
            f"but only {is_paired.sum()} are at the same times"
        )
    if lone:
        log.warning(f"{left}: {lone} frame(s) are left out, as {right} has none at their times")
    return [int(number) if is_paired[place] else None for place, number in enumerate(nearest)]


def describe_frames(paths: Iterable[Path]) -> dict[Path, Any]:
    """Return what `inspect_pictures` would, for those paths that are frames within a video."""
    found: dict[Path, Any] = {}
    known: dict[Path, dict[str, Any]] = {}
    for path in paths:
        video = video_of(path)
        if video is None:
            continue
        if video not in known:
            known[video] = describe(video) | {"mark": "", "content": stamp([video])}
        exists = path.stem.isdecimal() and int(path.stem) < known[video]["frames"]
        found[path] = known[video] if exists else None
    return found


def video_of(path: Path) -> Path | None:
    """Return the video, if `path` is from `list_frames`."""
    return path.parent if is_video(path.parent) and path.parent.is_file() else None


@dataclass(eq=False)
class _Decoder:
    video: Path
    frames: Iterator[Image.Image]
    position: int = 0  # of the frame that comes next


class Playback:
    """Opens images, and the paths of `list_frames`. In order, each frame is decoded only once."""

    def __init__(self) -> None:
        self._decoders: list[_Decoder] = []  # the last used comes last

    def __call__(self, path: Path) -> Image.Image:
        video = video_of(path)
        if video is None:
            return open_image(path)

        number = int(path.stem)
        before = [
            decoder
            for decoder in self._decoders
            if decoder.video == video and decoder.position <= number
        ]
        if before:
            decoder = max(before, key=lambda decoder: decoder.position)
        else:
            decoder = _Decoder(video, read_frames(video))
        self._decoders = [other for other in self._decoders if other is not decoder]

        image = next(islice(decoder.frames, number - decoder.position, None), None)
        if image is None:
            raise UserError(f"{video}: has no frame {number} any more")
        decoder.position = number + 1
        self._decoders = [*self._decoders, decoder][-_MOST_DECODERS:]
        return image


def _frame_name(number: int) -> str:
    return f"{number:06d}.jpg"


def _inspect(video: Path) -> dict[str, Any]:
    with closing(read_frames(video)) as frames:  # type: ignore[type-var]
        size = next(frames).size
    times = frame_times(video)
    return {"frames": len(times), "size": size, "times": times}
