"""What an exported model stores beside its weights."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from common.errors import UserError

from .sensors import IMAGE_KINDS, KINDS, Sensor, in_order

Model = Literal["actionmae", "baseline"]
Wiring = Literal["repaired", "released"]
Fusion = Literal["sum", "concat", "transformer"]
Size = Literal["micro", "tiny", "small", "base", "large", "huge"]
Framing = Literal["whole", "stretch", "ntu", "ntu_no_zoom", "nw_ucla", "uwa3d", "utd_mhad"]
DepthRange = Literal["frame", "clip"]
KeypointEncoder = Literal["joints", "motion"]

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
    "keypoint_encoder": KeypointEncoder,
}
# Signals are cheap, so they are read more finely than images: this many steps for each frame.
_STEPS_PER_FRAME = {"keypoints": 2, "series": 4}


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
    normalise_keypoints: bool = False
    keypoint_encoder: KeypointEncoder = "joints"
    frozen_network: dict[str, Any] | None = None  # describes a `common.backbones.Backbone`
    sensors: dict[str, Sensor] = field(default_factory=dict)  # the paper's four need no entry

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", tuple(self.classes))
        object.__setattr__(self, "modalities", in_order(self.modalities))
        object.__setattr__(self, "sensors", {name: self._entry(name) for name in self.modalities})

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

    def of_kind(self, *kinds: str) -> list[str]:
        return [name for name, sensor in self.sensors.items() if sensor.kind in kinds]

    def style(self, name: str) -> str:
        """Return how a sensor's images are read and coloured: as `rgb`, `depth` or `ir`."""
        if name == "ir":
            return "ir"
        return "depth" if self.sensors[name].kind == "depth" else "rgb"

    def is_sequence(self, name: str) -> bool:
        """Whether a sensor's clips are stretched to `steps`, and encoded along time.

        The paper's encoders take single frames instead, and a short clip is padded.
        """
        kind = self.sensors[name].kind
        if kind in IMAGE_KINDS:
            return self.frozen_network is not None
        return kind == "series" or self.keypoint_encoder == "motion"

    def steps(self, name: str) -> int:
        if not self.is_sequence(name):
            return self.num_frames
        return self.num_frames * _STEPS_PER_FRAME.get(self.sensors[name].kind, 1)

    def _entry(self, name: str) -> Sensor:
        entry: Sensor | dict[str, Any] | None = self.sensors.get(name)
        if isinstance(entry, dict):  # from config.json
            return Sensor(**entry)
        if entry is not None:
            return entry
        if KINDS.get(name, "series") == "series":
            raise UserError(f"`sensors` does not describe `{name}`")
        joints = self.num_joints if name == "skeleton" else None
        return Sensor(KINDS[name], joints=joints or 0)
