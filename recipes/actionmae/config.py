"""What an exported model stores beside its weights."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from common.errors import UserError

MODALITIES = ("rgb", "depth", "ir", "skeleton")
_SPELLINGS = {m: m for m in MODALITIES} | {
    "color": "rgb",
    "colour": "rgb",
    "infrared": "ir",
    "skeletons": "skeleton",
}
MODALITY_WORDS = tuple(_SPELLINGS)

Model = Literal["actionmae", "baseline"]
Wiring = Literal["repaired", "released"]
Fusion = Literal["sum", "concat", "transformer"]
Size = Literal["micro", "tiny", "small", "base", "large", "huge"]
Framing = Literal["whole", "stretch", "ntu", "ntu_no_zoom", "nw_ucla", "uwa3d", "utd_mhad"]
DepthRange = Literal["frame", "clip"]

# Past these, a typing error would take all of a machine's memory before anything failed.
_MOST = {
    "num_frames": 1024,
    "image_size": 2048,
    "crop_size": 4096,
    "width": 4096,
    "memory_tokens": 1024,
    "layers": 128,
    "skeleton_layers": 128,
}
_CHOICES = {
    "model": Model,
    "wiring": Wiring,
    "fusion": Fusion,
    "size": Size,
    "framing": Framing,
    "depth_range": DepthRange,
}


def modality_named(word: str) -> str | None:
    return _SPELLINGS.get(word.strip().lower())


def in_order(words: Iterable[str]) -> tuple[str, ...]:
    """Return modalities in the one order that every model uses, however they were listed."""
    listed = [word for text in words for word in re.split(r"[\s,+]+", text) if word]
    for word in listed:
        if not modality_named(word):
            raise UserError(f"`{word}` is not a modality: choose from {', '.join(MODALITIES)}")
    return tuple(modality for modality in MODALITIES if modality in map(modality_named, listed))


@dataclass(frozen=True)
class ActionMaeConfig:
    """The paper's sizes by default. action_recognition.py explains each entry."""

    classes: tuple[str, ...]
    modalities: tuple[str, ...] = ("rgb", "depth")
    model: Model = "actionmae"
    wiring: Wiring = "repaired"
    fusion: Fusion = "sum"
    size: Size = "small"
    memory_tokens: int = 4
    width: int = 512
    heads: int = 8
    layers: int = 2
    skeleton_layers: int = 10
    num_joints: int | None = None  # of the skeletons that it was trained on
    centre_skeleton: bool = False
    num_frames: int = 16
    image_size: int = 224
    framing: Framing = "stretch"
    crop_size: int = 224
    dropout: float = 0.1
    drop_path: float = 0.1
    freeze_norm: bool = False
    channels_last: bool = True
    checkpoint_stages: bool = False
    depth_range: DepthRange = "frame"

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", tuple(self.classes))
        object.__setattr__(self, "modalities", in_order(self.modalities))

        for name, kind in _CHOICES.items():
            if getattr(self, name) not in get_args(kind):
                raise UserError(f"{name} must be one of {', '.join(get_args(kind))}")
        if not self.modalities:
            raise UserError("a model needs at least one modality")
        if len(self.classes) < 2:
            raise UserError(f"a model needs at least two classes, not {list(self.classes)}")

        if min(self.width, self.heads) < 1 or self.width % 2 or self.width % self.heads:
            raise UserError("width must be even and a multiple of heads")
        if min(self.layers, self.skeleton_layers, self.num_frames) < 1:
            raise UserError("layers, skeleton_layers and num_frames must be at least 1")
        if min(self.image_size, self.crop_size) < 8:
            raise UserError("image_size and crop_size must be at least 8")
        if not max(self.dropout, self.drop_path) < 1:
            raise UserError("dropout and drop_path must be below 1")
        for name, most in _MOST.items():
            if getattr(self, name) > most:
                raise UserError(f"{name} must be at most {most}")
