"""Keeping recordings apart by content, although they may share a few black or static frames."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from common.errors import UserError
from common.provenance import Provenance
from common.samples import hold_out, refuse
from common.splits import Chosen, Splitter, note_names, overlap_is_allowed

from .frame import Frame

log = logging.getLogger(__name__)

Key = TypeVar("Key", bound=Hashable)
_FEW, _FEW_SHARE = 3, 0.05  # of a sequence's different images; sharing more makes it a copy


class FrameSplitter(Splitter[Frame]):
    """The unit is the sequence. The few frames that two sequences share are left out of scores."""

    def __init__(self, frames: Sequence[Frame] = ()) -> None:
        official = any(frame.protocol != "plain" and not frame.unlisted for frame in frames)
        super().__init__(lambda frame: frame.name, _views, benchmark=official)

    def require_apart(self, splits: Mapping[str, Sequence[Frame]], source: object) -> None:
        note_names(splits)
        if self.benchmark or overlap_is_allowed() or len(splits) < 2:
            return super().require_apart(splits, source)

        sequences: dict[tuple[str, str], list[list[str]]] = defaultdict(list)
        for split, frames in splits.items():
            for frame, contents in zip(frames, self.contents(frames), strict=True):
                sequences[split, frame.sequence].append(contents)
        for (split, sequence), (other, twin), shared in _copies(sequences):
            if split != other:
                overlap = (
                    f"{sequence} in {split} has the same content as {twin} in {other}, "
                    f"in {shared} image(s)"
                )
                refuse(UserError(f"{source}: {overlap}. Keep each recording in one split"))

    def hold_out(self, items: Sequence[Frame], size: float) -> tuple[list[Frame], list[Frame]]:
        """Hold out as `hold_out_sequences` does, with a sequence and its copies on one side."""
        if overlap_is_allowed():
            return hold_out_sequences(items, size)

        sequences: dict[str, list[list[str]]] = defaultdict(list)
        for frame, contents in zip(items, self.contents(items), strict=True):
            sequences[frame.sequence].append(contents)

        groups = {sequence: {sequence} for sequence in sequences}
        for sequence, twin, _ in _copies(sequences):
            if groups[sequence] is not groups[twin]:
                joined = groups[sequence] | groups[twin]
                groups |= dict.fromkeys(joined, joined)
        return hold_out_sequences(
            items, size, {sequence: min(group) for sequence, group in groups.items()}
        )

    def unseen(
        self, items: Sequence[Frame], split: str, model: Provenance, training: Sequence[Frame] = ()
    ) -> list[Frame]:
        if split == "test":  # no official split lists one file for training and for the test
            tested = {frame.image for frame in items}
            training = [frame for frame in training if tested.isdisjoint(_views(frame))]
        return super().unseen(items, split, model, training)

    def for_evaluation(
        self,
        splits: Mapping[str, Sequence[Frame]],
        asked: str | None,
        val_size: float,
        model: Provenance,
        source: str,
    ) -> Chosen[Frame]:
        chosen = super().for_evaluation(splits, asked, val_size, model, source)
        if asked is None and list(splits) == ["train"] and model.samples:
            trained = {views[0] for views in self.contents(chosen.training) if views}
            # A black frame does not make this the training data.
            if len(trained) <= min(_FEW, len(chosen.items) // 2):
                return Chosen("all", chosen.items, [])
        return chosen

    def without_twins(self, validation: Sequence[Frame], training: Sequence[Frame]) -> list[Frame]:
        """Return the validation frames of which `training` has no copy."""
        trained = set(self.all_contents(training))
        contents = self.contents(validation)
        kept = [
            frame
            for frame, own in zip(validation, contents, strict=True)
            if trained.isdisjoint(own)
        ]
        if validation and not kept:
            raise UserError(
                f"{validation[0].where}: every validation frame has the same content "
                "as a training frame"
            )

        twins = len(validation) - len(kept)
        if twins:
            log.warning(
                f"left out {twins} of {len(validation)} val frames, "
                "of which training has identical copies"
            )
        return kept


def hold_out_sequences(
    frames: Sequence[Frame], size: float, groups: Mapping[str, str] | None = None
) -> tuple[list[Frame], list[Frame]]:
    """Hold out whole sequences, or the end of the only one: neighbouring frames are too alike."""
    groups = groups or {frame.sequence: frame.sequence for frame in frames}
    if len(set(groups.values())) > 1:
        return hold_out(frames, size, lambda frame: groups[frame.sequence])

    if len(groups) > 1:
        longest = Counter(frame.sequence for frame in frames).most_common(1)[0][0]
        log.warning(
            f"left out {len(groups) - 1} sequence(s) that repeat {longest}, whose end is held out"
        )
        frames = [frame for frame in frames if frame.sequence == longest]
    count = max(2, round(size * len(frames) if size < 1 else size))
    if count >= len(frames):
        raise UserError(
            f"--val_size {size:g} leaves none of the {len(frames)} frame(s) for training"
        )
    return list(frames[:-count]), list(frames[-count:])


def _views(frame: Frame) -> list[Path]:
    return [frame.image, frame.other] if frame.other else [frame.image]


def _copies(sequences: Mapping[Key, list[list[str]]]) -> Iterator[tuple[Key, Key, int]]:
    """Yield a sequence, another that has much of it, and the number of images that they share.

    `sequences` holds the digests of each frame's views.
    """
    holders: dict[str, list[Key]] = defaultdict(list)
    for key, frames in sequences.items():
        for content in {content for views in frames for content in views}:
            holders[content].append(key)

    for key, frames in sequences.items():
        pictures = dict.fromkeys(views[0] for views in frames if views)
        few = max(min(_FEW, len(pictures) // 2), _FEW_SHARE * len(pictures))
        shared = [content for content in pictures if len(holders[content]) > 1]
        if len(shared) > few:
            counts = Counter(
                other for content in shared for other in holders[content] if other != key
            )
            yield from ((key, other, count) for other, count in counts.items() if count > few)
