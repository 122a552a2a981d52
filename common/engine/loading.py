"""Which samples a process sees. Order and augmentation follow from seed, epoch and sample alone."""

from __future__ import annotations

import gc
import random
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, Dataset, default_collate

from ..errors import UserError
from .forking import worker_context
from .signals import STOP_SIGNALS

Collate = Callable[[list[Any]], Any]
# Separate random streams, so that no two uses of one seed draw the same numbers.
ORDER, SAMPLE, DROPOUT, SHARED = range(4)


class Samples(Protocol):
    """Any map-style dataset. `torch`, `random` and `numpy.random` are seeded for each sample.

    Three attributes are used if present: `names` (one per sample, for messages), `fingerprint`
    (a digest of files and labels, with which a run can tell changed data from moved data) and
    `contents` (its files' digests from `Splitter.all_contents`, which an export remembers).
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def reseed(*keys: int, device: torch.device | None = None) -> None:
    """Seed Python's, NumPy's and PyTorch's global generators, and that of `device`, from `keys`."""
    # The first three are all Mersenne twisters: one seed would give them the same bits.
    seeds = np.random.SeedSequence(keys).generate_state(4).tolist()
    random.seed(seeds[0])
    np.random.seed(seeds[1])
    torch.default_generator.manual_seed(seeds[2])
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seeds[3])


@dataclass(frozen=True)
class Request:
    """One batch to load."""

    epoch: int
    indices: list[int]


def training_requests(
    size: int,
    batch_size: int,
    seed: int,
    steps: range,
    process: int,
    processes: int,
    accumulation: int,
) -> Iterator[Request]:
    """Yield this process's micro-batches for steps from 0. An epoch drops its partial batch."""
    order, ordered_epoch = np.arange(0), -1
    for step in steps:
        epoch, position = divmod(step, size // batch_size)
        if epoch != ordered_epoch:
            order = np.random.default_rng([seed, ORDER, epoch]).permutation(size)
            ordered_epoch = epoch
        batch = order[position * batch_size : (position + 1) * batch_size]
        for indices in batch.reshape(processes, accumulation, -1)[process]:
            yield Request(epoch, indices.tolist())


def evaluation_requests(
    indices: Sequence[int], batch_size: int, process: int, processes: int
) -> list[Request]:
    """Return this process's consecutive batches. None is padded: each sample is seen once."""
    starts = np.array_split(np.arange(0, len(indices), batch_size), processes)[process].tolist()
    return [Request(0, list(indices[start : start + batch_size])) for start in starts]


def load(
    samples: Samples,
    requests: Iterable[Request],
    collate: Collate | None,
    seed: int,
    workers: int,
    device: torch.device,
    prefetch: int = 2,
) -> closing[Any]:
    """Return a context that holds an iterator of (sample indices, batch on the device)."""
    loader = DataLoader(
        _Batches(samples, collate or default_collate, seed),
        sampler=requests,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        prefetch_factor=prefetch if workers else None,
        multiprocessing_context=worker_context() if workers else None,
        pin_memory=device.type == "cuda",
        worker_init_fn=_start_worker,
        # Starting the loader must not draw from the stream that dropout uses.
        generator=torch.Generator(),
    )

    def batches() -> Iterator[tuple[list[int], Any]]:
        # Workers inherit the mask, which covers the moment before they ignore these signals.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            loaded = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            for indices, batch in loaded:
                if isinstance(batch, UserError):
                    raise batch
                yield indices, send_to_device(batch, device, non_blocking=device.type == "cuda")
        finally:
            del loaded  # ends the workers now, even if a traceback keeps this frame

    return closing(batches())


class _Batches(Dataset[Any]):
    def __init__(self, samples: Samples, collate: Collate, seed: int) -> None:
        self.samples, self.collate, self.seed = samples, collate, seed

    def __getitem__(self, request: Request) -> tuple[list[int], Any]:
        states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        try:
            samples = [self._draw(request.epoch, index) for index in request.indices]
            return request.indices, self.collate(samples)
        except UserError as error:
            # Raised in a worker, its message would arrive wrapped in a traceback.
            return request.indices, error
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])

    def _draw(self, epoch: int, index: int) -> Any:
        reseed(self.seed, SAMPLE, epoch, index)
        return self.samples[index]


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(worker: int) -> None:
    # Freeing the parent's garbage, such as a decoder, could wait for threads that were not
    # inherited.
    gc.freeze()
    # A signal to the whole group must not take the workers away before the run has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
