"""What the script asks of a counting method. Evaluation and prediction use nothing else."""

from __future__ import annotations

import dataclasses
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from PIL import Image

from common.options import RunOptions
from common.run import Run

from ..counts import Count
from ..data import Inputs
from ..scale import ScaledModel
from ..scene import Scene

log = logging.getLogger(__name__)

SMALL_BACKBONE = "timm/resnet18.tv_in1k"


@dataclass(frozen=True)
class Settings:
    """The script's options that a method reads. Each method adds its own."""

    backbone: str
    pretrained_backbone: bool
    threshold: float | None

    @classmethod
    def read(cls, options: RunOptions) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: getattr(options, name) for name in names})


class Method(ABC):
    """A model with its preprocessing. `model` is passed in, as training may score a copy of it."""

    settings_class: ClassVar[type[Settings]]

    model: ScaledModel
    exemplars = 0  # how many of a labelled image's boxes the model is shown; 0 if it takes none
    object_size: float | None = None  # in the images to count, if it is not the size in training

    @abstractmethod
    def __init__(self, options: RunOptions) -> None:
        """Build the model, or open `options.resume_from` or `options.weights`."""

    @classmethod
    def flags(cls) -> set[str]:
        """Return the options that it reads, among those that only some methods do."""
        return {field.name for field in dataclasses.fields(cls.settings_class)}

    def rescale(self, object_size: float | None) -> bool:
        """Take the size of the objects to count. Return whether the model has a use for it."""
        learned = self.model.learned_size
        if self.exemplars or learned is None:
            return False
        self.object_size = object_size
        if object_size and abs(object_size / learned - 1) > 0.05:
            log.warning(
                f"images are rescaled, as --object_size is {object_size:g} and the model was "
                f"trained on objects of {learned:g} pixels"
            )
        return True

    @abstractmethod
    def inputs(self, scenes: list[Scene], shared: Sequence[Scene], labelled: bool) -> Inputs:
        """Return checked scenes as samples. With `shared` exemplars, their own boxes are unused."""

    def describe(self, model: Any, shared: Sequence[Scene]) -> Any:
        """Return the exemplars that all images share, in the form that `count` takes."""
        return None

    @abstractmethod
    def count(self, model: Any, samples: list[Any], shared: Any) -> list[Count]:
        """Return the answer for each of a batch of `inputs`."""

    def losses(self, errors: list[list[float] | None], truths: list[float]) -> dict[str, float]:
        """Return validation losses, from each image's `Count.errors` and true count."""
        return {}


class Trainable(Method):
    """A method that the script's loop can train."""

    collate: Callable[[list[Any]], Any] | None = None

    @abstractmethod
    def training_set(self, run: Run, scenes: list[Scene]) -> Any:
        """Return the dataset of checked scenes. The model learns their scale here."""

    def finish(self, batch: Any) -> Any:
        """Return a training batch that has reached the device as the loss takes it."""
        return batch

    @abstractmethod
    def parameter_groups(self, lr: float) -> list[dict[str, Any]]:
        """Freeze what is not to be trained, and return the optimizer's groups."""

    @classmethod
    @abstractmethod
    def preview(cls, options: RunOptions, scenes: list[Scene], augmented: bool) -> Any:
        """Return checked scenes as the model would see them, without building it."""

    @staticmethod
    @abstractmethod
    def draw(sample: Any) -> tuple[Image.Image, str]:
        """Return a picture of a sample of `preview`, and its caption."""
