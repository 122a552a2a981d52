"""One update, alike on every backend: loss scale, learning rates, the finite check and the step."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..errors import UserError
from .backends import Backend
from .progress import Progress
from .schedulers import keep_groups, schedulers_of
from .signals import StopRequest

# Updates done so far -> the factor on the learning rates, for all groups or by group name.
Schedule = Callable[[int], float | Mapping[str, float]]
# Each micro-batch's share of the global batch's terms, and the names of its samples.
_Passes = list[tuple[dict[str, Tensor], list[str]]]

_STEPS_BEFORE_SCALE_DOUBLES = 2000


class NonFinite(UserError):
    """Raised on every process, before the weights have changed."""


class Updater:
    def __init__(
        self,
        backend: Backend,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[LRScheduler],
    ) -> None:
        self.backend = backend
        self.schedulers: list[LRScheduler] = []
        self.group_sizes: dict[str, int] = {}
        self._pending: _Passes = []

        for optimizer in optimizers:
            self._take(optimizer, schedulers_of(optimizer, schedulers))
        if any(scheduler not in self.schedulers for scheduler in schedulers):
            raise UserError("run.prepare was given a scheduler without its optimizer")

        frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
        self.group_sizes["frozen"] = sum(map(torch.numel, frozen))
        backend.prepare(model, optimizers)

    def backward(
        self, terms: Mapping[str, Tensor], summed: bool, samples: list[str], progress: Progress
    ) -> None:
        # Every backend averages over micro-batches and processes, which a sum must undo.
        parts = self.backend.accumulation * self.backend.accelerator.num_processes
        loss = terms["loss"] * parts if summed else terms["loss"]
        self.backend.backward(loss, self._scale(progress))

        divisor = 1 if summed else parts
        shares = {name: value.detach().float() / divisor for name, value in terms.items()}
        self._pending.append((shares, samples))

    def update(
        self,
        optimizer: Any,
        schedule: Schedule | LRScheduler | None,
        stop: StopRequest,
        progress: Progress,
    ) -> dict[str, float]:
        """Make one update from the passes since the last, and return the global batch's terms."""
        passes, self._pending = self._pending, []
        if len(passes) != self.backend.accumulation:
            raise RuntimeError(
                "run.update needs exactly one run.backward for each batch of `for batch in step`"
            )
        self._set_rates(optimizer, schedule, progress.step)

        # The weights change only once the loss and the gradient are known to be finite.
        scale = self._scale(progress)
        terms, norm = self._exchange(passes, self.backend.clip(optimizer, scale), stop)
        if not math.isfinite(terms["loss"]):
            raise NonFinite(_describe(passes, progress.step + 1))
        norm = self.backend.step(optimizer, norm)

        # In fp16 an overflow only lowers the loss scale, as long as there is one to lower.
        if math.isfinite(norm):
            terms["grad_norm"] = norm
        elif scale <= 1:
            raise NonFinite(_describe(passes, progress.step + 1))
        if self.backend.precision == "fp16":
            _adapt_scale(progress, overflowed=not math.isfinite(norm))

        if isinstance(schedule, LRScheduler) and not isinstance(schedule, ReduceLROnPlateau):
            schedule.step()
        return terms

    def skip(self, updates: int) -> None:
        """Bring the schedulers to where so many updates would leave them."""
        for scheduler in self.schedulers:
            if not isinstance(scheduler, ReduceLROnPlateau):
                with warnings.catch_warnings(action="ignore"):  # that no update came first
                    for _ in range(updates):
                        scheduler.step()

    def note_score(self, score: float, higher_is_better: bool) -> None:
        """Step the schedulers that follow the validation score, and not the updates."""
        for scheduler in self.schedulers:
            if isinstance(scheduler, ReduceLROnPlateau):
                if (scheduler.mode == "max") != higher_is_better:
                    raise UserError(
                        "ReduceLROnPlateau needs "
                        f"mode={'max' if higher_is_better else 'min'!r} here"
                    )
                scheduler.step(score)

    def rates(self) -> dict[str, float]:
        """Return the learning rates that each group's last update used."""
        groups = [
            group for optimizer in self.backend.optimizers for group in optimizer.param_groups
        ]
        rates = {f"lr_{group['name']}": group.get("used_lr", group["lr"]) for group in groups}
        return {"lr": next(iter(rates.values())), **(rates if len(rates) > 1 else {})}

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Hold the memory of Adam's two moments while passes run, then undo what they did."""
        backend = self.backend
        share = backend.accelerator.num_processes if backend.sharded else 1
        trainable = sum(self.group_sizes.values()) - self.group_sizes["frozen"]
        moments = torch.zeros(2 * trainable // share, device=backend.accelerator.device)
        buffers = [(buffer, buffer.clone()) for buffer in backend.module.buffers()]
        yield
        del moments
        self._pending = []

        # DeepSpeed lets go of its gradients only in a step, so take one that changes nothing.
        optimizer = backend.optimizers[0]
        rates = [(group, group["lr"]) for group in optimizer.param_groups]
        for group, _ in rates:
            group["lr"] = 0.0
        backend.step(optimizer, 0.0)
        for group, rate in rates:
            group["lr"] = rate

        for buffer, saved in buffers:
            buffer.copy_(saved)

    def _take(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler]) -> None:
        # DeepSpeed fails on frozen parameters and on empty groups.
        groups = optimizer.param_groups
        for group in groups:
            group["params"] = [tensor for tensor in group["params"] if tensor.requires_grad]
        for scheduler in schedulers:
            keep_groups(scheduler, [bool(group["params"]) for group in groups])
        groups[:] = [group for group in groups if group["params"]]
        if not groups:
            raise UserError("an optimizer has no trainable parameter")

        for group in groups:
            group.setdefault("name", f"group_{len(self.group_sizes)}")
            group["base_lr"] = group["lr"]
            self.group_sizes[group["name"]] = sum(map(torch.numel, group["params"]))
        self.schedulers += schedulers
        _settle_gradients(optimizer)

    def _set_rates(
        self, optimizer: Optimizer, schedule: Schedule | LRScheduler | None, done: int
    ) -> None:
        if callable(schedule):
            _apply(schedule(done), optimizer, done)
        elif schedule is not None and schedule not in self.schedulers:
            raise UserError(
                "give the scheduler to run.prepare too, which saves it with the checkpoints"
            )
        for group in optimizer.param_groups:
            group["used_lr"] = float(group["lr"])  # for the log; it is saved with the optimizer

    def _exchange(
        self, passes: _Passes, norm: Tensor, stop: StopRequest
    ) -> tuple[dict[str, float], float]:
        """Return the global batch's terms and the gradient's norm, and agree on any stop signal.

        They share one exchange between the processes, and one read from the device.
        """
        names = list(passes[0][0])
        own = [torch.stack([terms[name] for terms, _ in passes]).sum() for name in names]
        signal = stop.received()
        own += [own[0].new_full((), signal), own[0].new_full((), signal > 0)]

        sums = self.backend.accelerator.reduce(torch.stack(own), "sum")
        *values, signals, signalled, total = torch.cat([sums, norm.to(sums).view(1)]).tolist()
        stop.agreed = stop.agreed or round(signals / max(signalled, 1))
        return dict(zip(names, values, strict=True)), total

    def _scale(self, progress: Progress) -> float:
        return progress.loss_scale if self.backend.precision == "fp16" else 1.0


