"""Activation checkpointing: a block runs again in the backward pass. No result changes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

_LISTS = nn.ModuleList, nn.Sequential


def recompute_blocks(model: nn.Module) -> int:
    """Make the model's trainable blocks recompute, in place, and return how many there are.

    A block is a member of a `ModuleList` or `Sequential` that is made of further layers.
    """
    count = 0
    for child in model.children():
        has_layers = any(True for _ in child.children())
        is_block = isinstance(model, _LISTS) and has_layers and not isinstance(child, _LISTS)
        if not is_block:
            count += recompute_blocks(child)
        elif any(parameter.requires_grad for parameter in child.parameters()):
            child.forward = partial(recomputed, child, child.forward)
            count += 1
    return count


def recomputed(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return `forward(...)`. Its second run keeps the dropout masks and `module`'s statistics."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():  # a compiled graph updates statistics once by itself
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    def both_passes() -> tuple[Any, Any]:
        return nullcontext(), scratch_statistics(module)

    return checkpoint(
        partial(forward, **kwargs), *args, use_reentrant=False, context_fn=both_passes
    )


def norm_layers(module: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    return [
        layer for layer in module.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)
    ]


@contextmanager
def scratch_statistics(module: nn.Module) -> Iterator[None]:
    """Let a repeated pass update copies of the batch-norm statistics: no batch counts twice."""
    kept = [(layer, *entry) for layer in norm_layers(module) for entry in layer.named_buffers()]
    for layer, name, buffer in kept:
        setattr(layer, name, buffer.clone())
    try:
        yield
    finally:
        for layer, name, buffer in kept:
            setattr(layer, name, buffer)
