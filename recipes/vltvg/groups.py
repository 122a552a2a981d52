"""Which parameters train at which rate, and which of them wait for the first epochs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from common.errors import UserError

PRETRAINED = ("backbone", "encoder", "bert")


def parameter_groups(
    model: nn.Module, rates: Mapping[str, float], freeze: Sequence[str]
) -> list[dict[str, Any]]:
    """Return an optimizer's groups, for `rates` of "head" and each of `PRETRAINED`. A rate of 0 freezes for good.

    `freeze` names modules or parameters, whose groups are marked `waits`. They keep `requires_grad`, because DDP
    and DeepSpeed never notice a parameter that gains it later. If only part of a group waits, it becomes its own.
    """
    named = dict(model.named_parameters())
    waiting: set[str] = set()
    for entry in () if list(freeze) == ["none"] else freeze:
        matches = {name for name in named if f"{name}.".startswith(f"{entry}.")}
        if not matches:
            modules = ", ".join(name for name, _ in model.named_children())
            raise UserError(
                f"--freeze {entry}: no such module or parameter; the model has {modules}"
            )
        waiting |= matches
    members: dict[str, dict[bool, list[nn.Parameter]]] = {part: defaultdict(list) for part in rates}
    for name, parameter in named.items():
        part = module if (module := name.partition(".")[0]) in PRETRAINED else "head"
        if rates[part] == 0:
            parameter.requires_grad_(False)
        if parameter.requires_grad:
            members[part][name in waiting].append(parameter)
    return [
        {
            "name": part + "_waiting" * (waits and len(halves) > 1),
            "params": params,
            "lr": rates[part],
            "waits": waits,
        }
        for part, halves in members.items()
        for waits, params in sorted(halves.items())
    ]


def idle_modules(groups: Sequence[Mapping[str, Any]]) -> frozenset[str]:
    """Return those of `PRETRAINED` in which nothing trains during the first epochs, and which need no backward pass."""
    return frozenset(PRETRAINED) - {group["name"] for group in groups if not group["waits"]}
