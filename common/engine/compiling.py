"""`--compile`: `torch.compile` on a model's parts."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator

import torch
from torch import nn

from ..errors import UserError


def compile_parts(model: nn.Module, device: torch.device) -> int:
    """Compile each child that is made of further layers, in place, and return how many there are.

    The root stays Python, so its switches cause no recompiling, its other methods gain too, and
    tensors keep their names. Members of a list are compiled one by one, and those of one kind share
    their code.
    """
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if device.type == "cpu" and shutil.which(compiler) is None:
        raise UserError(
            f"--compile needs a C++ compiler on a CPU: install {compiler}, or name another in CXX"
        )
    parts = list(_parts(model)) or [model]
    for part in parts:
        part.compile()
    return len(parts)


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _parts(child)
        elif any(True for _ in child.children()):
            yield child
