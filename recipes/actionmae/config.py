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
}
_MOST |= {"layers": 128, "skeleton_layers": 128}


def modality_named(word: str) -> str | None:
    return _SPELLINGS.get(word.strip().lower())


def in_order(words: Iterable[str]) -> tuple[str, ...]:
    """Return modalities in the one order that every model uses, however they were listed."""
    listed = [word for text in words for word in re.split(r"[\s,+]+", text) if word]
    if unknown := [word for word in listed if not modality_named(word)]:
        raise UserError(f"`{unknown[0]}` is not a modality: choose from {', '.join(MODALITIES)}")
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
        choices = {
            "model": Model,
            "wiring": Wiring,
            "fusion": Fusion,
            "size": Size,
            "framing": Framing,
        }
        choices["depth_range"] = DepthRange
        rules = {
            f"{name} must be one of {', '.join(get_args(kind))}": getattr(self, name)
            in get_args(kind)
            for name, kind in choices.items()
        } | {
            "a model needs at least one modality": bool(self.modalities),
            f"a model needs at least two classes, not {list(self.classes)}": len(self.classes) > 1,
            "width must be even and a multiple of heads": min(self.width, self.heads) > 0
            and not (self.width % 2 or self.width % self.heads),
            "layers, skeleton_layers and num_frames must be at least 1": min(
                self.layers, self.skeleton_layers, self.num_frames
            )
            > 0,
            "image_size and crop_size must be at least 8": min(self.image_size, self.crop_size)
            >= 8,
            "dropout and drop_path must be below 1": max(self.dropout, self.drop_path) < 1,
        }
        rules |= {
            f"{name} must be at most {most}": getattr(self, name) <= most
            for name, most in _MOST.items()
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise UserError(broken[0])
