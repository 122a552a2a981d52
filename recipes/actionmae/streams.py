"""Decoding one modality of one clip: from a video, a folder of frames, or an array."""

from __future__ import annotations

import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from common import files
from common.errors import UserError, first_line
from common.images import is_image, open_image
from common.video import is_video, opened, to_array

from . import skeletons
from .clip import Stream
from .transforms import Geometry, in_colour, to_canvas

ARRAY_SUFFIXES = (".npy", ".mat")
_MAT_VARIABLES = {"depth": "d_depth", "skeleton": "d_skel"}  # UTD-MHAD's names


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key that puts frame 9 before frame 10."""
    return [(int(number or -1), text.lower()) for number, text in re.findall(r"(\d{1,18})|(\D+)", name)]


def files_of(stream: Stream) -> list[Path]:
    """Return a stream's one file, or its frames in order."""
    if not stream.path.is_dir():
        return [stream.path]
    found = files.visible(stream.path)
    if stream.ending:
        frames = [path for path in found if path.name.lower().endswith(stream.ending)]
    else:
        kinds = {path: re.sub(r"\d+", "#", path.name.lower()) for path in found if is_image(path)}
        counts, frames = Counter(kinds.values()).most_common(2), list(kinds)
        if len(counts) == 2 and counts[0][1] > 1:  # a numbered series, and a thumbnail or the like beside it
            if counts[1][1] > 1:
                raise UserError(f"{stream.path}: holds two series of frames, {counts[0][0]} and {counts[1][0]}")
            frames = [path for path in frames if kinds[path] == counts[0][0]]
    if not frames:
        raise UserError(f"{stream.path}: no frames in this folder")
    return sorted(frames, key=lambda path: natural(path.name))


def read_skeleton(stream: Stream) -> skeletons.Skeleton:
    if stream.ending:
        return skeletons.read_nw_ucla(files_of(stream))
    if stream.path.suffix.lower() in ARRAY_SUFFIXES:
        return skeletons.from_array(_read_array(stream.path, "skeleton"), stream.path)
    return skeletons.read_ntu(stream.path)


def read_canvases(stream: Stream, modality: str, where: Geometry, indices: np.ndarray | None = None) -> np.ndarray:
    """Return uint8 [T, canvas, canvas, 1 or 3] of every frame, or of those at the rising `indices`."""
    path, wanted = stream.path, None if indices is None else set(indices.tolist())
    if is_video(path):
        frames = _video_frames(path, modality, where.height, wanted)
    elif path.suffix.lower() in ARRAY_SUFFIXES:
        frames = (frame for index, frame in enumerate(_array_frames(path, modality)) if not wanted or index in wanted)
    else:
        frames = (_picture(file, modality) for i, file in enumerate(files_of(stream)) if not wanted or i in wanted)
    canvases = [to_canvas(_without_false_colour(frame, modality), modality, where) for frame in frames]
    if len(canvases) < len(wanted or [0]):
        raise UserError(f"{path}: {'has lost frames since the run began' if wanted else 'holds no frames'}")
    if len({canvas.shape for canvas in canvases}) > 1:
        canvases = [in_colour(canvas, modality) for canvas in canvases]
    return np.stack(canvases)[slice(None) if indices is None else np.unique(indices, return_inverse=True)[1]]


def _without_false_colour(frame: np.ndarray, modality: str) -> np.ndarray:
    """Grey that was saved as RGB goes back to one channel. Depth that is already coloured stays as it is."""
    if frame.ndim == 2 or modality == "rgb":
        return frame
    red, green, blue = np.moveaxis(frame, 2, 0).astype(np.int16)
    tint = max(np.abs(red - green).max(), np.abs(blue - green).max())
    return frame[..., 1] if tint <= (8 if modality == "depth" else 0) else frame  # lossy codecs tint a little


def _picture(path: Path, modality: str) -> np.ndarray:
    content = files.read_bytes(path)
    if modality == "depth":  # all 16 bits count
        try:
            with Image.open(io.BytesIO(content)) as image:
                if image.mode.startswith(("I", "F")):
                    return np.asarray(image)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            pass  # `open_image` says what is wrong
    return np.asarray(open_image(path, content))


def _video_frames(
    path: Path, modality: str, height: int | None, wanted: Collection[int] | None
) -> Iterator[np.ndarray]:
    """Decode in one pass, and convert only the wanted frames: shrunk by FFmpeg, and with depth at its full range."""
    import av

    count, last = 0, max(wanted) if wanted else None
    with opened(path) as stream:
        try:
            for count, frame in enumerate(stream.container.decode(stream), 1):
                if not wanted or count - 1 in wanted:
                    turns = round(frame.rotation / 90)  # phones store their pictures sideways
                    scale = min(1, height / (frame.width if turns % 2 else frame.height)) if height else 1
                    deep = modality == "depth" and frame.format.name.startswith("gray")
                    size = round(frame.width * scale), round(frame.height * scale)
                    wanted_form = {"width": size[0], "height": size[1], "format": "gray16le" if deep else "rgb24"}
                    yield np.rot90(to_array(frame, interpolation="AREA", **wanted_form), turns)
                if count - 1 == last:
                    return
        except av.FFmpegError as error:
            place = f" after frame {count}" if count else ""
            raise UserError(f"{path}: not a readable video{place} ({first_line(error)})") from None
        # An AVI that was cut short simply ends. Its header also counts frames that only repeat the last one.
        if count and stream.container.format.name == "avi" and max(count, (frame.dts or 0) + 1) < stream.frames - 2:
            raise UserError(f"{path}: cut short, after {count} of {stream.frames} frames")


def _array_frames(path: Path, modality: str) -> np.ndarray:
    frames = _read_array(path, modality)
    frames = frames[..., 0] if frames.ndim == 4 and frames.shape[3] == 1 else frames
    if not frames.size or not (frames.ndim == 3 or (frames.shape[3:] == (3,) and frames.dtype == np.uint8)):
        raise UserError(
            f"{path}: expected frames x height x width numbers, or the same x 3 in uint8, "
            f"but found {list(frames.shape)} of {frames.dtype}"
        )
    if modality != "depth" and frames.dtype != np.uint8:
        frames = np.nan_to_num(frames, posinf=0).clip(0)
        frames = np.rint(frames * (255 / (float(frames.max()) or 1))).astype(np.uint8)
    return frames


def _read_array(path: Path, modality: str) -> np.ndarray:
    """Return the numbers of a `.npy` or `.mat` file, frames first."""
    content = io.BytesIO(files.read_bytes(path))
    try:
        if path.suffix.lower() == ".npy":
            array = np.load(content, allow_pickle=False)
        else:
            from scipy.io import loadmat

            variables = {name: value for name, value in loadmat(content).items() if not name.startswith("__")}
            name = next(iter(variables)) if len(variables) == 1 else _MAT_VARIABLES.get(modality, modality)
            if name not in variables:
                raise ValueError(f"it has no variable `{name}`")
            array = np.moveaxis(np.atleast_3d(variables[name]), -1, 0)  # MATLAB drops the last axis of one frame
        if array.dtype.kind not in "iuf":
            raise ValueError(f"it holds {array.dtype}")
    except Exception as error:  # a file cut short fails in many ways
        raise UserError(f"{path}: not a readable array of numbers ({first_line(error)})") from None
    return np.asarray(array)
