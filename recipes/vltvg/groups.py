"""Which parameters train at which learning rate, and which are frozen for the first epochs."""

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
    """Return an optimizer's groups, for the learning `rates` of "head" and each of `PRETRAINED`.

    A learning rate of 0 freezes a part for good. `freeze` names modules or parameters that are
    frozen only at first, and their groups are marked `waits`. They keep `requires_grad`, because
    DDP and DeepSpeed never notice a parameter that gains it later.
    """
    waiting = _named_by(freeze, model)
    members: dict[str, dict[bool, list[nn.Parameter]]] = {part: defaultdict(list) for part in rates}
    for name, parameter in model.named_parameters():
        module = name.partition(".")[0]
        part = module if module in PRETRAINED else "head"
        if rates[part] == 0:
            parameter.requires_grad_(False)
        if parameter.requires_grad:
            members[part][name in waiting].append(parameter)

    groups = []
    for part, halves in members.items():
        for waits, parameters in sorted(halves.items()):
            # If only some of a part's parameters wait, they need a name of their own.
            name = f"{part}_waiting" if waits and len(halves) > 1 else part
            groups.append({"name": name, "params": parameters, "lr": rates[part], "waits": waits})
    return groups


def _named_by(freeze: Sequence[str], model: nn.Module) -> set[str]:
    """Return the names of the parameters that the entries of --freeze cover."""
    if list(freeze) == ["none"]:
        return set()

    names = [name for name, _ in model.named_parameters()]
    covered: set[str] = set()
    for entry in freeze:
        matches = {name for name in names if name == entry or name.startswith(f"{entry}.")}
        if not matches:
            modules = ", ".join(name for name, _ in model.named_children())
            raise UserError(
                f"--freeze {entry}: no such module or parameter; the model has {modules}"
            )
        covered |= matches
    return covered


def idle_modules(groups: Sequence[Mapping[str, Any]]) -> frozenset[str]:
    """Return those of `PRETRAINED` that are wholly frozen at first, and need no backward pass."""
    return frozenset(PRETRAINED) - {group["name"] for group in groups if not group["waits"]}
