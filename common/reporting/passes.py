"""A pass over a dataset to evaluate or predict: it shows progress, stops cleanly and resumes."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from accelerate.utils import broadcast_object_list

from ..engine.feeding import Feeder
from ..engine.folder import OutputFolder
from ..engine.loading import Collate, Samples
from ..engine.signals import StopRequest
from ..monitor import Monitor
from ..samples import digest
from .outcome import Outcome, fingerprint_of
from .predictions import UNFINISHED, Predictions
from .profiling import Profiler

log = logging.getLogger(__name__)


@dataclass
class Passes:
    feeder: Feeder
    folder: OutputFolder
    monitor: Monitor
    outcome: Outcome
    profiler: Profiler
    stop: StopRequest
    journals: int = 0  # begun in this launch

    @property
    def _training(self) -> bool:
        return self.folder.options.mode == "train"

    def predictions(self, samples: Samples, collate: Collate | None, about: str) -> Predictions:
        skip_bad = self.folder.options.skip_bad_samples
        if self._training:
            return Predictions(samples, collate, self._batches, None, skip_bad)

        about += fingerprint_of(samples) or ""  # on every process, as they share the reading
        is_main = self.folder.accelerator.is_main_process
        subject = self.outcome.subject(samples, about) if is_main else None
        subject = broadcast_object_list([subject])[0]
        self._begin_result(subject)

        self.journals += 1
        journal = self.folder.ledger.claim(UNFINISHED) / digest([subject, str(self.journals)])
        self.stop.listen()
        return Predictions(samples, collate, self._batches, journal, skip_bad)

    def batches(self, samples: Samples, collate: Collate | None) -> Iterator[Any]:
        if not self._training:
            self._begin_result(None)
        return self._batches(samples, collate, range(len(samples)))

    def _begin_result(self, subject: str | None) -> None:
        self.folder.make_room(subject)
        self.monitor.open_log()
        self.folder.accelerator.wait_for_everyone()

    def _batches(
        self, samples: Samples, collate: Collate | None, indices: Sequence[int]
    ) -> Iterator[Any]:
        done = len(samples) - len(indices)
        if done:
            log.info(f"going on after the {done} of {len(samples)} samples that are done")

        rounds = self.feeder.rounds(len(indices))
        with self.feeder.evaluation(samples, collate, indices) as batches:
            for remaining in self.monitor.watch(rounds, len(samples), done):
                if not self._training:
                    self.profiler.next_round(remaining)
                if self.stop.listening:  # an evaluation can outlast a scheduler's notice
                    self.stop.agree()
                    self.stop.raise_if_agreed()
                yield from (batch for _, batch in islice(batches, 1))

        if not self._training:
            self.stop.release()  # the rows are on disk, so a signal may now end the process
            self.profiler.finish()
