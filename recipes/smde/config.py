"""The entries of an export's config.json that every method has."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from common.errors import UserError

from .camera import Camera, kitti_camera


@dataclass(frozen=True)
class DepthConfig:
    """depth_estimation.py explains each entry. A method extends this with its own settings."""

    architecture: str
    height: int
    width: int
    camera: Camera = field(default_factory=kitti_camera)  # the one that the model was trained for
    freeze_norm: bool = False

    SIDE_MULTIPLE: ClassVar[int] = 1  # of the height and the width
    # A method's own entries that no tensor depends on, and that may differ from an export's
    FREE: ClassVar[frozenset[str]] = frozenset()
    # Entries that it inherits and never reads
    UNUSED: ClassVar[frozenset[str]] = frozenset()

    def __post_init__(self) -> None:
        if isinstance(self.camera, dict):  # as read from JSON
            object.__setattr__(self, "camera", Camera(**self.camera))
        self.require_size(self.height, self.width)

    def require_size(self, height: int, width: int) -> None:
        multiple = self.SIDE_MULTIPLE
        if multiple > 1 and (height % multiple or width % multiple):
            raise UserError(
                f"this method's height and width must be multiples of {multiple}, "
                f"and {height}x{width} are not"
            )
