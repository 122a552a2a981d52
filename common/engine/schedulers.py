"""PyTorch's and transformers' learning rate schedulers: finding, trimming and saving them."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_FILE = "schedulers.bin"
_PER_GROUP = (
    "base_lrs",
    "_last_lr",
    "lr_lambdas",
    "min_lrs",
    "max_lrs",
    "base_momentums",
    "max_momentums",
)


def schedulers_of(optimizer: Optimizer, given: Sequence[LRScheduler]) -> list[LRScheduler]:
    """Return an optimizer's schedulers, also one that the recipe steps: it must be saved too."""
    found = [scheduler for scheduler in given if scheduler.optimizer is optimizer]
    if found or "initial_lr" not in optimizer.param_groups[0]:  # the mark that a scheduler leaves
        return found
    found = [
        item
        for item in gc.get_objects()
        if issubclass(type(item), LRScheduler) and item.optimizer is optimizer
    ]
    inner = [part for scheduler in found for part in _parts(scheduler) if part is not scheduler]
    return sorted(
        (scheduler for scheduler in found if scheduler not in inner),
        key=lambda item: type(item).__name__,
    )


def keep_groups(scheduler: LRScheduler, kept: Sequence[bool]) -> None:
    """Make a scheduler forget the parameter groups that its optimizer is about to lose."""
    for part in _parts(scheduler):
        for name in vars(part).keys() & set(_PER_GROUP):
            setattr(
                part,
                name,
                [value for value, keep in zip(getattr(part, name), kept, strict=True) if keep],
            )


def save(schedulers: Sequence[LRScheduler], folder: Path) -> None:
    if schedulers:
        torch.save([scheduler.state_dict() for scheduler in schedulers], folder / _FILE)


def load(schedulers: Sequence[LRScheduler], folder: Path) -> None:
    if (folder / _FILE).is_file():
        states = torch.load(folder / _FILE, map_location="cpu", weights_only=True)
        for scheduler, state in zip(schedulers, states, strict=False):
            scheduler.load_state_dict(state)


def _parts(scheduler: LRScheduler) -> Iterator[LRScheduler]:
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):  # of a sequential or chained one
        yield from _parts(inner)
