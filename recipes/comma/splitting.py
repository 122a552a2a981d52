"""Which videos train, validate and are scored. Videos are told apart by their content."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.errors import UserError, first_line
from common.inspecting import inspect_all
from common.provenance import Provenance
from common.samples import digest
from common.splits import Splitter

from .library import Split, Video

_EXCERPT = 65_536  # bytes


@dataclass
class VideoSplitter(Splitter[Video]):
    by_excerpt: bool = False  # HowTo100M's million videos cannot be read whole

    def contents(self, items: Sequence[Video]) -> list[list[str]]:
        return _excerpt_digests(items) if self.by_excerpt else super().contents(items)

    def _seen(self, items: Sequence[Video], model: Provenance) -> list[bool]:
        seen = super()._seen(items, model)
        if self.by_excerpt or not model.samples:
            return seen
        # The model may have met these videos in HowTo100M.
        return [
            was or model.has_seen(own)
            for was, own in zip(seen, _excerpt_digests(items), strict=True)
        ]


def splitter_for(*splits: Split) -> VideoSplitter:
    return VideoSplitter(
        name=lambda video: video.name,
        files=lambda video: [Path(video.path)],
        benchmark=all(split.layout != "own" for split in splits),
        by_excerpt=any(split.layout == "howto100m" for split in splits),
    )


def contents_of(split: Split) -> list[str]:
    """Return the digests of a split's videos, with those that only its segments name."""
    listed = {video.path for video in split.videos}
    others = [
        Video(segment.name, str(segment.path))
        for segment in split.segments
        if str(segment.path) not in listed
    ]
    return splitter_for(split).all_contents([*split.videos, *others])


def require_apart(splits: dict[str, Split], source: object) -> None:
    splitter_for(*splits.values()).require_apart(
        {name: split.videos for name, split in splits.items()}, source
    )


def outside_validation(train: Split, others: dict[str, Split], source: str) -> Split:
    """Return the split of --eval_data that scores training. An official one may overlap it."""
    if not others.keys() & {"val", "train"}:
        raise UserError(f"{source} has only a test split, which must not pick the best model")
    validation = others.get("val") or others["train"]

    splitter = splitter_for(train, validation)
    splitter.benchmark &= "val" in others
    splitter.require_apart(
        {"train": train.videos, "val": validation.videos}, f"--eval_data {source}"
    )
    return validation


def unseen(validation: Split, train: Split, model: Provenance) -> Split:
    """Return the validation split without the videos that the first weights were trained on."""
    if not model.samples:
        return validation

    # An official split keeps the videos that it shares with training, also in a resumed run.
    both = splitter_for(train, validation)
    trained = set(both.all_contents(train.videos))
    contents = both.contents(validation.videos)
    shared = [
        video
        for video, own in zip(validation.videos, contents, strict=True)
        if trained.intersection(own)
    ]
    return validation.only(splitter_for(validation).unseen(validation.videos, "val", model, shared))


def for_evaluation(
    splits: dict[str, Split], asked: str | None, val_size: float, model: Provenance, source: str
) -> tuple[str, Split]:
    """Return the name and the videos of what to score."""
    videos = {name: split.videos for name, split in splits.items()}
    chosen = splitter_for(*splits.values()).for_evaluation(videos, asked, val_size, model, source)

    # A split that the data lacks, such as "all" or a held-out "val", is part of "train".
    whole = splits.get(chosen.split, splits.get("train", Split()))
    return chosen.split, whole.only(chosen.items)


def _excerpt_digests(videos: Sequence[Video]) -> list[list[str]]:
    found = inspect_all(
        videos, _excerpt_digest, "video excerpt 1", lambda video: [Path(video.path)]
    )
    return [[] if isinstance(result, UserError) else [result] for result in found]


def _excerpt_digest(video: Video) -> str:
    """Return a digest of a file's size and of the bytes in its middle."""
    path = Path(video.path)
    try:
        size = path.stat().st_size if path.is_file() else 0
        if not size:
            raise UserError(f"{path}: missing or empty")
        with path.open("rb") as file:
            file.seek(max(0, (size - _EXCERPT) // 2))
            return digest([str(size), file.read(_EXCERPT)])
    except OSError as error:
        raise UserError(f"{path}: {first_line(error)}") from None
