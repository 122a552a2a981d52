"""`--with_optimizer`: a new run that goes on from another's checkpoint, ours or the authors'."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import files
from ..errors import UserError
from ..weights import read_checkpoint
from .backends import Backend

log = logging.getLogger(__name__)

Entry = dict[str, Any]  # one parameter's state, such as Adam's moments
Piece = tuple[Tensor, slice]  # a stretch of one of the authors' tensors, flattened


class Branch:
    """Made before the model is sharded, while its parameters can be told by their values."""

    def __init__(self, source: str, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        path = Path(source).expanduser()
        read = _from_authors if path.is_file() else _from_ours
        self.step, states = read(path, optimizers)
        if not any(states):
            raise UserError(f"{path}: its optimizer fits no group of this run's parameters")

        names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        self._states = [{names[p]: entry for p, entry in state.items()} for state in states]

    def fill(self, backend: Backend) -> None:
        names = {parameter: name for name, parameter in backend.module.named_parameters()}
        for optimizer, state in zip(backend.optimizers, self._states, strict=True):
            order = [names[p] for group in optimizer.param_groups for p in group["params"]]
            numbered = {number: state[name] for number, name in enumerate(order) if name in state}
            backend.fill(optimizer, numbered)

            message = f"going on from step {self.step}, with the optimizer's state for "
            message += f"{len(numbered)} of {len(order)} parameter tensors"
            log.log(logging.INFO if len(numbered) == len(order) else logging.WARNING, message)
        self._states = []


def _from_ours(
    folder: Path, optimizers: Sequence[Optimizer]
) -> tuple[int, list[dict[Tensor, Entry]]]:
    if not (folder / "optimizer.bin").is_file():
        raise UserError(
            f"--with_optimizer: {folder} has no optimizer.bin. Give --weights "
            "RUN/checkpoints/step_N of one process, DDP or FSDP, or the authors' file"
        )

    states = []
    for number, optimizer in enumerate(optimizers):
        saved = read_checkpoint(folder / (f"optimizer_{number}.bin" if number else "optimizer.bin"))
        by_name = {group["name"]: group for group in saved["param_groups"]}
        groups = [group for group in optimizer.param_groups if _trainable(group)]
        state: dict[Tensor, Entry] = {}
        for group, in_order in zip(groups, [*saved["param_groups"], *groups], strict=False):
            stored = by_name.get(group["name"]) if "name" in group else in_order
            if stored is not None and stored is not group:
                state |= _paired(stored, saved["state"], _trainable(group))
        states.append(state)
    return files.read_json(folder / "state.json")["progress"]["step"], states


def _from_authors(
    path: Path, optimizers: Sequence[Optimizer]
) -> tuple[int, list[dict[Tensor, Entry]]]:
    """Their optimizer numbers its parameters in the order in which the file lists the weights."""
    parts = [part for part in read_checkpoint(path).values() if isinstance(part, Mapping)]
    stored = [part for part in parts if "param_groups" in part]
    if len(stored) != len(optimizers):
        raise UserError(
            f"--with_optimizer: {path} holds {len(stored)} optimizer(s), "
            f"and this run has {len(optimizers)}"
        )
    weights = {
        tensor.data_ptr(): tensor  # a shared tensor is listed under each of its names
        for part in parts
        for name, tensor in part.items()
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and ".running_" not in name
    }
    listed = list(weights.values())

    states = []
    for saved, optimizer in zip(stored, optimizers, strict=True):
        groups = [_trainable(group) for group in optimizer.param_groups]
        origins = _origins([p for group in groups for p in group], listed)

        # Each of their groups is one of ours, or all of ours, or their whole model.
        owners = [{t for p in group for t, _ in origins.get(p, [])} for group in groups]
        candidates = [[t for t in listed if t in own] for own in (*owners, set().union(*owners))]
        theirs: dict[Tensor, Entry] = {}
        for group in saved["param_groups"]:
            fits = (_paired(group, saved["state"], tensors) for tensors in (*candidates, listed))
            theirs |= next((fit for fit in fits if fit and theirs.keys().isdisjoint(fit)), {})

        known = {p: pieces for p, pieces in origins.items() if all(t in theirs for t, _ in pieces)}
        states.append({p: _joined(p, pieces, theirs) for p, pieces in known.items()})

    steps = [int(entry.get("step", 0)) for saved in stored for entry in saved["state"].values()]
    return max(steps, default=0), states


def _origins(parameters: Sequence[Tensor], listed: Sequence[Tensor]) -> dict[Tensor, list[Piece]]:
    """Return the pieces that each parameter came from: whole tensors, or attention's thirds."""
    starting_with: dict[float, list[Piece]] = defaultdict(list)
    for tensor in listed:
        size = tensor.numel()
        spans = [slice(0, size)]
        if size % 3 == 0:
            spans += [slice(start, start + size // 3) for start in range(0, size, size // 3)]
        for span in spans:
            starting_with[tensor.flatten()[span.start].item()].append((tensor, span))

    origins = {}
    for parameter in parameters:
        rest, pieces = parameter.detach().cpu().flatten(), []
        while len(rest):
            fits = [
                (tensor, span)
                for tensor, span in starting_with[rest[0].item()]
                if tensor.flatten()[span].float().equal(rest[: span.stop - span.start])
            ]
            if len({tensor for tensor, _ in fits}) != 1:  # lost, or one of several equal tensors
                break
            pieces.append(fits[0])
            rest = rest[fits[0][1].stop - fits[0][1].start :]
        else:
            origins[parameter] = pieces
    return origins


def _joined(parameter: Tensor, pieces: Sequence[Piece], theirs: Mapping[Tensor, Entry]) -> Entry:
    entry = dict(theirs[pieces[0][0]])
    for key in _moments(entry):
        stretches = [theirs[tensor][key].flatten()[span] for tensor, span in pieces]
        entry[key] = torch.cat(stretches).view(parameter.shape)
    if "step" in entry:
        entry["step"] = torch.tensor(float(entry["step"]))
    return entry


def _paired(
    group: Mapping[str, Any], state: Mapping[int, Entry], tensors: Sequence[Tensor]
) -> dict[Tensor, Entry]:
    """Return a saved group's entries by tensor, or nothing unless all shapes agree in turn."""
    entries = [state.get(number) for number in group["params"]]
    if len(entries) != len(tensors):  # it may also list parameters that never had a gradient
        entries = [entry for entry in entries if entry]
    if len(entries) != len(tensors):
        return {}

    pairs = {tensor: entry for tensor, entry in zip(tensors, entries, strict=True) if entry}
    agree = all(
        entry[key].shape == t.shape for t, entry in pairs.items() for key in _moments(entry)
    )
    return pairs if agree else {}


def _moments(entry: Entry) -> list[str]:
    return [key for key, value in entry.items() if isinstance(value, Tensor) and key != "step"]


def _trainable(group: Mapping[str, Any]) -> list[Tensor]:
    return [parameter for parameter in group["params"] if parameter.requires_grad]
