"""Telling which model an evaluation has run, so that `best/` gets the weights that were scored."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ..errors import UserError


@contextmanager
def watching_for_copies(model: nn.Module) -> Iterator[list[nn.Module]]:
    """Yield a list that afterwards holds the recipe's own copy of `model`, if that was run."""
    called: dict[nn.Module, None] = {}
    copies: list[nn.Module] = []
    with nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: called.setdefault(module)
    ):
        yield copies

    if not called or not called.keys().isdisjoint(model.modules()):
        return
    copies += [module for module in called if type(module) is type(model)]
    if len(copies) != 1:
        raise UserError(
            "the evaluation did not run the model that run.evaluating() gave, "
            "so best/ would not hold what was scored. "
            "Score that one; --ema_decay makes it a moving average"
        )
