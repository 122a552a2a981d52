"""Keeping a launch's warnings, so that what was skipped or guessed stands beside the score."""

from __future__ import annotations

import logging

from ..engine.progress import Progress
from ..errors import printable

_MOST, _MOST_OF_ONE_KIND = 200, 20


class Warnings(logging.Handler):
    """They are kept in `progress`, which checkpoints store."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.progress = Progress()
        self._counts: dict[tuple[str, int], int] = {}

    def emit(self, record: logging.LogRecord) -> None:
        message, kind = printable(record.getMessage()), (record.pathname, record.lineno)
        if message not in self.progress.warnings:
            # A thousand skipped files must not crowd out the line that counts them.
            self._counts[kind] = self._counts.get(kind, 0) + 1
            if self._counts[kind] <= _MOST_OF_ONE_KIND and len(self.progress.warnings) < _MOST:
                self.progress.warnings.append(message)

    def continue_in(self, progress: Progress) -> None:
        progress.warnings = list(dict.fromkeys([*progress.warnings, *self.progress.warnings]))
        self.progress = progress

    def all(self) -> list[str]:
        counted = [f"{count} {what}" for what, count in self.progress.counts.items()]
        if self.progress.skipped_steps:
            counted.append(
                f"{self.progress.skipped_steps} update(s) were skipped after an fp16 overflow"
            )
        more = []
        if max(self._counts.values(), default=0) > _MOST_OF_ONE_KIND:
            more = ["log.txt has more warnings"]
        return [*counted, *self.progress.warnings, *more]
