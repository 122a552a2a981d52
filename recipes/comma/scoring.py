"""A split's evaluation sets, and the scores and pictures that come of a model's rows on them."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from common.errors import UserError
from common.results import Evaluation, Picture, example_pictures
from common.run import Run
from common.samples import digest

from . import clips, packing, pointing, retrieval
from .checks import require_few
from .contract import Grounder, WindowFormat
from .data import readable_batches
from .library import Segment, Split
from .splitting import contents_of

log = logging.getLogger(__name__)

Row = dict[str, Any]


class Evaluator:
    """The pointing game on a split's boxed segments, if it has any, and retrieval among its clips.

    The defaults are the published protocols': the central square, words as written, and dead
    videos left out. `out`, below, is a finished pass of `run.predictions`.
    """

    def __init__(
        self,
        options: Any,
        config: WindowFormat,
        split: Split,
        name: str,
        crop: clips.Crop = "square",
        any_case: bool = False,
        tolerant: bool = True,
    ) -> None:
        if options.scores == "pointing" and not split.segments:
            raise UserError(f"--scores pointing needs boxes, and the {name} split has none")
        self.options = options
        self.name = name
        self.any_case = any_case
        self.tolerant = tolerant

        self.segments = [] if options.scores == "retrieval" else split.segments
        videos = [] if options.scores == "pointing" else split.videos
        self.queries = retrieval.Queries(videos, options.eval_clips)
        self._leave_out(self.queries.problems, len(split.videos), "caption files")
        if tolerant:
            self._require_most_files()

        self.fingerprint = self._fingerprint()
        contents = contents_of(split)
        released = options.pointing_protocol == "released"
        self.pointing_set = pointing.Segments(
            self.segments, config, released, self.fingerprint + digest(contents)
        )
        self.retrieval_set = retrieval.Windows(
            self.queries.stretches, config, options.eval_windows, crop, self.fingerprint, contents
        )

    def pointing_scores(self, run: Run, out: Any) -> Evaluation:
        self._leave_out(_problems(out), len(self.pointing_set), "segments")
        parts = (row for row in out.rows() if "problem" not in row)
        played = pointing.join(self.segments, parts)
        total = len(self.segments)
        if not played:
            raise UserError(f"none of the {total} {self.name} segment(s) can be read whole")

        metrics, baseline = pointing.score(self.segments, played)
        segments = [self.segments[row["segment"]] for row in played]
        rows = list(map(pointing.describe, segments, played))
        pictures = _pointing_pictures(run, segments, played, rows) if run.is_main else []

        protocol = f"{self.options.pointing_protocol} pointing game"
        return Evaluation(
            samples=len(rows),
            metrics=metrics,
            main="pointing_accuracy",
            higher_is_better=True,
            baseline=baseline,
            baseline_name="the frame's centre",
            split=self.name,
            predictions=rows,
            pictures=pictures,
            protocol=protocol + _without(len(rows), total, "segments"),
        )

    def retrieval_scores(self, run: Run, out: Any) -> Evaluation:
        from . import metrics  # `evaluate` takes seconds to import

        windows = self.retrieval_set
        self._leave_out(_problems(out), len(windows), "clips")

        def compared() -> Iterator[tuple[int, np.ndarray]]:
            for clip, row in out.items():
                if "scores" in row:
                    yield clip, packing.unpack(row["scores"]).numpy()

        rows = retrieval.rank(self.queries, compared)
        ranks = [row["rank"] for row in rows]
        rivals = len({row["own"] for row in rows})
        if rivals == 1:
            log.warning(
                f"the {self.name} split has one clip, which any model ranks first; "
                "retrieval needs more"
            )

        def draw(number: int) -> tuple[str, str, Image.Image]:
            return retrieval.picture(self.queries, rows[number], windows.config.fps)

        clips_ahead = {number: rank - 1 for number, rank in enumerate(ranks)}
        pictures = example_pictures(clips_ahead, draw) if run.is_main else []

        view = "whole frames" if windows.crop == "squash" else "central squares"
        protocol = (
            f"retrieval among {rivals} clips of {windows.count} window(s) of {view}, "
            "ties counted against"
        )
        return Evaluation(
            samples=len(rows),
            metrics=metrics.retrieval(np.array(ranks)),
            main="recall_at_1",
            higher_is_better=True,
            baseline=metrics.chance(rivals),
            baseline_name="chance",
            split=self.name,
            predictions=[retrieval.describe(self.queries, row) for row in rows],
            pictures=_titled("Retrieval", pictures),
            protocol=protocol + _without(rivals, len(windows), "clips"),
        )

    def combine(self, model: Grounder, results: Sequence[Evaluation]) -> Evaluation:
        """Return one evaluation, with the first one's main metric and each row's dropped words."""
        first, *others = results
        for other in others:
            first.metrics |= other.metrics
            first.baseline |= other.baseline
            first.predictions += other.predictions
            first.pictures += other.pictures
            first.protocol += f"; {other.protocol}"

        sentences = dict.fromkeys(row["text"] for row in first.predictions)
        dropped = {text: model.dropped_words(text, self.any_case) for text in sentences}
        for row in first.predictions:
            row["dropped_words"] = dropped[row["text"]]

        losing = [words for words in dropped.values() if words]
        if losing:
            log.warning(
                f"{len(losing)} of {len(dropped)} {self.name} sentences have words that are "
                f"unknown to the model or past --max_words, such as `{losing[0][0]}`"
            )
        return first

    def _fingerprint(self) -> str:
        """Return a digest of the labels, which is all that older runs stored, and one of times."""
        labels = list(self.queries.sentences)
        labels += [f"{segment.caption} {segment.boxes}" for segment in self.segments]
        times = [f"{clip.name} {clip.start} {clip.end}" for clip in self.queries.stretches]
        times += [f"{segment.name} {segment.times}" for segment in self.segments]
        return digest(labels) + digest(times)

    def _require_most_files(self) -> None:
        """Stop now, and not after the first epoch, if too many videos are missing."""
        paths = [segment.path for segment in self.segments]
        paths += [stretch.path for stretch in self.queries.stretches]
        missing = [f"{path}: no such file" for path in paths if not path.is_file()]
        if missing:
            limit = self.options.max_bad_share
            require_few(missing[0], len(missing), len(paths), f"{self.name} clips", limit)

    def _leave_out(self, problems: Sequence[str], total: int, what: str) -> None:
        if not problems:
            return
        what = f"{self.name} {what}"
        require_few(problems[0], len(problems), total, what, self.options.max_bad_share)
        for problem in dict.fromkeys(problems):
            log.warning(f"skipped {problem}")
        log.warning(f"skipped {len(problems)} of {total} {what}")


class Benchmark(Evaluator):
    """What copies of the first release's script call, as they have no loop of evaluation."""

    def score(self, run: Run) -> Evaluation:
        results = []
        with run.evaluating() as model:
            if self.segments:
                out = run.predictions(self.pointing_set, list)
                for samples in readable_batches(out, self.tolerant):
                    for index, sample in samples.items():
                        segment = self.segments[sample["segment"]]
                        out.add(index, pointing.play(model, segment, sample, self.any_case))
                results.append(self.pointing_scores(run, out))

            if self.queries.sentences:
                sentences = model.read(self.queries.sentences, self.any_case)
                out = run.predictions(self.retrieval_set, list)
                for samples in readable_batches(out, self.tolerant):
                    for index, row in retrieval.compare(model, sentences, samples):
                        out.add(index, row)
                results.append(self.retrieval_scores(run, out))

            return self.combine(model, results)


