"""What every method's network has in common: its configuration, its outputs, and what it asks of the data."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import torch
from PIL import Image
from torch import Tensor, nn

from common.errors import UserError
from common.images import as_image
from common.pretrained import Pretrained
from common.weights import fetch_folder

from .camera import Camera, kitti_camera
from .inference import camera_factor, estimate
from .metrics import resize
from .stages import Plan, Stage
from .transforms import to_bytes

log = logging.getLogger(__name__)

Picture = str | Path | Image.Image
TRAINING_SIZE = "training pictures"  # the fact of an export that holds their WIDTHxHEIGHT
# How far two shapes may differ: with no camera given, only by the rounding of a resize; with one, by as much as
# KITTI's and Cityscapes', which the papers train on together.
_SAME_SHAPE, _SIMILAR_SHAPE = 1.03, 1.25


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
        self,
        image: Tensor,
        other: Tensor | None = None,
        output: str | None = None,
        stage: str = "",
        **inputs: Any,
    ) -> Any:
        """RGB in 0 to 1 [B, 3, H, W] -> depth [B, 1, H, W] in `unit`, for the training camera at the configured size.

        With `stage`, return what that stage's loss needs: sharded backends see only calls that pass through here.
        """
        if stage:
            return self.training_pass(stage, image, other, **inputs)
        output = self.choose_output(output)
        if output == "stereo" and other is None:
            raise UserError("the stereo output needs the right view too")
        return self.depth(image, other, output)

    @classmethod
    def from_pretrained(cls, source: str | Path, **changes: Any) -> Self:
        """Open an exported folder or a Hub id. Called on `DepthModel`, this finds the method in its config."""
        if cls is not DepthModel:
            return super().from_pretrained(source, **changes)
        from .methods import method_of  # the methods import this file

        folder = fetch_folder(str(source))
        return cast(Self, method_of(folder).from_pretrained(folder, **changes))

    @torch.no_grad()
    def predict(
        self,
        picture: Picture,
        right: Picture | None = None,
        camera: Camera | None = None,
        output: str | None = None,
        post_processing: str = "none",
    ) -> Tensor:
        """Return depth [H, W] at the picture's size, in its `unit_for`. Give `camera` unless it is the training one."""
        output = self.usable_output(output, paired=right is not None)
        if right is not None and output != "stereo":
            raise UserError(
                f"{self.model_type}'s {output} output sees one picture, and cannot use the right view"
            )
        images = [as_image(view) for view in (picture, right) if view is not None]
        if self.unit_for(images[0].size, camera, output) != self.unit:
            log.warning(
                "this depth is relative, not in metres: the picture's shape is not the training camera's"
            )
        size, device = (self.config.width, self.config.height), next(self.parameters()).device
        left, *other = (
            to_bytes(i.resize(size, Image.Resampling.LANCZOS))[None].to(device) / 255
            for i in images
        )
        depth = estimate(self, left, other[0] if other else None, output, post_processing)[0, 0]
        return resize(camera_factor(self, camera, output, exact=True) * depth, images[0].size[::-1])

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

    def trained_outputs(self) -> list[str]:
        return list(self.outputs)

    def usable_output(self, name: str | None, paired: bool = False) -> str:
        """Return `name` if training has reached it, or else the best output for single or `paired` pictures."""
        output = self.choose_output(
            name or ("stereo" if paired and "stereo" in self.trained_outputs() else None)
        )
        if output not in self.trained_outputs():
            raise UserError(
                f"--output {output}: these weights are from before that stage of training"
            )
        return output

    @property
    def unit(self) -> str:
        return "metres" if "other" in self.needs().sources else "relative"

    def unit_for(
        self, size: tuple[int, int], camera: Camera | None = None, output: str | None = None
    ) -> str:
        """Return the unit of a picture of (width, height). One stretched unlike the training pictures has none."""
        if camera is None:
            return self.unit if self.has_training_shape(size) else "relative"
        trained = self.config.camera
        stretch = (camera.fy / camera.fx) / (trained.fy / trained.fx)
        return (
            self.unit
            if output == "stereo" or 1 / _SIMILAR_SHAPE < stretch < _SIMILAR_SHAPE
            else "relative"
        )

    def has_training_shape(self, size: tuple[int, int]) -> bool:
        shape = (
            self.config.camera.fy / self.config.camera.fx
        )  # width over height, if pixels are square
        if stored := self.provenance.facts.get(TRAINING_SIZE):
            width, height = map(int, stored.split("x"))
            shape = width / height
        return 1 / _SAME_SHAPE < size[0] / size[1] / shape < _SAME_SHAPE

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
        scale = (
            "in metres for the camera in config.json"
            if self.unit == "metres"
            else "up to an unknown scale"
        )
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
    def read_backbone(
        cls, tensors: Mapping[str, Tensor], source: str
    ) -> tuple[str, dict[str, Tensor]]:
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
