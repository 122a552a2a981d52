"""One update, alike on every backend: loss scale, learning rates, the finite check and the step."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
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

# Updates done so far -> the factor on the optimizer's rates, for all groups or by group name.
Schedule = Callable[[int], float | Mapping[str, float]]

_STEPS_BEFORE_SCALE_DOUBLES = 2000


class NonFinite(UserError):
    """Raised on every process, before the weights have changed."""


@dataclass
class Outcome:
    terms: dict[str, float]  # of the global batch
    stop_signal: int  # non-zero if any process has been asked to stop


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
        for optimizer in optimizers:
            # DeepSpeed fails on frozen parameters and on empty groups.
            for group in optimizer.param_groups:
                group["params"] = [
                    parameter for parameter in group["params"] if parameter.requires_grad
                ]
            for scheduler in schedulers_of(optimizer, schedulers):
                keep_groups(scheduler, [bool(group["params"]) for group in optimizer.param_groups])
                self.schedulers.append(scheduler)
            optimizer.param_groups[:] = [
                group for group in optimizer.param_groups if group["params"]
            ]
            if not optimizer.param_groups:
                raise UserError("an optimizer has no trainable parameter")
            for group in optimizer.param_groups:
                group.setdefault("name", f"group_{len(self.group_sizes)}")
                group["base_lr"] = group["lr"]
                self.group_sizes[group["name"]] = sum(
                    parameter.numel() for parameter in group["params"]
                )
            _settle_gradients(optimizer)
        if any(scheduler not in self.schedulers for scheduler in schedulers):
            raise UserError("run.prepare was given a scheduler without its optimizer")
        self.group_sizes["frozen"] = sum(
            p.numel() for p in model.parameters() if not p.requires_grad
        )
        backend.prepare(model, optimizers)
        self._pending: list[tuple[dict[str, Tensor], list[str]]] = []

    def backward(
        self, terms: Mapping[str, Tensor], summed: bool, samples: list[str], progress: Progress
    ) -> None:
        parts = self.backend.accumulation * self.backend.accelerator.num_processes
        # Every backend averages over micro-batches and processes.
        self.backend.backward(
            terms["loss"] * parts if summed else terms["loss"], self._scale(progress)
        )
        shares = {
            name: value.detach().float() / (1 if summed else parts) for name, value in terms.items()
        }
        self._pending.append((shares, samples))

    def update(
        self,
        optimizer: Any,
        schedule: Schedule | LRScheduler | None,
        stop_signal: int,
        progress: Progress,
    ) -> Outcome:
        accelerator, (pending, self._pending) = self.backend.accelerator, (self._pending, [])
        if len(pending) != self.backend.accumulation:
            raise RuntimeError(
                "run.update needs exactly one run.backward for each batch of `for batch in step`"
            )
        if callable(schedule):
            _apply(schedule(progress.step), optimizer, progress.step)
        elif schedule is not None and schedule not in self.schedulers:
            raise UserError(
                "give the scheduler to run.prepare too, which saves it with the checkpoints"
            )
        for group in optimizer.param_groups:
            group["used_lr"] = float(group["lr"])  # for the log; it is saved with the optimizer
        norm = self.backend.clip(optimizer, self._scale(progress))

        # The terms, the stop flag and the norm share one exchange and one read from the device.
        names = list(pending[0][0])
        local = [torch.stack([terms[name] for terms, _ in pending]).sum() for name in names]
        local += [local[0].new_full((), stop_signal), local[0].new_full((), stop_signal > 0)]
        shared = accelerator.reduce(torch.stack(local), "sum")
        *values, signals, signalled, gradient_norm = torch.cat(
            [shared, norm.to(shared).view(1)]
        ).tolist()
        terms = dict(zip(names, values, strict=True))
        if not math.isfinite(terms["loss"]):
            raise NonFinite(_describe(pending, progress.step + 1))

        gradient_norm = self.backend.step(optimizer, gradient_norm)
        if math.isfinite(gradient_norm):
            terms["grad_norm"] = gradient_norm
        elif self._scale(progress) <= 1:
            raise NonFinite(_describe(pending, progress.step + 1))
        if self.backend.precision == "fp16":
            _adapt_scale(progress, overflowed=not math.isfinite(gradient_norm))
        if isinstance(schedule, LRScheduler) and not isinstance(schedule, ReduceLROnPlateau):
            schedule.step()
        return Outcome(terms, round(signals / max(signalled, 1)))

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
        groups = [(group, group["lr"]) for group in backend.optimizers[0].param_groups]
        for group, _ in groups:
            group["lr"] = 0.0
        backend.step(
            backend.optimizers[0], 0.0
        )  # DeepSpeed lets go of its gradients only in a step
        for group, rate in groups:
            group["lr"] = rate
        for buffer, saved in buffers:
            buffer.copy_(saved)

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
        group["lr"] = group["base_lr"] * (
            factors[group["name"]] if isinstance(factors, Mapping) else factors
        )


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


def _describe(pending: list[tuple[dict[str, Tensor], list[str]]], step: int) -> str:
    batches = gather_object(
        [({name: float(v) for name, v in terms.items()}, samples) for terms, samples in pending]
    )
    guilty = [(terms, samples) for terms, samples in batches if not math.isfinite(terms["loss"])]
    names = dict.fromkeys(
        name for terms, _ in guilty for name, value in terms.items() if not math.isfinite(value)
    )
    cause = (
        f"the loss is not finite (terms: {', '.join(names)})"
        if guilty
        else "the gradient is not finite"
    )
    samples = [sample for _, samples in guilty or batches for sample in samples]
    listed = ", ".join(samples[:32]) + (
        f" and {len(samples) - 32} more" if len(samples) > 32 else ""
    )
    return f"step {step}: {cause} on the samples {listed}. No update was made"
