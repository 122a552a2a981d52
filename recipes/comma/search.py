"""From each window's scores to a search's answer: the best clips, and the moments."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from common import files
from common.errors import UserError
from common.results import Picture
from common.run import Run
from common.spreadsheets import write_csv

from . import moments, pictures, retrieval
from .contract import Grounder
from .cuts import Cuts, VideoScores
from .moments import Moment

log = logging.getLogger(__name__)

Row = dict[str, Any]
Found = tuple[int, Moment]  # a video's place in `Cuts.videos`, and a moment in it

SHOWN = 6  # the report's pictures for each phrase
PHRASES_SHOWN = 10  # the phrases that get any
_FRAMES = 4  # in a moment's picture


@dataclass
class Search:
    """narration_grounding.py explains the settings."""

    model: Grounder
    cuts: Cuts
    phrases: Sequence[str]
    top: int
    min_score: float | None = None
    per_video: int | None = None
    # A window's frame, from a video's place and the window's number. By default it is decoded.
    frame: Callable[[int, int], Image.Image | None] | None = None

    def __post_init__(self) -> None:
        if self.min_score is None:
            self.min_score = self.model.min_score

    def present(self, run: Run, videos: Iterable[VideoScores]) -> tuple[list[Row], list[Picture]]:
        """Write the moments' files, and return the best clips' rows and the moments' pictures."""
        if not run.is_main:
            return [], []

        clip_rows, moment_rows, drawn = [], [], []
        flat: list[Row] = []
        for number, (clips, found) in enumerate(zip(*self._collect(videos), strict=True)):
            phrase = self.phrases[number]
            dropped = {"dropped_words": self.model.dropped_words(phrase)}
            for rank, (video, clip) in enumerate(clips, 1):
                hit = {"phrase": phrase, "rank": rank, "score": self._score(clip)}
                place = retrieval.place(self.cuts.window(video, clip.best))
                clip_rows.append(hit | place | dropped)

            described = [self._describe(*moment) for moment in found]
            best_score = self._score(clips[0][1])
            answer = {"phrase": phrase, "best_score": best_score, "moments": described}
            moment_rows.append(answer | dropped)
            flat += [{"phrase": phrase} | moment for moment in described]
            if number < PHRASES_SHOWN:
                drawn += self._show(brief(phrase), found, clips[0])

        files.write_rows(run.output_dir / "moments.jsonl", moment_rows)
        write_csv(run.output_dir / "moments.csv", lambda: flat, if_empty="phrase")
        log.info(f"moments: {run.output_dir / 'moments.jsonl'} and moments.csv")
        return clip_rows, drawn

    def _collect(
        self, videos: Iterable[VideoScores]
    ) -> tuple[list[list[Found]], list[list[Found]]]:
        """Return each phrase's best windows and its best moments, holding one video at a time."""
        clips: list[list[Found]] = [[] for _ in self.phrases]
        found: list[list[Found]] = [[] for _ in self.phrases]
        least = -np.inf if self.min_score is None else self.min_score

        for video, windows, all_logits in videos:
            all_hits = (self.model.confidence(all_logits) >= least).numpy()
            for number, logits in enumerate(all_logits.numpy().T):
                for row in np.argsort(-logits, kind="stable")[: self.top]:
                    window = int(windows[row])
                    clip = Moment(float(logits[row]), window, window, window)
                    clips[number].append((video, clip))
                clips[number] = _best(clips[number], self.top)

                own = [(video, m) for m in moments.find(windows, logits, all_hits[:, number])]
                found[number] = _best(found[number] + _best(own, self.per_video), self.top)
        return clips, found

    def _score(self, moment: Moment) -> float:
        return float(self.model.confidence(torch.tensor(moment.logit)))

    def _describe(self, video: int, moment: Moment) -> Row:
        first = self.cuts.window(video, moment.first)
        return {
            "video": first.name,
            "start": first.start,
            "end": self.cuts.window(video, moment.last).end,
            "score": self._score(moment),
            "time": self.cuts.window(video, moment.best).start,
        }

    def _show(self, title: str, found: Sequence[Found], nearest: Found) -> list[Picture]:
        """Log a phrase's first moments, and return their pictures."""
        if not found:
            row = self._describe(*nearest)
            caption = f"the best score is {row['score']:.3g}, under --min_score {self.min_score:g}"
            log.info(f"{title}: nothing matches; {caption}")
            section = f"Nothing matches: {title}"
            return [Picture(section, row["video"], caption, self._draw(*nearest))]

        drawn = []
        for rank, moment in enumerate(found[:SHOWN], 1):
            row = self._describe(*moment)
            caption = f"{row['start']:g} to {row['end']:g} s, score {row['score']:.3g}"
            log.info(f"{title}: {rank}. {row['video']}, {caption}")
            image = self._draw(*moment)
            caption = f"rank {rank}: {caption}"
            drawn.append(Picture(f"Moments: {title}", row["video"], caption, image))
        return drawn

    def _draw(self, video: int, moment: Moment) -> Image.Image:
        """Return frames from all over a moment. Its best one takes the place of the nearest."""
        numbers = np.linspace(moment.first, moment.last, _FRAMES).round().astype(int)
        numbers[np.abs(numbers - moment.best).argmin()] = moment.best

        frames = []
        for number in np.unique(numbers).tolist():
            window = self.cuts.window(video, number)
            if self.frame is not None:
                frame = self.frame(video, number)
            else:
                frame = _decoded(window, self.cuts.config.fps)
            if frame is not None:
                frames.append((f"{window.start:g} s", frame))
        return pictures.in_pairs(frames)


def brief(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:77]}..."


def _best(found: list[Found], count: int | None) -> list[Found]:
    """Of equal scores, the earlier one wins."""
    return sorted(found, key=lambda pair: -pair[1].logit)[:count]


def _decoded(window: retrieval.Stretch, fps: float) -> Image.Image | None:
    try:
        return pictures.frame_at(window.path, window.start, fps)
    except UserError:  # a moment may span a stretch that was skipped
        return None