def _apply(factors: float | Mapping[str, float], optimizer: Optimizer, done: int) -> None:
    """Set each learning rate to its base times a factor. A rate set by hand moves the base."""
    for group in optimizer.param_groups:
        last = group.get("used_lr")
        if last and group["lr"] != last:
            group["base_lr"] *= group["lr"] / last
        elif last is None and done == 0 and group["lr"]:
            group["base_lr"] = group["lr"]
        factor = factors[group["name"]] if isinstance(factors, Mapping) else factors
        group["lr"] = group["base_lr"] * factor


def _settle_gradients(optimizer: Optimizer) -> None:
    """Freeze a group at learning rate 0, and give other unused parameters a zero gradient.

    DeepSpeed flattens each group into one tensor, so these are the only rules that every backend
    can keep.
    """
    hidden: dict[Tensor, Tensor | None] = {}

    def before(optimizer: Optimizer, *call: Any) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if group["lr"] == 0:
                    hidden[parameter], parameter.grad = parameter.grad, None
                elif parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)

    def after(optimizer: Optimizer, *call: Any) -> None:
        while hidden:  # DeepSpeed's offloading reuses these buffers
            parameter, gradient = hidden.popitem()
            parameter.grad = gradient

    optimizer.register_step_pre_hook(before)
    optimizer.register_step_post_hook(after)


def _adapt_scale(progress: Progress, overflowed: bool) -> None:
    progress.steps_at_scale += 1
    progress.skipped_steps += overflowed
    if overflowed or progress.steps_at_scale == _STEPS_BEFORE_SCALE_DOUBLES:
        progress.loss_scale *= 0.5 if overflowed else 2
        progress.steps_at_scale = 0


def _describe(passes: _Passes, step: int) -> str:
    """Name the terms and the samples of an update that is not finite."""
    own = [({name: float(term) for name, term in terms.items()}, names) for terms, names in passes]
    batches = gather_object(own)
    guilty = [(terms, names) for terms, names in batches if not math.isfinite(terms["loss"])]

    cause = "the gradient is not finite"
    if guilty:
        broken = [name for terms, _ in guilty for name in terms if not math.isfinite(terms[name])]
        cause = f"the loss is not finite (terms: {', '.join(dict.fromkeys(broken))})"

    samples = [name for _, names in guilty or batches for name in names]
    listed = ", ".join(samples[:32])
    if len(samples) > 32:
        listed += f" and {len(samples) - 32} more"
    return f"step {step}: {cause} on the samples {listed}. No update was made"
