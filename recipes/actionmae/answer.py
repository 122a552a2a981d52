"""What `predict` takes from a Python caller, and what it gives back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from common.errors import UserError
from common.given import is_path
from common.images import as_image, is_image, open_map

from . import data, pictures
from .config import ActionMaeConfig
from .sensors import IMAGE_KINDS

_SHOWN = 3  # classes in a plot
_AXES = {"series": 2, "keypoints": 3}  # of one clip


class Probabilities(dict[str, float]):
    """From each class to its probability, the likeliest first."""

    def __init__(
        self,
        ranking: Iterable[tuple[str, float]],
        sources: Mapping[str, data.Source],
        position: int,
        config: ActionMaeConfig,
    ) -> None:
        super().__init__(ranking)
        self.label, self.probability = next(iter(self.items()))
        paths = [str(source) for source in sources.values() if is_path(source)]
        self.clip = paths[0] if paths else position  # what a row calls it
        self._sources = sources
        self._config = config

    def plot(self) -> Image.Image:
        """Return the clip as the model gets it, under its likeliest classes."""
        batch = data.one_clip(self._sources, self._config, torch.device("cpu"))
        lines = [f"{label} ({value:.2f})" for label, value in list(self.items())[:_SHOWN]]
        return pictures.titled(pictures.filmstrip(batch, self._config), lines)

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"clip": self.clip, "label": label, "probability": probability}
            for label, probability in self.items()
        ]


def clips_in(sources: Mapping[str, Any], config: ActionMaeConfig) -> list[dict[str, Any]] | None:
    """Return each clip's sources if the sensors hold lists of clips, and else None."""
    several = [_is_several(source, name, config) for name, source in sources.items()]
    if not any(several):
        return None
    if not all(several) or len(set(map(len, sources.values()))) > 1:
        raise UserError("for several clips, give each sensor a list of the same length")
    return [dict(zip(sources, clip, strict=True)) for clip in zip(*sources.values(), strict=True)]


def with_frames_joined(sources: Mapping[str, Any], config: ActionMaeConfig) -> dict[str, Any]:
    """Return one clip's sources, with each list of images as one array."""
    joined = dict(sources)
    for name in config.of_kind(*IMAGE_KINDS):
        if isinstance(joined.get(name), list | tuple):
            joined[name] = [_pixels(frame, config.style(name)) for frame in joined[name]]
    return joined


def _pixels(frame: Any, style: str) -> np.ndarray:
    if style == "rgb":
        return np.asarray(as_image(frame))
    if is_path(frame):  # depth and infrared keep their measurements
        return np.asarray(open_map(Path(frame).expanduser()))
    return np.asarray(frame.cpu() if isinstance(frame, torch.Tensor) else frame)


def _is_several(source: Any, name: str, config: ActionMaeConfig) -> bool:
    if not isinstance(source, list | tuple) or not source or name not in config.sensors:
        return False
    first = source[0]
    if is_path(first):
        return not is_image(Path(first))

    kind = config.sensors[name].kind
    if kind not in IMAGE_KINDS:
        return np.ndim(first) >= _AXES[kind]
    if isinstance(first, list | tuple):
        return True
    shape = list(getattr(first, "shape", ()))
    is_grey_clip = len(shape) == 3 and not {shape[0], shape[2]} & {1, 3}
    return len(shape) > 3 or is_grey_clip
