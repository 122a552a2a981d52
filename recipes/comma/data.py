"""Training samples: a clip and its candidate captions, with stand-ins for unreadable videos."""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from common.errors import UserError
from common.inspecting import content_digests
from common.samples import digest

from . import checks, clips, text
from .captions import Caption, candidates, span
from .features import FeatureCache
from .library import Library, Split, Video
from .methods.image_text import ImageTextConfig
from .model import NarrationConfig
from .splitting import splitter_for

log = logging.getLogger(__name__)

_ATTEMPTS = 100


def sentences(split: Split) -> Iterator[str]:
    """Yield the captions of the first 10,000 videos, which are enough for a vocabulary."""
    for video in split.videos[:10_000]:
        with suppress(UserError):  # training meets it again, and counts it
            yield from (caption.text for caption in video.captions())


def hold_out_videos(split: Split, size: float) -> tuple[Split, Split]:
    """Return the videos that train, and `size` of them for validation."""
    train, held = splitter_for(split).hold_out(split.videos, size)
    return split.only(train), split.only(held)


def playable(video: Video) -> Video:
    """Return a video with its captions counted, after decoding a frame at each of its ends."""
    path = Path(video.path)
    for start in (0, max(0, clips.length(path, 1) - 1)):
        clips.read(path, start, 1, 1, 8, "squash")
    return video.counted()


def library_of(
    videos: Sequence[Video], count_captions: bool, fps: float, max_bad_share: float
) -> Library:
    """Stop now if too many of the videos are bad, and count the captions if asked to."""
    checks.require_mostly_readable(videos, fps, max_bad_share)
    uncounted = count_captions and not all(video.clips for video in videos)
    return Library(checks.counted(videos) if uncounted else videos)


def unread_captions(library: Library) -> str:
    """Return a digest of the caption files that the library's own fingerprint does not cover."""
    paths = [Path(video.caption_file) for video in library if not (video.listed or video.checksum)]
    return digest(map(str, content_digests(paths)))


@dataclass(frozen=True)
class Sampling:
    """narration_grounding.py explains each entry."""

    epoch_of: str
    candidates: int
    min_time: float
    crop: clips.Crop
    random_crop: bool
    flip: bool

    @classmethod
    def of(cls, options: Any) -> Sampling:
        return cls(*(getattr(options, entry.name) for entry in fields(cls)))


@dataclass
class NarratedClips:
    """With a cache, nothing is decoded: a sample has the grid of its caption's middle window."""

    library: Library
    sampling: Sampling
    config: NarrationConfig | ImageTextConfig
    tokenizer: Any
    cache: FeatureCache | None = None
    replaces: bool = True  # whether another sample stands in for one that cannot be read
    any_case: bool = False  # see `Dictionary.find`
    contents: Sequence[str] = ()  # the videos' digests

    def __post_init__(self) -> None:
        self.fingerprint = self.library.fingerprint
        self.names = _Names(self)

    def __len__(self) -> int:
        return len(self.library) if self.sampling.epoch_of == "videos" else self.library.clips

    def __getitem__(self, index: int) -> dict[str, Any]:
        problem = ""
        for _ in range(_ATTEMPTS):
            try:
                return self._sample(index) | {"problem": problem}
            except UserError as error:
                if not self.replaces:
                    raise
                problem = problem or str(error)
                index = random.randrange(len(self))  # seeded by the sample
        raise UserError(
            f"{problem}; neither could {_ATTEMPTS - 1} others that were drawn in its place"
        )

    def locate(self, index: int) -> tuple[Video, int | None]:
        """Return a sample's video, and its clip's number unless that is drawn at random."""
        if self.sampling.epoch_of == "videos":
            return self.library[index], None
        return self.library.clip(index)

    def starts(self, path: Path, caption: Caption) -> range:
        """Return the whole seconds at which a caption's clip may begin."""
        if math.isinf(caption.end):
            caption = caption._replace(end=max(caption.start, clips.length(path, self.config.fps)))
        start, end = span(caption, self.sampling.min_time)
        return range(start, max(start, math.floor(end - self.config.seconds + 1e-9)) + 1)

    def _sample(self, index: int) -> dict[str, Any]:
        config, sampling = self.config, self.sampling
        video, clip = self.locate(index)
        path = Path(video.path)

        # The caption, and its neighbours that also count as matching
        captions = video.captions()
        if clip is None:
            clip = random.randrange(video.clips or len(captions))
        row = video.row(captions, clip)
        rows = candidates(captions, row, sampling.candidates)
        sentences = [captions[number].text for number in rows]
        tokens, mask = text.tokenise(
            self.tokenizer, sentences, config.max_words, config.lowercase, self.any_case
        )
        words = {"tokens": tokens, "mask": mask, "text": captions[row].text}

        starts = self.starts(path, captions[row])
        if self.cache is not None:
            return words | {"grid": self.cache.grid(path, middle(starts))}

        # The frames
        place = (0.5, 0.5)
        if sampling.random_crop:
            place = (random.random(), random.random())
        frames = clips.window(path, random.choice(starts), config, sampling.crop, place).frames
        if sampling.flip and random.random() < 0.5:
            frames = frames.flip(2)
        return words | {"video": frames}


