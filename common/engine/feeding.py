"""Batches for this process, in the sizes that the options and the hardware give."""

from __future__ import annotations

import logging
import math
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils._pytree import tree_leaves

from ..errors import UserError
from .backends import Backend
from .launch import cores_per_process
from .loading import Collate, Request, Samples, evaluation_requests, load, training_requests

log = logging.getLogger(__name__)

_SHARED_MEMORY = Path("/dev/shm")  # through which workers hand over their batches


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

        self._chooses_workers = options.num_workers is None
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
        workers, prefetch = self._options.num_workers or 0, 2
        if workers and self._chooses_workers:
            requests = iter(requests)
            first = list(islice(requests, 1))
            workers, prefetch = self._affordable(samples, first, workers)
            requests = chain(first, requests)
        seed = self._options.seed
        return load(samples, requests, collate, seed, workers, self._device, prefetch)

    def _affordable(self, samples: Samples, first: list[Request], most: int) -> tuple[int, int]:
        """Return how many workers, and batches ahead for each, the memory has room for."""
        if not first:
            return 0, 2
        indices = first[0].indices
        probe = [Request(0, indices[:1])]
        with load(samples, probe, list, self._options.seed, 0, torch.device("cpu")) as batches:
            leaves = tree_leaves(next(batches)[1])
        batch_bytes = len(indices) * sum(getattr(leaf, "nbytes", 0) for leaf in leaves)

        # A batch in flight is in shared memory, and again pinned, rounded up to a power of two.
        room = psutil.virtual_memory().available // 6
        if _SHARED_MEMORY.is_dir():
            room = min(room, shutil.disk_usage(_SHARED_MEMORY).free // 2)
        in_flight = room // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) // max(batch_bytes, 1)

        if in_flight < most:
            log.info(
                f"memory or {_SHARED_MEMORY} has room for only {in_flight} loader worker(s) with "
                f"batches of {batch_bytes / 1e6:.0f} MB; in Docker, raise --shm-size"
            )
        return min(most, in_flight), 2 if in_flight >= 2 * most else 1
