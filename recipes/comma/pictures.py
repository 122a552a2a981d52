"""Drawing heat maps over frames."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from common.video import write_video

from . import clips, heat

# Each frame's number, its cells [h, w] and its size
HeatMaps = Iterable[tuple[int, Tensor, tuple[int, int]]]

_SIDES = 256, 1280  # the least and the most for a drawn frame's longer side
_SMALLEST_FILE = 4096  # bytes, on a disk


def frame_at(path: Path, time: float, fps: float) -> Image.Image:
    """Return the frame at `time`, or the video's first if it is over by then."""
    for start in (time, 0.0):
        with closing(clips.pictures(path, start, fps)) as frames:  # type: ignore[type-var]
            for frame in frames:
                return frame
    return Image.new("RGB", (64, 64))


def overlay(frame: Image.Image, cells: Tensor, box: Sequence[float] | None = None) -> Image.Image:
    """Return a frame under the heat map of cells [h, w], with a ring at its peak and a box."""
    from matplotlib import colormaps

    zoom = float(np.clip(max(frame.size), *_SIDES)) / max(frame.size)
    size = max(1, round(frame.width * zoom)), max(1, round(frame.height * zoom))

    values = heat.enlarge(cells, size).numpy()
    values = np.nan_to_num((values - values.min()) / max(float(np.ptp(values)), 1e-12))
    colours = Image.fromarray(colormaps["turbo"](0.3 + 0.65 * values, bytes=True)[..., :3])
    opacity = Image.fromarray((150 * values).astype(np.uint8))
    result = Image.composite(colours, frame.resize(size), opacity)

    canvas = ImageDraw.Draw(result)
    line = max(2, max(size) // 200)
    peak = [(at + 0.5) * zoom for at in heat.peak(cells, frame.size)]
    canvas.circle(peak, 3 * line, outline="white", width=line)
    if box is not None:
        x1, y1, x2, y2 = (value * zoom for value in box)
        corners = [min(x1, x2), min(y1, y2), max(x1, x2) + zoom, max(y1, y2) + zoom]
        canvas.rectangle(corners, outline="lime", width=line)
    return result


def write_heat_video(
    target: Path, source: Path, heat_maps: Callable[[], HeatMaps], fps: float, budget: int
) -> None:
    """Write a video's frames at `fps` under their heat maps, in about `budget` bytes."""
    budget = max(budget, _SMALLEST_FILE)
    rate = 8 * budget / max(clips.length(source, fps), 1 / fps)
    limits = {"maxrate": str(max(1000, round(0.6 * rate))), "bufsize": str(min(2 * budget, 10**8))}

    # The encoder needs some bits for each block, so a tight budget also takes smaller frames.
    for shrink in (1, 2, 4, 8):
        frames = (frame.reduce(shrink) for frame in _overlaid(source, heat_maps(), fps))
        write_video(target, frames, fps, **limits)
        if target.stat().st_size <= budget:
            return


def _overlaid(path: Path, heat_maps: HeatMaps, fps: float) -> Iterator[Image.Image]:
    with ExitStack() as decoders:
        following = None
        for number, cells, _ in heat_maps:
            if number != following:  # at the start, and after a stretch that cannot be decoded
                decoders.close()
                frames = decoders.enter_context(closing(clips.pictures(path, number / fps, fps)))  # type: ignore[type-var]
            following = number + 1
            frame = next(frames, None)
            if frame is not None:
                yield overlay(frame, cells)


def draw_sample(sample: dict[str, Any]) -> tuple[Image.Image, str]:
    """Return the first, middle and last frame of a dataset's sample, and its caption."""
    frames = sample["video"][[0, len(sample["video"]) // 2, -1]].numpy()
    return side_by_side([Image.fromarray(frame) for frame in frames]), sample["text"]


def in_pairs(frames: Sequence[tuple[str, Image.Image]]) -> Image.Image:
    """Return labelled frames of one video in rows of two."""
    width, height = ImageOps.contain(frames[0][1], (256, 256)).size
    columns = min(2, len(frames))
    rows = (len(frames) + 1) // 2
    sheet = Image.new("RGB", ((width + 4) * columns - 4, (height + 4) * rows - 4), "white")

    for number, (label, frame) in enumerate(frames):
        cell = frame.resize((width, height))
        outline: dict[str, Any] = {"stroke_width": 2, "stroke_fill": "black"}
        ImageDraw.Draw(cell).text((4, 2), label, "white", font_size=9 * columns, **outline)
        sheet.paste(cell, ((width + 4) * (number % 2), (height + 4) * (number // 2)))
    return sheet


def side_by_side(frames: Sequence[Image.Image]) -> Image.Image:
    sheet = Image.new("RGB", (196 * len(frames) - 4, 192), "white")
    for number, frame in enumerate(frames):
        sheet.paste(ImageOps.pad(frame, (192, 192)), (196 * number, 0))
    return sheet
