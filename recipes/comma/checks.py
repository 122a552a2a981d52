"""Finding unreadable videos before training. What passed is remembered until it changes."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.inspecting import inspect_all
from common.samples import check_all, usable
from common.video import opened

from . import clips
from .captions import WHOLE
from .library import Segment, Split, Splits, Video

log = logging.getLogger(__name__)

EVIDENCE = 200  # videos or samples that it takes to judge a fraction


def checked(split: Split, skip_bad: bool) -> Split:
    """Decode every video to its end, and check its boxes. A fault stops the run or is left out."""
    results = _inspect(split.videos, _decode_whole, "whole video 1")
    usable(results, skip_bad)
    sizes = {
        video: size
        for video, size in zip(split.videos, results, strict=True)
        if not isinstance(size, UserError)
    }
    split = split.only(list(sizes))

    by_name = {video.name: size for video, size in sizes.items()}
    segments = check_all(
        split.segments, lambda segment: boxed_inside(segment, by_name[segment.name]), skip_bad
    )
    return dataclasses.replace(split, segments=segments)


def within_videos(splits: Splits, skip_bad: bool) -> Splits:
    """Leave out the captions that start after their video's end. If most do, that is a fault."""
    videos = [video for split in splits.values() for video in split.videos]

    def length_of(video: Video) -> float:
        return clips.length(Path(video.path), 1)

    lengths = inspect_all(videos, length_of, "length 1", lambda video: [Path(video.path)])
    results = [
        video if isinstance(length, UserError) else _within(video, length)  # decoding reports it
        for video, length in zip(videos, lengths, strict=True)
    ]
    usable(results, skip_bad)

    trimmed = dict(zip(videos, results, strict=True))
    kept = {}
    for name, split in splits.items():
        sound = [video for video in map(trimmed.get, split.videos) if isinstance(video, Video)]
        if sound:
            kept[name] = split.only(sound)
    return kept


def _within(video: Video, length: float) -> Video | UserError:
    captions = video.captions()
    inside = [caption for caption in captions if caption.start < length]
    late = len(captions) - len(inside)
    source = video.caption_file or video.path
    problem = (
        f"{source}: {late} of its {len(captions)} captions start after the video's end "
        f"at {length:.1f} s"
    )

    if late > len(inside):
        return UserError(f"{problem}; times must be seconds from its first frame")
    if all(100 * length < caption.end < WHOLE for caption in inside):
        return UserError(f"{source}: its captions far outlast {length:.1f} s; are they in ms?")
    if not late:
        return video
    log.warning(f"{problem}, and are left out")
    return Video.of(video.name, Path(video.path), inside)


def boxed_inside(segment: Segment, size: Sequence[int]) -> Segment:
    if any(x1 >= size[0] or y1 >= size[1] for x1, y1, _, _ in segment.boxes):
        raise UserError(
            f"{segment.path}: a box of `{segment.caption.text}` lies outside its frames"
        )
    return segment


def require_mostly_readable(videos: Sequence[Video], fps: float, max_bad_share: float) -> None:
    """Open an even sample of the videos, to stop now if too many are bad."""
    sample = videos[:: math.ceil(len(videos) / EVIDENCE)]

    def open_header(video: Video) -> list[float]:
        return [clips.length(Path(video.path), fps), len(video.captions())]

    results = _inspect(sample, open_header, "header 1")
    problems = [str(result) for result in results if isinstance(result, UserError)]
    if problems:
        require_few(problems[0], len(problems), len(sample), "videos tried", max_bad_share)
        log.warning(
            f"{len(problems)} of {len(sample)} videos tried cannot be read, such as {problems[0]}"
        )


def require_few(example: str, bad: int, total: int, what: str, limit: float) -> None:
    """Stop if more than the fraction `limit` of `total` things are bad."""
    if bad > limit * total or bad == total:
        raise UserError(
            f"{example} ({bad} of {total} {what} cannot be read; --max_bad_share is {limit:g})"
        )


def counted(videos: Sequence[Video]) -> list[Video]:
    """Return the videos with their captions counted, without those with unreadable captions."""

    def count(video: Video) -> tuple[int, str]:
        video = video.counted()
        return video.clips, video.checksum

    results = inspect_all(videos, count, "captions 1", _caption_sources)
    updated: list[Video | UserError] = []
    for video, result in zip(videos, results, strict=True):
        if isinstance(result, UserError):
            updated.append(result)
        else:
            updated.append(video._replace(clips=result[0], checksum=result[1]))
    return usable(updated, skip_bad=True)


def _inspect(videos: Sequence[Video], inspect: Callable[[Video], Any], kind: str) -> list[Any]:
    return inspect_all(
        videos, inspect, kind, lambda video: [Path(video.path), *_caption_sources(video)]
    )


def _caption_sources(video: Video) -> list[Any]:
    return [video.listed or Path(video.caption_file), video.starts]


def _decode_whole(video: Video) -> tuple[int, int]:
    """Return a video's width and height."""
    path = Path(video.path)
    if path.suffix != ".bcf":
        with opened(path) as stream:
            for _ in stream.container.decode(stream):
                pass

    # A file that was cut short may decode without an error, and only lack its last frames.
    last = max(caption.end for caption in video.captions())
    end = min(last, clips.length(path, 1))
    return clips.read(path, max(0, end - 1), 1, 1, 8, "squash").size
