"""The `checkpoints/step_N` folders: written atomically, verified before use, and pruned."""

from __future__ import annotations

import dataclasses
import json
import logging
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list, patch_environment
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from .. import files
from ..errors import UserError
from . import schedulers
from .backends import Backend
from .ema import MovingAverage
from .progress import Progress

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
STATE = "state.json"


class Checkpoints:
    def __init__(self, folder: Path, backend: Backend) -> None:
        self.folder, self.backend, self.accelerator = folder, backend, backend.accelerator
        self.schedulers: list[LRScheduler] = []
        self.average: MovingAverage | None = None
        self.milestone = 0  # multiples of this step are never pruned
        self._saved_step: int | None = None  # the last one that this launch wrote or loaded

    def steps(self) -> list[int]:
        matches = (re.fullmatch(r"step_(\d+)", path.name) for path in self.folder.glob("step_*"))
        return sorted(int(match[1]) for match in matches if match)

    def path(self, step: int) -> Path:
        return self.folder / f"step_{step}"

    def save(
        self, progress: Progress, weights: dict[str, Tensor], describe: Callable[[Path], None]
    ) -> None:
        """Write a checkpoint. `describe` makes it open as a model. Every process must call this."""
        path, main = self.path(progress.step), self.accelerator.is_main_process
        # The tensors are there already, and only an evaluation is new.
        if progress.step == self._saved_step:
            if main:
                files.write_json(
                    path / STATE, self._state(progress, files.read_json(path / STATE)["files"])
                )
            return
        draft = files.partial(path)
        with files.writing(path):
            if main:
                draft.mkdir(parents=True)
        self.accelerator.wait_for_everyone()
        with files.writing(path):
            self.backend.save(draft, weights)
            if self.average:
                self.average.save(draft)
            if main:
                schedulers.save(self.schedulers, draft)
                _require_loadable(draft)
        self.accelerator.wait_for_everyone()
        with files.writing(path):
            if main:
                describe(draft)
                written = {
                    file.relative_to(draft).as_posix(): _checksum(file)
                    for file in files.walk(draft)
                }
                (draft / STATE).write_text(json.dumps(self._state(progress, written), indent=2))
                files.publish(path)
                self._prune(progress)
        self._saved_step = progress.step
        self.accelerator.wait_for_everyone()

    def newest(self) -> dict[str, Any] | None:
        """Return the state of the newest intact checkpoint, without changing anything."""
        found = self._newest_intact() if self.accelerator.is_main_process else None
        state: dict[str, Any] | None = broadcast_object_list([found])[0]
        return state

    def position(self, state: dict[str, Any] | None) -> Progress:
        """Return where a run goes on from the result of `newest`."""
        if state is None:
            if self.steps():
                raise UserError(
                    f"{self.folder}: every checkpoint is damaged. "
                    "Use a new --output_dir to start again"
                )
            return Progress()
        progress = Progress(**state["progress"])
        if state["layout"] != self.backend.layout:
            raise UserError(
                f"{self.path(progress.step)} holds {state['layout']}, "
                f"but this launch needs {self.backend.layout}. "
                f"Resume with {state['backend']} on {state['processes']} process(es), "
                "or carry the weights into a "
                f"new run: --weights {self.path(progress.step)} with another --output_dir"
            )
        return progress

    def restore(self, progress: Progress) -> None:
        """Load the checkpoint at `progress`, if there is one, and clear what a crash left."""
        if progress.step:
            with _plain_values_only():
                self.backend.load(self.path(progress.step))
                schedulers.load(self.schedulers, self.path(progress.step))
            if self.average:
                self.average.load(self.path(progress.step))
            self._saved_step = progress.step
        if self.accelerator.is_main_process:
            for draft in self.folder.glob(f".*{files.PARTIAL}"):
                files.remove(draft)
            for damaged in (self.path(step) for step in self.steps() if step > progress.step):
                aside = damaged.with_name(f"damaged_{damaged.name}")
                files.remove(aside)
                damaged.rename(aside)

    def _state(self, progress: Progress, written: dict[str, str]) -> dict[str, Any]:
        state = {
            "format_version": FORMAT_VERSION,
            "layout": self.backend.layout,
            "backend": self.backend.name,
            "processes": self.accelerator.num_processes,
            "progress": dataclasses.asdict(progress),
            "files": written,
        }
        return {**state, "checksum": _state_checksum(state)}

    def _newest_intact(self) -> dict[str, Any] | None:
        for step in reversed(self.steps()):
            try:
                state: dict[str, Any] = json.loads((self.path(step) / STATE).read_bytes())
                if state["format_version"] > FORMAT_VERSION:
                    raise UserError(
                        f"{self.path(step)} has format {state['format_version']}, "
                        "from a newer release"
                    )
                if state.pop("checksum") != _state_checksum(state):
                    raise ValueError(f"{STATE} has changed")
                for name, checksum in state["files"].items():
                    if _checksum(self.path(step) / name) != checksum:
                        raise ValueError(f"{name} has changed")
                return state
            except (OSError, ValueError, KeyError, TypeError) as error:
                log.warning(
                    f"{self.path(step)} is damaged ({error}); trying the checkpoint before it"
                )
        return None

    def _prune(self, progress: Progress) -> None:
        keep = self.backend.options.keep_checkpoints
        best = {entry["step"] for entry in progress.best.values()}
        for step in self.steps()[:-keep] if keep else []:
            is_milestone = self.milestone and step % self.milestone == 0
            if step not in best and not is_milestone:
                # Hidden first, so that a kill here leaves no half checkpoint under a real name.
                files.remove(self.path(step).rename(files.partial(self.path(step))))


@contextmanager
def _plain_values_only() -> Iterator[None]:
    """Accelerate and DeepSpeed would unpickle anything. Allow tensors, arrays and plain values."""
    numbers = {type(np.dtype(code)) for code in "?bhilqBHILQefd"}
    builders = [np.zeros(1).__reduce__()[0], np.float64().__reduce__()[0]]
    allowed: list[Any] = [np.ndarray, np.dtype, *numbers, *builders]
    with (
        patch_environment(TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"),
        torch.serialization.safe_globals(allowed),
    ):
        yield


def _require_loadable(folder: Path) -> None:
    """Find out at the first save, not at a resume, that the recipe's state cannot be restored."""
    for path in [*folder.glob("custom_checkpoint_*.pkl"), *folder.glob("schedulers.*")]:
        with _plain_values_only():
            if classes := torch.serialization.get_unsafe_globals_in_checkpoint(path):
                raise UserError(
                    f"the state_dict of a scheduler or registered object holds a {min(classes)}, "
                    "which a resume "
                    "would not load. Keep it to tensors, arrays, numbers, text, lists and dicts"
                )


def _checksum(path: Path) -> str:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            value = zlib.crc32(block, value)
    return f"{value:08x}"


def _state_checksum(state: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(state, sort_keys=True).encode()):08x}"
