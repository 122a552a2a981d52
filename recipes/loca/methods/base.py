"""What the script asks of a counting method. Evaluation and prediction use nothing else."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..data import Inputs
from ..scene import Scene


@dataclass
class Count:
    """The answer for one image."""

    total: float
    density: Tensor | None = None  # [h, w] over the whole image; its sum is `total`
    errors: list[float] | None = None  # of a labelled image, for the method's `losses`


class Method(ABC):
    """A model with its preprocessing. `model` is passed in, as training may score a copy of it."""

    exemplars: int  # how many of a labelled image's boxes the model is shown; 0 if it takes none

    @abstractmethod
    def inputs(self, scenes: list[Scene], shared: Sequence[Scene], labelled: bool) -> Inputs:
        """Return checked scenes as samples. With `shared` exemplars, their own boxes are unused."""

    @abstractmethod
    def describe(self, model: Any, shared: Sequence[Scene]) -> Any:
        """Return the exemplars that all images share, in the form that `count` takes."""

    @abstractmethod
    def count(self, model: Any, samples: list[Any], shared: Any) -> list[Count]:
        """Return the answer for each of a batch of `inputs`."""

    def losses(self, errors: list[list[float]], objects: float) -> dict[str, float]:
        """Return a split's validation losses, from its images' `errors` and true count."""
        return {}
