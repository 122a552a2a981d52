"""The base of methods in which each pixel chooses between fixed disparities."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from common.errors import UserError

from .geometry import synthesise
from .loss import Perceptual
from .model import DepthConfig, DepthModel
from .stages import Batch, Plan, Terms, show

SYNTHESIS_WEIGHTS = {"synthesis": 1.0, **dict.fromkeys(Perceptual.TERMS, 0.01), "smooth": 0.0008}
KITTI_MEAN = 0.411, 0.432, 0.45


@dataclass(frozen=True)
class DisparityConfig(DepthConfig):
    levels: int = 49
    min_disparity: float = 2.0
    max_disparity: float = 300.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.levels < 2:
            raise UserError("levels must be at least 2")
        if not 0 < self.min_disparity < self.max_disparity:
            raise UserError("min_disparity must be above 0 and below max_disparity")


def rebuilding_terms(
    rebuilt: Tensor, target: Tensor, batch: Batch, plan: Plan, offset: Any = 0
) -> Terms:
    """Compare two views [B, 3, H, W] by their colours, and less `offset` by their features."""
    error = (rebuilt - target).abs()
    show(batch, "rgb", rebuilt=rebuilt)
    show(batch, "error", error=error[:1].mean(1, keepdim=True))
    perceptual = plan.perceptual(rebuilt - offset, target - offset) if plan.perceptual else {}
    return {"synthesis": error.mean(), **perceptual}


class DisparityModel(DepthModel):
    config: DisparityConfig
    disparities: Tensor
    mean: Tensor

    def __init__(self, config: DisparityConfig, mean: Sequence[float]) -> None:
        super().__init__()
        self.config = config

        steps = torch.linspace(-1, 0, config.levels, dtype=torch.float64)
        disparities = config.max_disparity * (config.max_disparity / config.min_disparity) ** steps
        self.register_buffer("disparities", disparities.float(), persistent=False)
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1), persistent=False)

    def expectation(self, probabilities: Tensor) -> Tensor:
        """[B, N, H, W] -> disparity [B, 1, H, W]."""
        return (probabilities * self.disparities[:, None, None]).sum(1, keepdim=True)

    def disparity_of(self, logits: Tensor) -> Tensor:
        return self.expectation(logits.float().softmax(1))

    def depth(self, image: Tensor, other: Tensor | None, output: str) -> Tensor:
        return self.focal_baseline / self.disparity_of(self.logits(image, other, output))

    def logits(self, image: Tensor, other: Tensor | None, output: str) -> Tensor:
        """[B, 3, H, W] -> [B, N, H, W]."""
        raise NotImplementedError

    def synthesis_terms(
        self,
        source: Tensor,
        target: Tensor,
        logits: Tensor,
        rho: Tensor,
        batch: Batch,
        plan: Plan,
        offset: Any = 0,
    ) -> Terms:
        """Rebuild `target` from `source` and its logits. A disparity d moves rho [B] * d pixels."""
        rebuilt = synthesise(source, logits, rho[:, None] * self.disparities)
        return rebuilding_terms(rebuilt, target, batch, plan, offset)

    def show_disparity(self, batch: Batch, output: str, disparity: Tensor, view: Tensor) -> None:
        show(batch, "disparity", **{"disparity": disparity, f"{output}_disparity": disparity})
        show(batch, "depth", depth=self.focal_baseline / disparity[:1].detach())
        show(batch, "rgb", seen=view)
