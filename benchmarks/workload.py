"""What the workloads of all tasks share."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import torch
from torch import nn

from common.engine.compiling import compile_parts

Work = Callable[[], object]
Model = TypeVar("Model", bound=nn.Module)


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def own_process() -> ProcessPoolExecutor:
    """Return a fresh process, whose peak memory is that of the work that it is given."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def place(model: Model, device: torch.device, compiled: bool) -> Model:
    """Do to a model what `Run.prepare` does in one process."""
    if compiled:
        compile_parts(model, device)
    return model.to(device)
