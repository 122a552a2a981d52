"""Reading and writing video files. Times are seconds from the first frame."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from . import files
from .errors import UserError, first_line

VIDEO_SUFFIXES = frozenset(
    {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".webm", ".wmv"}
)
_PATIENCE_SECONDS = 60.0  # for one read, after which the file counts as unreadable
# Some containers land after the time asked for, and need a longer run-up.
_SEEK_RETREATS = (0, 2, 16, math.inf)
_thread = threading.local()


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def read_frames(path: Path) -> Iterator[Image.Image]:
    """Yield every frame in order, upright and in RGB."""
    import av

    count = 0
    with opened(path) as stream:
        try:
            for frame in stream.container.decode(stream):
                count += 1
                yield _upright(frame)
        except av.FFmpegError as error:
            raise UserError(
                f"{path}: not a readable video after frame {count} ({first_line(error)})"
            ) from None
    if not count:
        raise UserError(f"{path}: holds no video frames")


def sample_frames(path: Path, start: float, fps: float) -> Iterator[Image.Image]:
    """Yield `fps` frames a second, if any, from `start` on. It seeks, and decodes lazily.

    As in FFmpeg's fps filter, a slot shows the last frame from before its middle, whatever the
    video's own rate.
    """
    with opened(path) as stream:
        slot, shown, end = 0, None, 0.0
        for time, length, frame in _timed_frames(stream, start):
            # The limit is for a damaged timestamp, which could ask for years of one picture.
            picture = None
            while shown is not None and start + (slot + 0.5) / fps <= min(time, end + 3600) + 1e-6:
                slot, picture = slot + 1, picture or _upright(shown)
                yield picture
            shown, end = frame, time + length
        if shown is not None and start < end - 1e-6:
            yield from itertools.repeat(
                _upright(shown), max(1, int((end - start) * fps + 0.500001)) - slot
            )


def duration(path: Path) -> float:
    """Return a video's length, from its header if that has one."""
    with opened(path) as stream:
        if stream.duration:
            return float(stream.duration * stream.time_base)
        if stream.container.duration:
            return float(stream.container.duration / 1e6)
        if not (
            end := max((time + length for time, length, _ in _timed_frames(stream, 0)), default=0.0)
        ):
            raise UserError(f"{path}: holds no video frames")
        return end


def write_video(path: Path, frames: Iterable[Image.Image], fps: float, **settings: str) -> None:
    """Write an H.264 MP4 that browsers play. Its size is the first frame's, made even."""
    import av

    with files.atomic(path) as draft, av.open(str(draft), "w", format="mp4") as container:
        stream: Any = container.add_stream(
            "libx264", Fraction(fps).limit_denominator(1001), options=settings
        )
        for number, frame in enumerate(frames):
            if number == 0:
                stream.width, stream.height = (side + side % 2 for side in frame.size)
            container.mux(
                stream.encode(av.VideoFrame.from_image(frame.resize((stream.width, stream.height))))
            )
        container.mux(stream.encode())


def to_array(frame: Any, **conversion: Any) -> np.ndarray:
    """Return `frame.reformat(**conversion)` as an array.

    PyAV's own converter keeps a pool of threads, and a loader worker that inherits it waits for
    them for ever.
    """
    from av.video.reformatter import VideoReformatter

    if not hasattr(_thread, "converter"):
        _thread.converter = VideoReformatter()
    pixels: np.ndarray = _thread.converter.reformat(frame, threads=1, **conversion).to_ndarray()
    return pixels


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Yield the first video stream."""
    import av

    if not path.is_file():  # also a pipe or a device, on which opening would block
        raise UserError(f"{path}: no such file")
    # A playlist under a video's name must not reach the network.
    settings = {"protocol_whitelist": "file"}
    try:
        with av.open(
            str(path.resolve()),
            options=settings,
            timeout=_PATIENCE_SECONDS,
            metadata_errors="replace",
        ) as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise UserError(f"{path}: holds no video frames")
            # Loader workers are the parallelism.
            container.streams.video[0].codec_context.thread_count = 1
            yield container.streams.video[0]
    except av.FFmpegError as error:
        raise UserError(f"{path}: not a readable video ({first_line(error)})") from None


def _timed_frames(stream: Any, start: float) -> Iterator[tuple[float, float, Any]]:
    """Yield the time, length and content of each frame, from one at or before `start`."""
    origin, unit = stream.start_time or 0, float(stream.time_base)
    usual = 1 / float(stream.average_rate or stream.guessed_rate or 25)

    def decoded() -> Iterator[tuple[float, float, Any]]:
        time = -usual
        for frame in stream.container.decode(stream):
            time = time + usual if frame.pts is None else (frame.pts - origin) * unit
            yield time, frame.duration * unit if frame.duration else usual, frame

    if start <= 0:
        yield from decoded()
        return
    for retreat in _SEEK_RETREATS:
        target = max(start - retreat, 0)
        stream.container.seek(origin + int(target / unit) if target else 0, stream=stream)
        frames = decoded()
        first = next(frames, None)
        if target == 0 or (
            first is not None and first[2].pts is not None and first[0] <= start + 1e-6
        ):
            yield from itertools.chain([first] if first else [], frames)
            return


def _upright(frame: Any) -> Image.Image:
    picture = Image.fromarray(to_array(frame, format="rgb24"))
    # Phones store their pictures sideways, with the angle beside them.
    return picture.rotate(frame.rotation, expand=True) if frame.rotation else picture
