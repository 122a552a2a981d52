"""Which clips are the same, by their files' content, and so which may be trained on and which scored."""

from __future__ import annotations

import dataclasses
import logging
from collections import Counter
from collections.abc import Sequence

from common.errors import UserError
from common.inspecting import inspect_all
from common.provenance import Provenance
from common.splits import Splitter

from . import catalog, streams
from .benchmarks import ntu_split
from .clip import Clip, Collection, Splits, Stream

log = logging.getLogger(__name__)


class ClipSplitter(Splitter[Clip]):
    """Two clips are the same if they share any stream. A folder of frames is one stream, so a blank frame is not."""

    def __init__(self, found: Collection) -> None:
        super().__init__(
            name=lambda clip: clip.name,
            files=lambda clip: [stream.path for stream in clip.streams.values()],
            group=lambda clip: clip.subject or clip.name,
            benchmark=bool(found.protocol),
        )

    def contents(self, items: Sequence[Clip]) -> list[list[str]]:
        return [list((clip.contents or {}).values()) for clip in with_contents(items)]

    def hold_out(self, items: Sequence[Clip], size: float) -> tuple[list[Clip], list[Clip]]:
        return super().hold_out(items, size) if size else (list(items), [])


def with_contents(clips: Sequence[Clip]) -> list[Clip]:
    """Return the clips with their `contents`. Every process must make the same call."""
    unread = [stream for clip in clips if clip.contents is None for stream in clip.streams.values()]
    results = iter(inspect_all(unread, streams.content_of, "actionmae content 1", _sources))

    def completed(clip: Clip) -> Clip:
        found = {modality: next(results) for modality in clip.streams}
        return dataclasses.replace(
            clip, contents={m: text for m, text in found.items() if isinstance(text, str)}
        )

    return [completed(clip) if clip.contents is None else clip for clip in clips]


def marked_splits(found: Collection, modalities: Sequence[str], excluded: set[str]) -> Splits:
    """Return unchecked clips by the split that the data gives them. Those without one are training clips."""
    clips = [
        clip for clip in found.clips if "skeleton" not in modalities or clip.name not in excluded
    ]
    if not clips:
        raise UserError(f"--missing_skeletons lists all {len(found.clips)} clip(s)")
    if len(clips) < len(found.clips):
        log.warning(
            f"left out {len(found.clips) - len(clips)} clip(s) that are listed in --missing_skeletons"
        )

    splits: Splits = {}
    for clip in with_contents(clips):
        splits.setdefault(clip.split or "train", []).append(clip)
    return splits


def assume_protocol_was_trained_on(model: Provenance, found: Collection, splits: Splits) -> None:
    """A model from the Hub lists no training clips, but under another of NTU's protocols its own tells them."""
    trained = model.facts.get("protocol", "")
    if (
        model.samples is not None
        or trained == found.protocol
        or not {trained, found.protocol} <= catalog.PROTOCOLS
    ):
        return
    log.warning(f"the model lists no training clips, so all that {trained} trains on count as seen")
    seen = [
        clip
        for clips in splits.values()
        for clip in clips
        if ntu_split(clip.name, trained) == "train"
    ]
    model.add_samples(ClipSplitter(found).all_contents(seen))


def describe(clips: Sequence[Clip]) -> str:
    counts = Counter(modality for clip in clips for modality in clip.streams)
    return f"{len(clips)} clips ({', '.join(f'{count} {modality}' for modality, count in counts.items())})"


def _sources(stream: Stream) -> Sequence[object]:
    try:
        return streams.files_of(stream)
    except (UserError, OSError):  # reading it says what is wrong
        return [stream.path, stream.ending]
