"""`--with_optimizer`: a new run that goes on from another's checkpoint, ours or the authors'."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import files
from ..errors import UserError
from ..samples import digest
from ..weights import read_checkpoint
from .backends import Backend

log = logging.getLogger(__name__)

Entry = dict[str, Any]  # one parameter's state, such as Adam's moments
_MOMENTS = ("exp_avg", "momentum_buffer")


class Branch:
    """Made before the model is sharded, while its parameters can be told by their values."""

    def __init__(self, source: str, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        path = Path(source).expanduser()
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        if path.is_file():
            self.step, self._states = self._from_authors(path, optimizers)
        else:
            self.step, self._states = self._from_ours(path, optimizers)
        if not any(self._states):
            raise UserError(f"{path}: its optimizer fits no group of this run's parameters")

    def fill(self, backend: Backend) -> None:
        names = {parameter: name for name, parameter in backend.module.named_parameters()}
        for optimizer, state in zip(backend.optimizers, self._states, strict=True):
            order = [names[p] for group in optimizer.param_groups for p in group["params"]]
            numbered = {number: state[name] for number, name in enumerate(order) if name in state}
            backend.fill(optimizer, numbered)

            message = f"going on from step {self.step}, with the optimizer's state for "
            message += f"{len(numbered)} of {len(order)} parameter tensors"
            log.log(logging.INFO if len(numbered) == len(order) else logging.WARNING, message)

    def _from_ours(
        self, folder: Path, optimizers: Sequence[Optimizer]
    ) -> tuple[int, list[dict[str, Entry]]]:
        if not (folder / "optimizer.bin").is_file():
            raise UserError(
                f"--with_optimizer: {folder} has no optimizer.bin. Give --weights "
                "RUN/checkpoints/step_N of one process, DDP or FSDP, or the authors' file"
            )

        states = []
        for number, optimizer in enumerate(optimizers):
            name = f"optimizer_{number}.bin" if number else "optimizer.bin"
            saved = read_checkpoint(folder / name)
            candidates = [_trainable(group) for group in optimizer.param_groups]
            states.append(self._paired(saved, candidates))
        return files.read_json(folder / "state.json")["progress"]["step"], states

    def _from_authors(
        self, path: Path, optimizers: Sequence[Optimizer]
    ) -> tuple[int, list[dict[str, Entry]]]:
        content = read_checkpoint(path)
        parts = [part for part in content.values() if isinstance(part, Mapping)]
        stored = [part for part in parts if "param_groups" in part]
        if len(stored) != len(optimizers):
            raise UserError(
                f"--with_optimizer: {path} holds {len(stored)} optimizer(s), "
                f"and this run has {len(optimizers)}"
            )

        # An optimizer numbers its parameters in the order in which the file lists the weights.
        tensors = [value for part in parts for value in part.values() if isinstance(value, Tensor)]
        places = {_values(tensor): place for place, tensor in enumerate(tensors)}

        def as_listed(parameters: list[Tensor]) -> list[Tensor]:
            return sorted(parameters, key=lambda p: places.get(_values(p), len(tensors)))

        states = []
        for saved, optimizer in zip(stored, optimizers, strict=True):
            groups = [_trainable(group) for group in optimizer.param_groups]
            together = [parameter for group in groups for parameter in group]
            candidates = [as_listed(group) for group in (*groups, together)]
            # A tensor that was reshaped, or that equals another, has no certain place.
            certain = [
                group
                for group in candidates
                if len({_values(p) for p in group} & places.keys()) == len(group)
            ]
            states.append(self._paired(saved, certain))

        steps = [int(entry.get("step", 0)) for saved in stored for entry in saved["state"].values()]
        return max(steps, default=0), states

    def _paired(self, saved: Mapping[str, Any], candidates: list[list[Tensor]]) -> dict[str, Entry]:
        """Give each saved group to the first candidate whose parameters have its shapes in turn."""
        state: dict[str, Entry] = {}
        for group in saved["param_groups"]:
            entries = [saved["state"][n] for n in group["params"] if n in saved["state"]]
            shapes = [entry[key].shape for entry in entries for key in _MOMENTS if key in entry]
            for parameters in candidates:
                names = [self._names[parameter] for parameter in parameters]
                if [p.shape for p in parameters] == shapes and state.keys().isdisjoint(names):
                    state |= zip(names, entries, strict=True)
                    break
        return state


def _trainable(group: Mapping[str, Any]) -> list[Tensor]:
    return [parameter for parameter in group["params"] if parameter.requires_grad]


def _values(tensor: Tensor) -> str:
    return digest([tensor.detach().float().cpu().contiguous().numpy().tobytes()])
