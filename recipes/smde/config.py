"""The entries of an export's config.json that every method has."""

from __future__ import annotations

from dataclasses import dataclass, field

from .camera import Camera, kitti_camera


@dataclass(frozen=True)
class DepthConfig:
    """depth_estimation.py explains each entry. A method extends this with its own settings."""

    architecture: str
    height: int
    width: int
    camera: Camera = field(default_factory=kitti_camera)  # the one that the model was trained for
    freeze_norm: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.camera, dict):  # as read from JSON
            object.__setattr__(self, "camera", Camera(**self.camera))
