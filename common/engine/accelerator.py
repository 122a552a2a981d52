"""`run.accelerator`: Accelerate's own, except where that would do the wrong thing in silence."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from accelerate import Accelerator

from ..errors import UserError


def _replaced_by(name: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise UserError(f"accelerator.{name} must not be called in a recipe: {advice}")

    return refuse


class RecipeAccelerator(Accelerator):
    """The engine reaches the refused methods through the parent class."""

    precision = "no"  # DeepSpeed and FSDP are told of none, as they would cast the weights
    in_turns = False  # while the processes take turns, they cannot exchange anything

    prepare = _replaced_by(
        "prepare", "call run.prepare, and move a model that is not trained to run.device"
    )
    backward = _replaced_by("backward", "call run.backward(loss)")
    accumulate = _replaced_by(
        "accumulate", "`for batch in step` accumulates, as --gradient_accumulation_steps says"
    )
    clip_grad_norm_ = _replaced_by("clip_grad_norm_", "run.update clips to --max_grad_norm")
    clip_grad_value_ = _replaced_by("clip_grad_value_", "run.update clips to --max_grad_norm")
    gather_for_metrics = _replaced_by(
        "gather_for_metrics", "call run.gather(rows) after the last of run.batches"
    )
    save_state = _replaced_by(
        "save_state", "run.steps saves, also what register_for_checkpointing was given"
    )
    load_state = _replaced_by(
        "load_state", "run.steps resumes, also what register_for_checkpointing was given"
    )

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        with super().main_process_first(), self._taking_turns():
            yield

    @contextmanager
    def local_main_process_first(self) -> Iterator[None]:
        with super().local_main_process_first(), self._taking_turns():
            yield

    @contextmanager
    def _taking_turns(self) -> Iterator[None]:
        before, self.in_turns = self.in_turns, True
        try:
            yield
        finally:
            self.in_turns = before

    def autocast(self, autocast_handler: Any = None) -> torch.autocast:
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        settings = {"enabled": True} if autocast_handler is None else autocast_handler.to_dict()
        settings["enabled"] &= self.precision != "no"
        return torch.autocast(self.device.type, dtype, **settings)
