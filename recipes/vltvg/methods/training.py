"""What a method hands to the script's loop."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..data import ImageSet
from ..grounder import Grounder

Options = Any  # the script's own, which this folder cannot import


@dataclass
class Training:
    model: nn.Module
    # The optimizer's. Each has a `name`, and `waits`, which is true if it is frozen at first.
    groups: list[dict[str, Any]]
    train_set: Any
    collate: Callable[[list[Any]], Any]
    grounder: Grounder
    val_set: ImageSet
