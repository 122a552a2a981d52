"""Scoring a split over all of a run's processes."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from common.errors import UserError
from common.results import Evaluation
from common.run import Run
from common.samples import digest

from . import clips, packing, pointing, retrieval
from .checks import require_few
from .library import Split
from .model import NarrationConfig, NarrationModel
from .splitting import contents_of

log = logging.getLogger(__name__)


class Benchmark:
    """The pointing game on a split's boxed segments, if it has any, and retrieval among its clips.

    The defaults are the published protocols': the central square, words as written, and dead videos left out.
    """

    def __init__(
        self,
        options: Any,
        config: NarrationConfig,
        split: Split,
        name: str,
        crop: clips.Crop = "square",
        any_case: bool = False,
        tolerant: bool = True,
    ) -> None:
        if options.scores == "pointing" and not split.segments:
            raise UserError(f"--scores pointing needs boxes, and the {name} split has none")
        self.options, self.name, self.any_case, self.tolerant = options, name, any_case, tolerant
        self.segments = [] if options.scores == "retrieval" else split.segments
        self.queries = retrieval.Queries(
            [] if options.scores == "pointing" else split.videos, options.eval_clips
        )
        stretches = self.queries.stretches

        self._leave_out(self.queries.problems, len(split.videos), "caption files")
        paths = [segment.path for segment in self.segments] + [
            stretch.path for stretch in stretches
        ]
        missing = [f"{path}: no such file" for path in paths if not path.is_file()]
        if missing and tolerant:  # now, and not after the first epoch
            require_few(
                missing[0], len(missing), len(paths), f"{name} clips", options.max_bad_share
            )

        # A run of format 1 stored the first of these two digests.
        labels = [*self.queries.sentences, *(f"{s.caption} {s.boxes}" for s in self.segments)]
        times = [f"{s.name} {s.start} {s.end}" for s in stretches] + [
            f"{s.name} {s.times}" for s in self.segments
        ]
        self.fingerprint = digest(labels) + digest(times)

        contents, released = contents_of(split), options.pointing_protocol == "released"
        self.pointing_set = pointing.Segments(
            self.segments, config, released, self.fingerprint + digest(contents)
        )
        self.retrieval_set = retrieval.Windows(
            stretches, config, options.eval_windows, crop, self.fingerprint, contents
        )

    def score(self, run: Run) -> Evaluation:
        results = []
        with run.evaluating() as model:
            if self.segments:
                results.append(self._point(run, model))
            if self.queries.sentences:
                results.append(self._retrieve(run, model))
            first, *others = results
            for other in others:
                first.metrics |= other.metrics
                first.baseline |= other.baseline
                first.predictions += other.predictions
                first.pictures += other.pictures
                first.protocol += f"; {other.protocol}"
            self._name_dropped_words(model, first.predictions)
        return first

    def _point(self, run: Run, model: NarrationModel) -> Evaluation:
        out = run.predictions(self.pointing_set, list)
        for indices, batch in out.batches():
            for index, sample in self._readable(out, indices, batch).items():
                out.add(
                    index,
                    pointing.play(model, self.segments[sample["segment"]], sample, self.any_case),
                )
        self._leave_out(
            [row["problem"] for row in out.rows() if "problem" in row],
            len(self.pointing_set),
            "segments",
        )

        played = pointing.join(self.segments, (row for row in out.rows() if "problem" not in row))
        if not played:
            raise UserError(
                f"none of the {len(self.segments)} {self.name} segment(s) can be read whole"
            )
        metrics, baseline = pointing.score(self.segments, played)
        segments = [self.segments[row["segment"]] for row in played]
        rows = list(map(pointing.describe, segments, played))

        drawn, shown = [], _shown(run, "Pointing", [-row["accuracy"] for row in rows])
        pictures_of = Counter(segments[number].path for number in {number for _, number in shown})
        for section, number in shown:
            segment = segments[number]
            drawn.append(pointing.picture(section, segment, played[number]))
            if run.draws:
                budget = segment.path.stat().st_size // pictures_of[segment.path]
                rows[number]["picture"] = run.save_picture(
                    number, segment.name, drawn[-1].image, budget
                )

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
            pictures=drawn,
            protocol=protocol + _loss(len(rows), len(self.segments), "segments"),
        )

    def _retrieve(self, run: Run, model: NarrationModel) -> Evaluation:
        from . import metrics  # `evaluate` takes seconds to import

        sentences = model.read(self.queries.sentences, self.any_case)
        out = run.predictions(self.retrieval_set, list)
        for indices, batch in out.batches():
            samples = self._readable(out, indices, batch)
            for index, scores in zip(
                samples, retrieval.compare(model, sentences, [*samples.values()]), strict=True
            ):
                out.add(index, {"scores": packing.pack(scores)})
        self._leave_out(
            [row["problem"] for row in out.rows() if "problem" in row],
            len(self.retrieval_set),
            "clips",
        )

        def compared() -> Iterator[tuple[int, np.ndarray]]:
            return (
                (clip, packing.unpack(row["scores"]).numpy())
                for clip, row in out.items()
                if "scores" in row
            )

        rows = retrieval.rank(self.queries, compared)
        ranks, rivals = [row["rank"] for row in rows], len({row["own"] for row in rows})
        if rivals == 1:
            log.warning(
                f"the {self.name} split has one clip, which any model ranks first; retrieval needs more"
            )
        drawn = [
            retrieval.picture(section, self.queries, rows[n], model.config.fps)
            for section, n in _shown(run, "Retrieval", ranks)
        ]

        view = "whole frames" if self.retrieval_set.crop == "squash" else "central squares"
        protocol = (
            f"retrieval among {rivals} clips of {self.options.eval_windows} window(s) of {view}"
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
            pictures=drawn,
            protocol=f"{protocol}, ties counted against{_loss(rivals, len(self.retrieval_set), 'clips')}",
        )

    def _readable(
        self, out: Any, indices: list[int], batch: list[dict[str, Any]]
    ) -> dict[int, dict[str, Any]]:
        """Return a batch's good samples by index. The others get a row of their problem, or stop the run."""
        good = {}
        for index, sample in zip(indices, batch, strict=True):
            if "problem" not in sample:
                good[index] = sample
            elif self.tolerant:
                out.add(index, sample)
            else:
                out.skip(index, UserError(sample["problem"]))
        return good

    def _leave_out(self, problems: Sequence[str], total: int, what: str) -> None:
        if problems:
            require_few(
                problems[0], len(problems), total, f"{self.name} {what}", self.options.max_bad_share
            )
            for problem in dict.fromkeys(problems):
                log.warning(f"skipped {problem}")
            log.warning(f"skipped {len(problems)} of {total} {self.name} {what}")

    def _name_dropped_words(self, model: NarrationModel, rows: list[dict[str, Any]]) -> None:
        dropped = {
            text: model.dropped_words(text, self.any_case)
            for text in dict.fromkeys(r["text"] for r in rows)
        }
        for row in rows:
            row["dropped_words"] = dropped[row["text"]]
        if losing := [words for words in dropped.values() if words]:
            log.warning(
                f"{len(losing)} of {len(dropped)} {self.name} sentences have words that are unknown to the model "
                f"or past --max_words, such as `{losing[0][0]}`"
            )


def _loss(scored: int, total: int, what: str) -> str:
    """Return what a protocol must add, so that the count stands beside the score."""
    return (
        f", without {total - scored} of {total} {what} that cannot be read"
        if scored < total
        else ""
    )


def _shown(run: Run, title: str, badness: Sequence[float]) -> list[tuple[str, int]]:
    """Return the report's section and the row for each picture."""
    rows = range(len(badness) if run.is_main else 0)
    worst = sorted(rows, key=lambda number: -badness[number])
    return [(f"{title}: samples", n) for n in rows[:6]] + [
        (f"{title}: worst", n) for n in worst[:6]
    ]
