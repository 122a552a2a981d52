"""Decoding one modality of one clip: from a video, a folder of frames, or an array."""

from __future__ import annotations

import functools
import hashlib
import io
import math
import os
import re
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from common import files
from common.errors import UserError, first_line
from common.images import is_image, open_image
from common.video import as_shown, is_sideways, is_video, opened, pixel_aspect, to_array

from . import skeletons
from .arrays import ARRAY_SUFFIXES, array_frames, open_array
from .clip import Stream
from .poses import OPENPOSE_FRAME
from .transforms import Geometry, in_colour, to_canvas

_MOST_PIXELS = 36_000_000  # of a frame; 8K video has 33 million
_LARGE = 4_000_000  # checks decode in several threads, which take turns at frames of more pixels
_LEAST_TO_SEEK = 32  # frames
_turn = threading.Lock()


def files_of(stream: Stream) -> list[Path]:
    """Return a stream's one file, or its frames in order."""
    if not os.path.isdir(stream.path):  # noqa: PTH112 (a table's cell may be too long for a name)
        return [stream.path]

    found = files.visible(stream.path)
    if stream.ending:
        frames = [path for path in found if path.name.lower().endswith(stream.ending)]
    else:
        poses = [path for path in found if OPENPOSE_FRAME.fullmatch(path.name)]
        frames = _numbered_series(poses or [path for path in found if is_image(path)], stream.path)
    if not frames:
        raise UserError(f"{stream.path}: no frames in this folder")
    return files.in_order(frames)


def _numbered_series(images: list[Path], folder: Path) -> list[Path]:
    """Leave out a thumbnail or the like that lies beside a series of numbered frames."""
    patterns = {path: re.sub(r"\d+", "#", path.name.lower()) for path in images}
    series = [pattern for pattern, count in Counter(patterns.values()).most_common(2) if count > 1]
    if not series:
        return images
    if len(series) > 1:
        raise UserError(f"{folder}: holds two series of frames, {series[0]} and {series[1]}")
    return [path for path in images if patterns[path] == series[0]]


def content_of(stream: Stream) -> str:
    """Return one digest of a stream's files. Runs store it, so its value must never change."""
    hasher = hashlib.blake2b(digest_size=8)
    for path in files_of(stream):
        try:
            if path.suffix.lower() == ".skeleton" or not path.is_file():
                # `read_bytes` says at once if the file is missing, too large or a pipe.
                hasher.update(files.read_bytes(path, skeletons.MOST_TEXT_BYTES))
            else:
                with path.open("rb") as file:
                    while block := file.read(1 << 20):
                        hasher.update(block)
        except (OSError, ValueError) as error:
            raise UserError(f"{path}: {first_line(error)}") from None
        hasher.update(b"\0")
    return hasher.hexdigest()


@functools.lru_cache(maxsize=32)
def video_times(path: Path, content: str) -> np.ndarray:
    """Return each frame's time by the video's own clock, without decoding, or none if unclear.

    `content` keeps a rewritten file apart from its earlier self.
    """
    import av

    with opened(path) as stream, suppress(av.FFmpegError):
        packets = stream.container.demux(stream)
        stamps = [packet.pts for packet in packets if _holds_frame(packet)]
        if None not in stamps and len(set(stamps)) == len(stamps) > 1:
            return np.sort(stamps) * float(stream.time_base)
    return np.zeros(0)


def video_rate(stream: Stream) -> float:
    times = video_times(stream.path, stream.content)
    if len(times):
        return float((len(times) - 1) / (times[-1] - times[0]))
    with opened(stream.path) as video:
        return float(video.average_rate or video.guessed_rate or 0)


def read_frames(
    stream: Stream, modality: str, height: int | None, wanted: Collection[int] | None = None
) -> Iterator[np.ndarray]:
    """Yield every frame of the file, or the `wanted` ones: images [H, W, 3] or depth [H, W]."""
    path = stream.path
    if is_video(path):
        frames = _video_frames(stream, modality, height, wanted)
    elif path.suffix.lower() in ARRAY_SUFFIXES:
        array = open_array(path, modality)
        _require_within_limit(array.shape[1:3], path)
        frames = array_frames(array, path, modality, wanted)
    else:
        numbered = enumerate(files_of(stream))
        chosen = [file for index, file in numbered if not wanted or index in wanted]
        frames = (_read_image(file, modality) for file in chosen)

    count = 0
    for frame in frames:
        count += 1
        with _turn_for(frame.shape):
            frame = _without_false_colour(frame, modality)
        yield frame

    if wanted and count < len(wanted):
        raise UserError(f"{path}: has lost frames since the run began")
    if not count:
        raise UserError(f"{path}: holds no frames")


def each_canvas(
    stream: Stream, modality: str, where: Geometry, wanted: Collection[int] | None = None
) -> Iterator[np.ndarray]:
    for frame in read_frames(stream, modality, where.height, wanted):
        with _turn_for(frame.shape):
            canvas = to_canvas(frame, modality, where, stream.depth_range)
        yield canvas


def read_canvases(
    stream: Stream, modality: str, where: Geometry, indices: np.ndarray | None = None
) -> np.ndarray:
    """Return uint8 [T, canvas, canvas, 1 or 3] of all frames, or of those at rising `indices`."""
    wanted = None if indices is None else set(indices.tolist())
    canvases = stacked(list(each_canvas(stream, modality, where, wanted)), modality)
    return canvases if indices is None else canvases[np.unique(indices, return_inverse=True)[1]]