def _pointing_pictures(
    run: Run, segments: Sequence[Segment], played: Sequence[Row], rows: Sequence[Row]
) -> list[Picture]:
    """Return the report's pictures. Outside training they are saved too, and named in `rows`."""
    images: dict[int, Image.Image] = {}

    def draw(number: int) -> tuple[str, str, Image.Image]:
        segment = segments[number]
        images[number] = pointing.picture(segment, played[number])
        return segment.name, segment.caption.text, images[number]

    misses = {number: 1 - row["accuracy"] for number, row in enumerate(rows)}
    pictures = example_pictures(misses, draw)

    if run.draws:
        # Together, a video's pictures take no more room than the video.
        per_video = Counter(segments[number].path for number in images)
        for number, image in images.items():
            segment = segments[number]
            budget = segment.path.stat().st_size // per_video[segment.path]
            rows[number]["picture"] = run.save_picture(number, segment.name, image, budget)
    return _titled("Pointing", pictures)


def _titled(title: str, pictures: list[Picture]) -> list[Picture]:
    for picture in pictures:
        picture.section = f"{title}: {picture.section.lower()}"
    return pictures


def _problems(out: Any) -> list[str]:
    return [row["problem"] for row in out.rows() if "problem" in row]


def _without(scored: int, total: int, what: str) -> str:
    """Return what a protocol must add, so that the count stands beside the score."""
    if scored == total:
        return ""
    return f", without {total - scored} of {total} {what} that cannot be read"
