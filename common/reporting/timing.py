"""Where a step's time and memory go."""

from __future__ import annotations

import resource
import sys
import time
from collections import defaultdict
from typing import Any

import torch


class Stopwatch:
    """Splits time into named phases. On a GPU the marks are events, so timing never waits."""

    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        self._laps: list[tuple[str, Any, Any]] = []
        self.restart()

    def restart(self) -> None:
        """Leave out the time since the last mark."""
        self._last = self._now()

    def mark(self, phase: str) -> None:
        """Book the time since the last mark to `phase`."""
        now = self._now()
        self._laps.append((phase, self._last, now))
        self._last = now

    def collect(self) -> dict[str, float]:
        """Return the seconds of each phase since the last call."""
        if self._cuda:
            self._last.synchronize()
        seconds: dict[str, float] = defaultdict(float)
        for phase, start, end in self._laps:
            seconds[phase] += start.elapsed_time(end) / 1000 if self._cuda else end - start
        self._laps = []
        return seconds

    def _now(self) -> Any:
        if not self._cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def peak_memory_gb(device: torch.device) -> float:
    """Return the most that this process has held: tensors on a GPU, else resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        * (1 if sys.platform == "darwin" else 1024)
        / 1e9
    )