def middle(starts: range) -> int:
    return starts[len(starts) // 2]


@dataclass
class CacheGaps:
    """For each clip of a training set, the frames that its cache lacks, or None."""

    clips: NarratedClips
    cache: FeatureCache

    def __len__(self) -> int:
        return self.clips.library.clips

    def __getitem__(self, index: int) -> tuple[Path, int, torch.Tensor] | None:
        video, clip = self.clips.library.clip(index)
        try:
            path, captions = Path(video.path), video.captions()
            start = middle(self.clips.starts(path, captions[video.row(captions, clip)]))
            if self.cache.has(path, start):
                return None
            return path, start, self.cache.frames(path, start)
        except UserError:
            if not self.clips.replaces:
                raise
            return None  # training meets it again, and counts it


@dataclass
class _Names:
    clips: NarratedClips

    def __getitem__(self, index: int) -> str:
        video, clip = self.clips.locate(index)
        return video.name if clip is None else f"{video.name} (caption {clip + 1})"


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Return `inputs`, the model's keyword arguments, and the `problems` of replaced samples."""
    kind = "video" if "video" in samples[0] else "grid"
    inputs = {name: torch.cat([sample[name] for sample in samples]) for name in ("tokens", "mask")}
    inputs[kind] = torch.stack([sample[kind] for sample in samples])
    return {
        "inputs": inputs,
        "problems": [sample["problem"] for sample in samples if sample["problem"]],
    }


def readable_batches(out: Any, tolerant: bool = False) -> Iterator[dict[int, dict[str, Any]]]:
    """Yield the good samples of each batch of `run.predictions`, by index.

    An unreadable one gets a row of its `problem` if `tolerant`. Otherwise it stops the run when
    the others are done, unless --skip_bad_samples is given.
    """
    for indices, batch in out.batches():
        good = {}
        for index, sample in zip(indices, batch, strict=True):
            if "problem" not in sample:
                good[index] = sample
            elif tolerant:
                out.add(index, sample)
            else:
                out.skip(index, UserError(sample["problem"]))
        if good:
            yield good


@dataclass
class Replacements:
    """The samples that were replaced since this launch began, over all processes."""

    limit: float
    samples: int = 0
    count: int = 0
    _named: set[str] = field(default_factory=set)

    def add(
        self,
        batches: Sequence[dict[str, Any]],
        batch_size: int,
        gather: Callable[[list[str]], list[str]],
    ) -> int:
        """Enter a step's batches, and return how many of their samples were replaced."""
        problems = gather([problem for batch in batches for problem in batch["problems"]])
        self.samples += batch_size * bool(batches)
        self.count += len(problems)
        for problem in problems:
            if problem not in self._named and len(self._named) < 1000:
                self._named.add(problem)
                log.warning(f"replaced {problem}")
        if problems and self.samples >= checks.EVIDENCE:
            checks.require_few(
                problems[0], self.count, self.samples, "training samples", self.limit
            )
        return len(problems)
