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
from .stages import OPTIONAL_SETTINGS, Plan, Stage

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


class DepthModel(DepthEstimator):
    """An estimator that learns by rebuilding one view from another."""

    encoder: nn.Module

    paper: ClassVar[str]
    default_backbone: ClassVar[str]
    loss_weights: ClassVar[Mapping[str, float]]
    plan_settings: ClassVar[frozenset[str]] = OPTIONAL_SETTINGS  # those of them that it reads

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

    # What every method gets

    @property
    def unit(self) -> str:
        """Only the known distance between a pair's cameras can teach metres."""
        return "metres" if "other" in self.needs().sources else "relative"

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
        return (
            f"# {self.paper}\n\n"
            f"Predicts depth {scale}. It was trained without depth labels, and the terms of its "
            "training data and of its pretrained encoder apply to it.\n\n"
            "    python recipes/depth_estimation.py --mode predict --weights THIS_FOLDER "
            "--input photo.jpg\n"
        )
