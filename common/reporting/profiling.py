"""`--profile`: a PyTorch profiler trace of a few steps or batches."""

from __future__ import annotations

import logging
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from .. import files

log = logging.getLogger(__name__)

_SKIPPED, _TRACED = 2, 3  # the first rounds compile, tune kernels and fill the loader's queue


class Profiler:
    """Traces one stretch of a launch into `folder`. Without a folder it does nothing."""

    def __init__(self, folder: Path | None, process: int, device: torch.device) -> None:
        self._folder, self._process, self._cuda = folder, process, device.type == "cuda"
        self._trace: profile | None = None
        self._rounds = self._traced = 0

    def next_round(self, remaining: int) -> None:
        """Call this before each step or batch, with the number that remain, this one included."""
        if self._traced == _TRACED:
            self.finish()
        if self._folder is None:
            return
        if self._trace is None and (self._rounds >= _SKIPPED or remaining == 1):
            activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._cuda else [])]
            self._trace = profile(activities=activities, record_shapes=True, acc_events=True)
            self._trace.start()
        self._rounds += 1
        self._traced += self._trace is not None

    def finish(self) -> None:
        """Write what has been traced, if anything, and trace no more."""
        folder, trace = self._folder, self._trace
        if folder is None or trace is None:
            return
        self._folder = self._trace = None
        trace.stop()
        with files.atomic(folder / f"trace_{self._process}.json") as draft:
            trace.export_chrome_trace(str(draft))
        order = "self_device_time_total" if self._cuda else "self_cpu_time_total"
        files.write_text(
            folder / f"operators_{self._process}.txt",
            trace.key_averages().table(order, row_limit=40),
        )
        log.info(f"profile of {self._traced} step(s) or batch(es): {folder}")
