"""What a method adds to a `DepthEstimator` so that the recipe can train it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self, cast

from torch import Tensor, nn

from common.weights import fetch_folder

from .config import DepthConfig
from .inference import DepthEstimator
from .methods import method_of
from .stages import OPTIONAL_SETTINGS, Batch, Plan, Stage

__all__ = ["DepthConfig", "DepthModel", "Needs"]  # all that a method's file needs to begin


@dataclass(frozen=True)
class Needs:
    """What a training sample must hold."""

    sources: tuple[str, ...]  # of "previous", "next" and "other"
    left_first: bool = False  # the target is always the left view
    pyramid: int = 0  # halved copies of the target
    chained_pyramid: bool = False  # each from the one before, not from the target
    crop_multiple: int = 1
    smallest_side: int = 1
    measured: bool = False  # its ground-truth depth
    hints: bool = False  # depth by classical stereo matching
    labels: bool = False  # each pixel's class
    draws: int = 0  # random numbers in 0 to 1, which follow from the seed, epoch and sample


class DepthModel(DepthEstimator):
    """An estimator that learns by rebuilding one view from another."""

    encoder: nn.Module

    paper: ClassVar[str]
    default_backbone: ClassVar[str]
    loss_weights: ClassVar[Mapping[str, float]]
    plan_settings: ClassVar[frozenset[str]] = OPTIONAL_SETTINGS  # those of them that it reads
    starts_from_imagenet: ClassVar[bool] = True
    perceptual_option: ClassVar[str] = "vgg"  # the option that names its perceptual network
    can_learn_focal: ClassVar[bool] = False
    instead_of_training: ClassVar[str] = ""  # if its training is not here: what is possible

    awaits_pose_backbone = False  # it has a pose network that is still to start from ImageNet

    # What a method provides, besides `depth`

    def needs(self) -> Needs:
        raise NotImplementedError

    def stages(self, plan: Plan) -> list[Stage]:
        """Return the updates of one step in order, each with its loss and parameter groups."""
        raise NotImplementedError

    def training_pass(self, stage: str, image: Tensor, other: Any, **inputs: Any) -> dict[str, Any]:
        """Return what the loss of `stage` needs from the network."""
        raise NotImplementedError

    @classmethod
    def read_backbone(
        cls, tensors: Mapping[str, Tensor], source: str
    ) -> tuple[str, dict[str, Tensor]]:
        """Return an ImageNet checkpoint's architecture, and its tensors under our names."""
        raise NotImplementedError

    def load_backbone(self, tensors: Mapping[str, Tensor], source: str) -> None:
        raise NotImplementedError

    # What it may provide

    @classmethod
    def from_library(
        cls, source: str, pretrained: bool, settings: Mapping[str, Any]
    ) -> Self | None:
        """Return a model on a network of timm or transformers, if `source` names one."""
        return None

    def load_pose_backbone(self, tensors: Mapping[str, Tensor], source: str) -> None:
        raise NotImplementedError

    def continued(self, **changes: Any) -> Self:
        """Return the model with config entries changed that add or remove some of its parts."""
        return self

    @property
    def samples_to_fit(self) -> int:
        return 0

    def fit(self, batch: Batch) -> None:
        """Set weights from `samples_to_fit` training samples, before the first step."""

    # What every method gets

    @property
    def unit(self) -> str:
        return "metres" if self.learns_metres else "relative"

    @property
    def learns_metres(self) -> bool:
        """Only the known distance between a pair's cameras, or measurements, can teach them."""
        return "other" in self.needs().sources or self.needs().measured

    @property
    def smallest_side(self) -> int:
        return self.needs().smallest_side

    def forward(
        self,
        image: Tensor,
        other: Tensor | None = None,
        output: str | None = None,
        stage: str = "",
        **inputs: Any,
    ) -> Any:
        """RGB in 0 to 1 [B, 3, H, W] -> depth [B, 1, H, W]; or with `stage`, its `training_pass`.

        Training comes through here because sharded backends see no other call.
        """
        if stage:
            return self.training_pass(stage, image, other, **inputs)
        return super().forward(image, other, output)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.config.freeze_norm:
            for module in self.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()
        return self

    @classmethod
    def from_pretrained(cls, source: str | Path, **changes: Any) -> Self:
        """Open an exported folder or a Hub id. Called on `DepthModel`, it opens any method's."""
        if cls is not DepthModel:
            return super().from_pretrained(source, **changes)
        folder = fetch_folder(str(source))
        return cast(Self, method_of(folder).from_pretrained(folder, **changes))

    def card(self) -> str:
        scale = "up to an unknown scale"
        if self.unit == "metres":
            scale = "in metres for the camera in config.json"
        labels = "on measured depth" if self.needs().measured else "without depth labels"
        return (
            f"# {self.paper}\n\n"
            f"Predicts depth {scale}. It was trained {labels}, and the terms of its "
            "training data and of its pretrained encoder apply to it.\n\n"
            "    python recipes/depth_estimation.py --mode predict --weights THIS_FOLDER "
            "--input photo.jpg\n"
        )