def stacked(canvases: Sequence[np.ndarray], modality: str) -> np.ndarray:
    if len({canvas.shape for canvas in canvases}) > 1:
        canvases = [in_colour(canvas, modality) for canvas in canvases]
    return np.stack(canvases)


def _turn_for(shape: Sequence[int]) -> AbstractContextManager[object]:
    return _turn if shape[0] * shape[1] > _LARGE else nullcontext()


def _require_within_limit(sides: Sequence[int], path: Path) -> None:
    if math.prod(sides) > _MOST_PIXELS:
        raise UserError(f"{path}: a frame is past the limit of {_MOST_PIXELS / 1e6:g} megapixels")


def _without_false_colour(frame: np.ndarray, modality: str) -> np.ndarray:
    """Grey that was saved as RGB goes back to one channel. Coloured depth stays as it is."""
    if frame.ndim == 2 or modality == "rgb":
        return frame
    red, green, blue = np.moveaxis(frame, 2, 0)
    tint = max((np.maximum(one, green) - np.minimum(one, green)).max() for one in (red, blue))
    tolerance = 8 if modality == "depth" else 0  # lossy codecs tint a little
    return green if tint <= tolerance else frame


def _read_image(path: Path, modality: str) -> np.ndarray:
    content = files.read_bytes(path)
    # Where this fails, `open_image` says what is wrong.
    unreadable = OSError, SyntaxError, ValueError, Image.DecompressionBombError
    with suppress(*unreadable), Image.open(io.BytesIO(content)) as image:
        _require_within_limit(image.size, path)
        if modality == "depth" and image.mode.startswith(("I", "F")):  # all 16 bits count
            return np.asarray(image)
    return np.asarray(open_image(path, content))


def _video_frames(
    source: Stream, modality: str, height: int | None, wanted: Collection[int] | None
) -> Iterator[np.ndarray]:
    """Decode in one pass, and convert only the wanted frames."""
    import av

    path, count = source.path, 0
    last = max(wanted) if wanted else None
    with opened(path) as stream:
        _require_within_limit((stream.height, stream.width), path)
        try:
            for index, frame in _numbered_frames(stream, source, wanted):
                count = index + 1
                if not wanted or index in wanted:
                    yield _converted(frame, modality, height, pixel_aspect(stream))
                if index == last:
                    return
        except av.FFmpegError as error:
            place = f" after frame {count}" if count else ""
            raise UserError(f"{path}: not a readable video{place} ({first_line(error)})") from None

        # An AVI that was cut short simply ends. Its header also counts frames that only repeat
        # the one before, which the last timestamp covers.
        if count and stream.container.format.name == "avi":
            reached = max(count, (frame.dts or 0) + 1)
            if reached < stream.frames - 2:
                raise UserError(f"{path}: cut short, after {count} of {stream.frames} frames")


def _numbered_frames(
    stream: Any, source: Stream, wanted: Collection[int] | None
) -> Iterator[tuple[int, Any]]:
    """Yield frames with their numbers: the `wanted` ones, and as few others as the file allows."""
    container, codec = stream.container, stream.codec_context
    first = min(wanted or [0])
    is_deep = first > _LEAST_TO_SEEK
    is_in_order = codec.name in ("mpeg4", "mjpeg") and not codec.has_b_frames  # as NTU's AVI
    if not (wanted and (is_deep or is_in_order)):
        return enumerate(container.decode(stream))

    # Frames can be skipped only if each packet holds one.
    times = video_times(source.path, source.content)
    if not first < len(times) == (source.whole_length or source.length):
        return enumerate(container.decode(stream))
    if not is_deep:
        return _from_key_frames(stream, wanted)

    unit = float(stream.time_base)
    container.seek(round(times[first - _LEAST_TO_SEEK // 2] / unit), stream=stream)
    frames = container.decode(stream)
    landed = next(frames, None)
    if landed is not None and landed.pts is not None and landed.key_frame:
        number = int(np.abs(times - landed.pts * unit).argmin())
        if number <= first:
            return enumerate(chain([landed], frames), number)
    return _from_the_start(source.path)


def _from_key_frames(stream: Any, wanted: Collection[int]) -> Iterator[tuple[int, Any]]:
    """Decode only the packets that lie between a key frame and a wanted frame."""
    pending: list[Any] = []
    for index, packet in enumerate(filter(_holds_frame, stream.container.demux(stream))):
        pending = [packet] if packet.is_keyframe else [*pending, packet]
        if index in wanted:
            for needed in pending:
                frames = needed.decode()
            yield from ((index, frame) for frame in frames)
            pending = []


def _holds_frame(packet: Any) -> bool:
    return bool(packet.size) and not packet.is_discard


def _from_the_start(path: Path) -> Iterator[tuple[int, Any]]:
    with opened(path) as stream:
        yield from enumerate(stream.container.decode(stream))


def _converted(frame: Any, modality: str, height: int | None, aspect: float) -> np.ndarray:
    """Return a video's frame as a player shows it, shrunk to `height`, with all of depth's bits."""
    width = frame.width * aspect
    upright_height = width if is_sideways(frame) else frame.height
    scale = min(1, height / upright_height) if height else 1
    is_deep = modality == "depth" and frame.format.name.startswith("gray")

    array = to_array(
        frame,
        width=max(1, round(width * scale)),
        height=round(frame.height * scale),
        format="gray16le" if is_deep else "rgb24",
        interpolation="AREA",
    )
    return as_shown(array, frame)
