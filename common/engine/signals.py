"""Turn a request to stop into a flag that the loop reads between steps."""

from __future__ import annotations

import os
import signal
from types import FrameType
from typing import Any

from .launch import launcher_arguments

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


class StopRequest:
    def __init__(self) -> None:
        self._signal = 0
        self._previous: dict[int, Any] = {}
        launched = "LOCAL_RANK" in os.environ or launcher_arguments() is not None
        self._launcher = os.getppid() if launched else None

    def listen(self) -> None:
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        heeded = [
            number for number in STOP_SIGNALS if not (number == signal.SIGHUP and under_nohup)
        ]
        self._previous = self._previous or {
            number: signal.signal(number, self._note) for number in heeded
        }

    def release(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        self._previous = {}

    def received(self) -> int:
        """Return the number of the signal that this process has had, or 0."""
        # Launchers die of SIGUSR1 without passing it on, so losing ours counts as a request too.
        orphaned = self._launcher is not None and os.getppid() != self._launcher
        return self._signal or (signal.SIGTERM if orphaned else 0)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._signal = number
