"""One step as the recipe's loop sees it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .engine.backends import Backend
from .engine.loading import DROPOUT, SHARED, reseed


@dataclass
class Step:
    """Iterating gives this process's micro-batches, and may be done again for each optimizer.

    A step has no batches if only its evaluation is due: step 0 of `--eval_first`, or after a stop
    that cut it short.
    """

    number: int  # from 1
    epoch: int  # from 0
    should_evaluate: bool
    batches: list[Any]
    names: list[list[str]]  # of each batch's samples
    _backend: Backend = field(repr=False)
    updates: int = 0  # made so far in this step
    position: int = 0  # of the batch being worked on

    def __iter__(self) -> Iterator[Any]:
        accelerator, seed = self._backend.accelerator, self._backend.options.seed
        first = accelerator.process_index * len(self.batches)
        for position, batch in enumerate(self.batches):
            self.position = position
            # Dropout then needs no stored state, and a second pass before the update draws the same
            # masks.
            reseed(
                seed,
                DROPOUT,
                self.number,
                self.updates,
                first + position,
                device=accelerator.device,
            )
            with self._backend.micro_batch(last=position == len(self.batches) - 1):
                yield batch

    def sum(self, values: Iterable[Tensor]) -> Tensor:
        """Return the global batch's sum, in fp32 and detached, of a tensor for each batch."""
        zero = torch.zeros((), device=self._backend.accelerator.device)
        total: Tensor = self._backend.accelerator.reduce(
            sum((v.detach().float().sum() for v in values), zero), "sum"
        )
        return total

    def concat(self, rows: Tensor) -> Tensor:
        """Return [processes * N, ...] from each process's [N, ...], in order and with gradients.

        This spans one micro-batch of each process: the global batch only without accumulation.
        """
        if self._backend.accelerator.num_processes == 1:
            return rows
        gathered: Tensor = _Concat.apply(rows)
        return gathered

    def shared_rng(self) -> np.random.Generator:
        """Return a generator that draws alike on every process, and anew in every step."""
        return np.random.default_rng([self._backend.options.seed, SHARED, self.number])


class _Concat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        parts = [
            torch.empty_like(rows.contiguous()) for _ in range(torch.distributed.get_world_size())
        ]
        torch.distributed.all_gather(parts, rows.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = gradient.contiguous().clone()
        torch.distributed.all_reduce(total)
        return total.chunk(torch.distributed.get_world_size())[torch.distributed.get_rank()]
