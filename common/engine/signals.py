"""Turn a request to stop into a flag that the loop reads between steps."""

from __future__ import annotations

import os
import signal
from types import FrameType
from typing import Any

from accelerate.utils import gather_object

from .launch import launcher_arguments

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


class Stopped(Exception):
    """All processes have agreed to save and leave."""


class StopRequest:
    def __init__(self) -> None:
        self.agreed = 0  # the signal that all processes know of
        self._signal = 0
        self._previous: dict[int, Any] = {}
        launched = "LOCAL_RANK" in os.environ or launcher_arguments() is not None
        self._launcher = os.getppid() if launched else None

    @property
    def listening(self) -> bool:
        return bool(self._previous)

    def listen(self) -> None:
        if self.listening:
            return
        for number in STOP_SIGNALS:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                self._previous[number] = signal.signal(number, self._note)

    def release(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        self._previous = {}

    def received(self) -> int:
        """Return the number of the signal that this process has had, or 0."""
        # Launchers die of SIGUSR1 without passing it on, so losing ours counts as a request too.
        orphaned = self._launcher is not None and os.getppid() != self._launcher
        return self._signal or (signal.SIGTERM if orphaned else 0)

    def agree(self) -> None:
        """Learn of any process's signal. Every process must call this."""
        self.agreed = self.agreed or max(gather_object([int(self.received())]))

    def raise_if_agreed(self) -> None:
        if self.agreed:
            raise Stopped

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._signal = number
