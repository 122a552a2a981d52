"""Reading and writing video files. Times are seconds from the first frame."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from . import files
from .errors import UserError, first_line

# FFmpeg's own lists mix these with sound and still images.
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mj2", ".mkv", ".webm", ".avi"}
    | {".mpeg", ".mpg", ".m2v", ".vob", ".ts", ".mts", ".m2ts", ".m2t", ".wmv", ".asf", ".wtv"}
    | {".flv", ".ogv", ".mxf", ".dv", ".nut", ".rm", ".rmvb", ".divx", ".ivf", ".y4m"}
    | {".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg"}
)
_PATIENCE_SECONDS = 60.0  # for one read, after which the file counts as unreadable
# Some containers land after the time asked for, and need a longer run-up.
_SEEK_RETREATS = (0, 2, 16, math.inf)
_thread = threading.local()


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def read_frames(path: Path) -> Iterator[Image.Image]:
    """Yield every frame in order, in RGB and as a player shows it."""
    import av

    count = 0
    with opened(path) as stream:
        try:
            for frame in stream.container.decode(stream):
                count += 1
                yield _picture(frame, stream)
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
                slot, picture = slot + 1, picture or _picture(shown, stream)
                yield picture
            shown, end = frame, time + length
        if shown is not None and start < end - 1e-6:
            yield from itertools.repeat(
                _picture(shown, stream), max(1, int((end - start) * fps + 0.500001)) - slot
            )


def frame_times(path: Path) -> list[float]:
    """Return the time of each frame that `read_frames` gives."""
    with opened(path) as stream:
        return [time for time, _, _ in _timed_frames(stream, 0)]


def duration(path: Path) -> float:
    """Return the length of a video's pictures, whatever its sound's."""
    with opened(path) as stream:
        if stream.duration:
            return float(stream.duration * stream.time_base)
        stated = (stream.container.duration or 0) / 1e6
        origin = float((stream.start_time or 0) * stream.time_base)

    # Matroska and FLV state only where the whole file ends, with its sound and a late start.
    if stated > 0 and (length := _end_of_pictures(path, stated) - origin) > 0:
        return length

    with opened(path) as stream:
        end = max((time + length for time, length, _ in _timed_frames(stream, 0)), default=0.0)
    if not end:
        raise UserError(f"{path}: holds no video frames")
    return end


def pixel_aspect(stream: Any) -> float:
    """Return the factor by which a player widens the frames, as it must a camcorder's."""
    aspect = float(stream.sample_aspect_ratio or 1)
    return aspect if 1 / 4 <= aspect <= 4 else 1.0


def is_sideways(frame: Any) -> bool:
    """Return whether a player exchanges the frame's width and height."""
    return not _display_matrix(frame)[0, 0]


def as_shown(pixels: np.ndarray, frame: Any) -> np.ndarray:
    """Return a frame's [H, W, ...] turned and mirrored, as phones ask of a player."""
    if is_sideways(frame):
        pixels = pixels.swapaxes(0, 1)
    across, down = _display_matrix(frame).sum(0)
    return pixels[::down, ::across]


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

    if not files.is_file(path):  # also a pipe or a device, on which opening would block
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


def _end_of_pictures(path: Path, stated: float) -> float:
    for start in (stated, 0):  # the last packets nearly always do
        with opened(path) as stream:
            file_end, video_end = _ends_of_packets(stream, start)
        if video_end and file_end >= stated - 1:
            return video_end
    return stated  # it was cut short, which reading its end then shows


def _ends_of_packets(stream: Any, start: float) -> tuple[float, float]:
    """Return where all streams end, and where this one does. Nothing is decoded."""
    import av

    if start:
        with suppress(av.FFmpegError):  # without an index, all packets are read
            stream.container.seek(int(start / stream.time_base), stream=stream)

    usual = 1 / float(stream.average_rate or stream.guessed_rate or 25)
    file_end = video_end = 0.0
    for packet in stream.container.demux():
        if packet.pts is None:
            continue
        time = float(packet.pts * packet.time_base)
        length = float((packet.duration or 0) * packet.time_base)
        if packet.stream.index == stream.index:
            video_end = max(video_end, time + (length or usual))
        file_end = max(file_end, video_end, time + length)
    return file_end, video_end


def _display_matrix(frame: Any) -> np.ndarray:
    """Return [2, 2] of 0, 1 and -1, by which a stored (x, y) is multiplied to be shown."""
    from av.sidedata.sidedata import SideDataContainer

    # `frame.side_data` would tie the frame into a cycle, which outlives its use.
    stated = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if stated is None:
        return np.eye(2, dtype=int)
    (a, b, _), (c, d, _), _ = np.frombuffer(bytes(stated), np.int32).reshape(3, 3).tolist()
    signs = np.where(np.array([[a, b], [c, d]]) < 0, -1, 1)
    kept = np.eye(2, dtype=int)
    return signs * (kept if abs(a) + abs(d) >= abs(b) + abs(c) else 1 - kept)


def _picture(frame: Any, stream: Any) -> Image.Image:
    width = max(1, round(frame.width * pixel_aspect(stream)))
    return Image.fromarray(as_shown(to_array(frame, width=width, format="rgb24"), frame))
