"""What a Python caller hands a model: paths, PIL images, arrays and tensors, one or several."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from .errors import UserError
from .images import ImageLike, as_image, is_image
from .pretrained import Pretrained

Result = TypeVar("Result")
Images = ImageLike | Sequence[ImageLike]


@dataclass(frozen=True, eq=False)
class GivenImage:
    """A result keeps this to draw on. It holds no copy, so many results take little memory."""

    source: ImageLike
    position: int = 0  # in the caller's list
    channels: Sequence[int] = ()  # those that the model was trained on

    @property
    def name(self) -> str | int:
        """What a row calls it: its path, or else its position."""
        return str(self.source) if is_path(self.source) else self.position

    def open(self) -> Image.Image:
        return as_image(self.source, self.channels)


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def is_several(images: Any) -> bool:
    """Return whether this is a list of images, or an array with a batch on its first axis."""
    return isinstance(images, list | tuple) or getattr(images, "ndim", None) == 4


def for_each_image(
    model: Pretrained, images: Images, answer: Callable[[GivenImage], Result]
) -> Any:
    """Return the answer for one image, or a list of those for several."""
    channels = model.provenance.channels
    sources: Any = images
    if not is_several(sources):
        return answer(GivenImage(sources, 0, channels))
    return [answer(GivenImage(one, position, channels)) for position, one in enumerate(sources)]


def is_footage(value: Any) -> bool:
    """Return whether this is one video's frames: [T, ...] with 4 axes, or a list of images."""
    if not isinstance(value, list | tuple):
        return getattr(value, "ndim", None) == 4
    if not value:
        raise UserError("the list of frames or videos is empty")

    if is_path(value[0]):
        return is_image(Path(value[0]))
    return not is_several(value[0])
