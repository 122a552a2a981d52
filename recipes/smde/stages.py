"""How a method tells the loop what to optimise: stages, each with a loss and parameter groups."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from common.errors import UserError

Batch = dict[str, Any]
Terms = dict[str, Tensor]
Function = TypeVar("Function", bound=Callable[..., Any])
Gather = Callable[[Tensor], Tensor]  # each process's [N, ...] -> all of them, in order

# The entries of a `Plan` that only some methods read.
OPTIONAL_SETTINGS = frozenset(
    {"automask", "min_reprojection", "tie_noise", "mask"}
    | {"stereo_epoch", "stereo_lr_drops", "distill_epoch", "distill_lr_drops", "shared_lr_factor"}
)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)


@dataclass
class Plan:
    """What the options say about training. Epochs count from 1, as in the papers."""

    weights: Mapping[str, float]  # of each loss term
    perceptual: Callable[[Tensor, Tensor], Terms] | None = None
    lr_drops: Sequence[int] = ()
    stereo_lr_drops: Sequence[int] = ()
    distill_lr_drops: Sequence[int] = ()
    stereo_epoch: int = 1
    distill_epoch: int = 1
    shared_lr_factor: float = 0.1
    automask: bool = True
    min_reprojection: bool = True
    tie_noise: float = 1e-5
    compile: bool = False

    def fused(self, function: Function) -> Function:
        """Return a part of a loss as it is, or under --compile, compiled."""
        return cast(Function, _compiled(function)) if self.compile else function

    def drops_from(self, start: int, own: Sequence[int]) -> Sequence[int]:
        """Return a later stage's `own` drops, or else the common ones from its start on."""
        return own or [epoch for epoch in self.lr_drops if epoch >= start]


@dataclass
class Group:
    name: str
    parameters: list[nn.Parameter] = field(repr=False)
    drops: Sequence[int]  # the learning rate drops after each of these epochs
    start: int = 1  # frozen before this epoch
    factor: float = 1.0  # on the learning rate


@dataclass
class Stage:
    """One forward pass, backward pass and update on each batch.

    Its loss may leave detached tensors in the batch for the stages after it.
    """

    groups: list[Group]
    loss: Callable[[Any, Batch, int], Terms]  # (the prepared model, batch, epoch)
    # Before any loss, this sees all of a step's micro-batches, and leaves in each what depends on
    # the global batch. The loss is then the same however the hardware divides that batch.
    survey: Callable[[Any, list[Batch], Gather], None] | None = None

    @property
    def start(self) -> int:
        return min(group.start for group in self.groups)

    def optimizer(
        self, lr: float, beta1: float, weight_decay: float = 0.0
    ) -> torch.optim.Optimizer:
        """Return this stage's own Adam. Stages that share a parameter keep separate moments."""
        groups = [
            {"name": group.name, "params": group.parameters, "lr": lr * group.factor}
            for group in self.groups
        ]
        return torch.optim.AdamW(
            groups, betas=(beta1, 0.999), weight_decay=weight_decay, fused=True
        )

    def schedule(self, epoch: int, drop: float) -> Callable[[int], dict[str, float]]:
        """Return the schedule of one epoch, in which each group's learning rate is constant."""
        factors = {}
        for group in self.groups:
            drops_so_far = sum(epoch > after for after in group.drops)
            factors[group.name] = drop**drops_so_far if epoch >= group.start else 0.0
        return lambda step: factors


def show(batch: Batch, style: str, **maps: Tensor) -> None:
    """Offer the first sample of each [B, C, H, W] to the training grid, in a style of `draw`."""
    tiles = batch.setdefault("tiles", {})
    for name, values in maps.items():
        tiles[name] = style, values[0].detach()


def read_weights(defaults: Mapping[str, float], entries: Sequence[str]) -> dict[str, float]:
    """Return a method's loss weights with `name=weight` entries applied.

    A name stands for its numbered terms too, as `perceptual` does for `perceptual_1` to `_3`.
    """
    weights = dict(defaults)
    for entry in entries:
        name, _, number = (part.strip() for part in entry.partition("="))
        names = [term for term in weights if name in (term, re.sub(r"_\d+$", "", term))]
        if not names or not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", number):
            raise UserError(
                f"--loss_weights {entry}: expected name=weight, with a name of {', '.join(weights)}"
            )
        weights |= dict.fromkeys(names, float(number))
    return weights
