"""Batches for this process, in the sizes that the options and the hardware give."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

from ..errors import UserError
from .backends import Backend
from .launch import cores_per_process
from .loading import Collate, Request, Samples, evaluation_requests, load, training_requests


class Feeder:
    """It settles the options that depend on the hardware, and opens loaders as contexts."""

    def __init__(self, backend: Backend) -> None:
        self._options = options = backend.options
        self._device = backend.accelerator.device
        self._process = backend.accelerator.process_index
        self._processes = backend.accelerator.num_processes
        self._accumulation = options.gradient_accumulation_steps = backend.accumulation

        parts = self._processes * self._accumulation
        if options.mode == "train" and options.batch_size % parts:
            raise UserError(
                f"--batch_size {options.batch_size} is the global batch, and does not divide into "
                f"{self._processes} process(es) x {self._accumulation} accumulation step(s)"
            )
        self._micro_batch = max(1, options.batch_size // parts)

        if options.num_workers is None:
            on_gpu = self._device.type == "cuda"
            options.num_workers = min(8, cores_per_process()) if on_gpu else 0

    @property
    def _eval_batch(self) -> int:
        return self._options.eval_batch_size or self._micro_batch

    def training(self, samples: Samples, collate: Collate | None, steps: range) -> closing[Any]:
        """Load this process's micro-batches of some steps, counted from 0."""
        order = len(samples), self._options.batch_size, self._options.seed
        place = self._process, self._processes, self._accumulation
        return self.load(samples, collate, training_requests(*order, steps, *place))

    def evaluation(
        self, samples: Samples, collate: Collate | None, indices: Sequence[int]
    ) -> closing[Any]:
        """Load this process's share of some samples, in order."""
        requests = evaluation_requests(indices, self._eval_batch, self._process, self._processes)
        return self.load(samples, collate, requests)

    def rounds(self, samples: int) -> int:
        """Return the most batches that any process gets in an evaluation."""
        return math.ceil(math.ceil(samples / self._eval_batch) / self._processes)

    def load(
        self, samples: Samples, collate: Collate | None, requests: Iterable[Request]
    ) -> closing[Any]:
        workers = self._options.num_workers or 0
        return load(samples, requests, collate, self._options.seed, workers, self._device)
