"""Which clips have the same content, and so which may be trained on and which scored."""

from __future__ import annotations

import dataclasses
import logging
from collections import Counter
from collections.abc import Sequence

from common.errors import UserError
from common.inspecting import inspect_all
from common.provenance import Provenance
from common.samples import digest
from common.splits import Splitter

from . import catalog, streams
from .benchmarks import ntu_split
from .clip import Clip, Collection, Splits, Stream

log = logging.getLogger(__name__)


class ClipSplitter(Splitter[Clip]):
    """Two clips are the same if they share a stream: a file or a whole folder, not one frame.

    Clips that are cut out of one file are the same only if their spans are.
    """

    def __init__(self, found: Collection) -> None:
        super().__init__(
            name=lambda clip: clip.name,
            files=lambda clip: [stream.path for stream in clip.streams.values()],
            group=lambda clip: clip.group,
            benchmark=bool(found.protocol) and found.is_official,
        )

    def contents(self, items: Sequence[Clip]) -> list[list[str]]:
        return [
            [of_span(content, clip) for content in (clip.contents or {}).values()]
            for clip in with_contents(items)
        ]

    def hold_out(self, items: Sequence[Clip], size: float) -> tuple[list[Clip], list[Clip]]:
        return super().hold_out(items, size) if size else (list(items), [])


def of_span(content: str, clip: Clip) -> str:
    """Return the digest of the part of a file that a clip covers."""
    return digest([content, f"{clip.span.start:g} {clip.span.end:g}"]) if clip.span else content


def with_contents(clips: Sequence[Clip]) -> list[Clip]:
    """Return the clips with their `contents`. Every process must make the same call."""
    unread = [stream for clip in clips if clip.contents is None for stream in clip.streams.values()]
    results = iter(inspect_all(unread, streams.content_of, "actionmae content 1", _sources))

    def completed(clip: Clip) -> Clip:
        found = {modality: next(results) for modality in clip.streams}
        readable = {modality: text for modality, text in found.items() if isinstance(text, str)}
        return dataclasses.replace(clip, contents=readable)

    return [completed(clip) if clip.contents is None else clip for clip in clips]


def marked_splits(found: Collection, modalities: Sequence[str], excluded: set[str]) -> Splits:
    """Return unchecked clips by the split that the data gives them, or else as training clips."""
    clips = found.clips
    if "skeleton" in modalities:
        clips = [clip for clip in clips if clip.name not in excluded]
    if not clips:
        raise UserError(f"--missing_skeletons lists all {len(found.clips)} clip(s)")
    left_out = len(found.clips) - len(clips)
    if left_out:
        log.warning(f"left out {left_out} clip(s) that are listed in --missing_skeletons")

    splits: Splits = {}
    for clip in with_contents(clips):
        splits.setdefault(clip.split or "train", []).append(clip)
    return splits


def assume_protocol_was_trained_on(model: Provenance, found: Collection, splits: Splits) -> None:
    """A model from the Hub lists no training clips, but on NTU its protocol tells them."""
    trained = model.facts.get("protocol", "")
    both_are_ntu = {trained, found.protocol} <= catalog.PROTOCOLS
    if model.samples is not None or not both_are_ntu or trained == found.protocol:
        return

    log.warning(f"the model lists no training clips, so all that {trained} trains on count as seen")
    everything = (clip for clips in splits.values() for clip in clips)
    seen = [clip for clip in everything if ntu_split(clip.name, trained) == "train"]
    model.add_samples(ClipSplitter(found).all_contents(seen))


def describe(clips: Sequence[Clip]) -> str:
    counts = Counter(modality for clip in clips for modality in clip.streams)
    each = ", ".join(f"{count} {modality}" for modality, count in counts.items())
    return f"{len(clips)} clips ({each})"


def _sources(stream: Stream) -> Sequence[object]:
    try:
        return streams.files_of(stream)
    except (UserError, OSError):  # reading it says what is wrong
        return [stream.path, stream.ending]
