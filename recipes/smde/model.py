"""What every method's network has in common: its configuration, its outputs, and what it asks of the data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from common.errors import UserError
from common.pretrained import Pretrained

from .camera import Camera, kitti_camera
from .stages import Plan, Stage


@dataclass(frozen=True)
class DepthConfig:
    """depth_estimation.py explains each entry. `camera` is the one that the model was trained for."""

    architecture: str
    height: int
    width: int
    camera: Camera = field(default_factory=kitti_camera)
    freeze_norm: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.camera, dict):
            object.__setattr__(self, "camera", Camera(**self.camera))
        if broken := [rule for rule, holds in self.rules().items() if not holds]:
            raise UserError(broken[0])

    def rules(self) -> dict[str, bool]:
        return {}


@dataclass(frozen=True)
class Needs:
    """What a training sample must hold."""

    sources: tuple[str, ...]  # of "previous", "next" and "other"
    left_first: bool = False  # the target is always the left view
    pyramid: int = 0  # halved copies of the target
    chained_pyramid: bool = False  # each from the one before, not from the target
    crop_multiple: int = 1
    smallest_side: int = 1


class DepthModel(Pretrained):
    config: DepthConfig
    encoder: nn.Module

    outputs: ClassVar[tuple[str, ...]]  # an output named "stereo" needs both views
    loss_weights: ClassVar[Mapping[str, float]]
    default_backbone: ClassVar[str]
    paper: ClassVar[str]

    def forward(
        self, image: Tensor, other: Tensor | None = None, output: str | None = None, stage: str = "", **inputs: Any
    ) -> Any:
        """RGB in 0 to 1 [B, 3, H, W] -> depth [B, 1, H, W] in `unit`, as the training camera would have it.

        With `stage`, return what that stage's loss needs: sharded backends see only calls that pass through here.
        """
        if stage:
            return self.training_pass(stage, image, other, **inputs)
        output = self.choose_output(output)
        if output == "stereo" and other is None:
            raise UserError("the stereo output needs the right view too")
        return self.depth(image, other, output)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules() if self.config.freeze_norm else ():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def choose_output(self, name: str | None) -> str:
        if name and name not in self.outputs:
            raise UserError(f"--output {name}: {self.model_type} has {', '.join(self.outputs)}")
        return name or self.default_output()

    def default_output(self) -> str:
        return self.outputs[0]

    @property
    def unit(self) -> str:
        return "metres" if "other" in self.needs().sources else "relative"

    @property
    def focal_baseline(self) -> float:
        """Depth in metres times disparity in pixels, at the configured width."""
        camera = self.config.camera
        return camera.fx * self.config.width * (camera.baseline or 0.0)

    def preprocessing(self) -> dict[str, Any]:
        return {
            "size": [self.config.height, self.config.width],
            "input": "RGB in 0 to 1, resized with Lanczos; the model normalises it",
            "camera": "fx and cx are shares of the width, fy and cy of the height; the baseline is in metres",
            "unit": self.unit,
            "outputs": list(self.outputs),
        }

    def card(self) -> str:
        scale = "in metres for the camera in config.json" if self.unit == "metres" else "up to an unknown scale"
        return (
            f"# {self.paper}\n\nPredicts depth {scale}. It was trained without depth labels, and the terms of its "
            "training data and of its pretrained encoder apply to it.\n\n"
            "    python recipes/depth_estimation.py --mode predict --weights THIS_FOLDER --input photo.jpg\n"
        )

    # What a method provides

    def needs(self) -> Needs:
        raise NotImplementedError

    def depth(self, image: Tensor, other: Tensor | None, output: str) -> Tensor:
        raise NotImplementedError

    def motion(self, target: Tensor, source: Tensor, source_is_earlier: bool) -> Tensor:
        """Two frames [B, 3, H, W] -> [B, 3, 4] from target to source. Only methods that learn from video have it."""
        raise NotImplementedError

    def training_pass(self, stage: str, image: Tensor, other: Any, **inputs: Any) -> dict[str, Any]:
        raise NotImplementedError

    def stages(self, plan: Plan) -> list[Stage]:
        raise NotImplementedError

    @classmethod
    def read_backbone(cls, tensors: Mapping[str, Tensor], source: str) -> tuple[str, dict[str, Tensor]]:
        """Return the architecture of an ImageNet checkpoint, and its tensors under the encoder's names."""
        raise NotImplementedError

    def load_backbone(self, tensors: Mapping[str, Tensor], source: str) -> None:
        raise NotImplementedError

    @classmethod
    def from_authors(
        cls, tensors: Mapping[str, Tensor], source: str | Path
    ) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        """Return the tensors under our names and the config entries that they imply; None if of another method."""
        return None
