"""Scoring a split over all of a run's processes."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from common.errors import UserError
from common.results import Evaluation
from common.run import Run
from common.samples import digest

from . import pointing, retrieval
from .data import require_few
from .library import Split
from .model import NarrationConfig, NarrationModel

log = logging.getLogger(__name__)


class Benchmark:
    """The pointing game on a split's boxed segments, if it has any, and retrieval among its clips."""

    def __init__(self, options: Any, config: NarrationConfig, split: Split, name: str) -> None:
        if options.scores == "pointing" and not split.segments:
            raise UserError(f"--scores pointing needs boxes, and the {name} split has none")
        self.options, self.name = options, name
        self.segments = [] if options.scores == "retrieval" else split.segments
        self.queries = retrieval.Queries([] if options.scores == "pointing" else split.videos, options.eval_clips)
        self.pointing_set = pointing.Segments(self.segments, config, options.pointing_protocol == "released")
        self.retrieval_set = retrieval.Windows(self.queries.stretches, config, options.eval_windows)
        self._leave_out(self.queries.problems, len(split.videos), "caption files")
        paths = [segment.path for segment in self.segments] + [stretch.path for stretch in self.queries.stretches]
        missing = [f"{path}: no such file" for path in paths if not path.is_file()]
        if missing:  # now, and not after the first epoch
            require_few(missing[0], len(missing), len(paths), f"{name} clips", options.max_bad_share)
        self.fingerprint = digest([*self.queries.sentences, *(f"{s.caption} {s.boxes}" for s in self.segments)])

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
        return first

    def _point(self, run: Run, model: NarrationModel) -> Evaluation:
        samples = (sample for batch in run.batches(self.pointing_set, list) for sample in batch)
        played = self._usable(run.gather([pointing.play(model, self.segments, s) for s in samples]), "segments")
        metrics, baseline = pointing.score(self.segments, played)
        rows = [pointing.describe(self.segments[row["index"]], row) for row in played]
        drawn = []
        for section, number in _shown(run, "Pointing", [-row["accuracy"] for row in rows]):
            drawn.append(pointing.picture(section, self.segments[played[number]["index"]], played[number]))
            if self.options.mode == "eval":
                rows[number]["picture"] = run.save_picture(number, rows[number]["video"], drawn[-1].image)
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
            protocol=protocol,
        )

    def _retrieve(self, run: Run, model: NarrationModel) -> Evaluation:
        from . import metrics  # `evaluate` takes seconds to import

        sentences = model.read(self.queries.sentences)
        samples = [
            s for batch in run.batches(self.retrieval_set, list) for s in retrieval.compare(model, sentences, batch)
        ]
        compared = self._usable(run.gather(samples), "clips")
        rows = retrieval.rank(self.queries, compared)
        ranks = [row["rank"] for row in rows]
        drawn = [
            retrieval.picture(section, self.queries, rows[n], model.config.fps)
            for section, n in _shown(run, "Retrieval", ranks)
        ]
        protocol = (
            f"retrieval among {len(compared)} clips of {self.options.eval_windows} window(s), ties counted against"
        )
        return Evaluation(
            samples=len(rows),
            metrics=metrics.retrieval(np.array(ranks)),
            main="recall_at_1",
            higher_is_better=True,
            baseline=metrics.chance(len(compared)),
            baseline_name="chance",
            split=self.name,
            predictions=[retrieval.describe(self.queries, row) for row in rows],
            pictures=drawn,
            protocol=protocol,
        )

    def _usable(self, samples: list[dict[str, Any]], what: str) -> list[dict[str, Any]]:
        self._leave_out([sample["problem"] for sample in samples if "problem" in sample], len(samples), what)
        return [sample for sample in samples if "problem" not in sample]

    def _leave_out(self, problems: Sequence[str], total: int, what: str) -> None:
        if problems:
            require_few(problems[0], len(problems), total, f"{self.name} {what}", self.options.max_bad_share)
            for problem in dict.fromkeys(problems):
                log.warning(f"skipped {problem}")
            log.warning(f"skipped {len(problems)} of {total} {self.name} {what}")


def _shown(run: Run, title: str, badness: Sequence[float]) -> list[tuple[str, int]]:
    """Return the report's section and the row for each picture."""
    rows = range(len(badness) if run.is_main else 0)
    worst = sorted(rows, key=lambda number: -badness[number])
    return [(f"{title}: samples", n) for n in rows[:6]] + [(f"{title}: worst", n) for n in worst[:6]]
