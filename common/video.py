"""Reading video files."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from .errors import UserError, first_line

VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".webm", ".wmv"})


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def read_frames(path: Path) -> Iterator[Image.Image]:
    """Yield every frame in order, upright and in RGB."""
    import av

    if not path.is_file():
        raise UserError(f"{path}: no such file")
    count = 0
    try:
        with av.open(str(path.resolve())) as container:
            for stream in container.streams.video[:1]:
                for frame in container.decode(stream):
                    count += 1
                    # Phones store their pictures sideways, with the angle beside them.
                    yield frame.to_image().rotate(frame.rotation, expand=True)
    except av.FFmpegError as error:
        place = f" after frame {count}" if count else ""
        raise UserError(f"{path}: not a readable video{place} ({first_line(error)})") from None
    if not count:
        raise UserError(f"{path}: holds no video frames")
