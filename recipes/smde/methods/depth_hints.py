"""DepthHints (Watson et al., ICCV 2019): stereo Monodepth2, led by classical matching."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..geometry import Warp, sideways_motion
from ..hints import fill_holes
from ..loss import ColourError, differentiated, weighted, with_noise
from ..model import Needs
from ..stages import Batch, Plan, Stage, Terms, show
from .monodepth2 import Monodepth2, RelativeConfig

_NO_HINT = 1000.0  # the error of a hole, which never wins


@dataclass(frozen=True)
class DepthHintsConfig(RelativeConfig):
    architecture: str = "resnet50"
    supervision: str = "stereo"

    SUPERVISIONS = ("stereo",)
    UNUSED = frozenset({"variant"})


def hinted_loss(
    method: DepthHints, plan: Plan, model: nn.Module, batch: Batch, epoch: int
) -> Terms:
    """Each scale rebuilds the image, and follows the hints where they rebuild it better.

    `model` is `method` as prepared for the hardware. Only it may run the network.
    """
    sigmoids = model(batch["image_aug"], stage="depth")["sigmoids"]
    contest = Contest(batch)

    scales = [
        contest.terms(method.to_metres(sigmoid, batch), plan.tie_noise) for sigmoid in sigmoids
    ]
    terms = {name: values.sum() for name, values in by_scale(scales, batch).items()}
    return weighted(terms, plan.weights)


def by_scale(scales: list[Terms], batch: Batch) -> Terms:
    """Return each term's values [scales], and leave them in the batch for inspection."""
    stacked = {name: torch.stack([terms[name] for terms in scales]) for name in scales[0]}
    batch["by_scale"] = {name: values.detach() for name, values in stacked.items()}
    return stacked


class Contest:
    """At each pixel three errors compete: of the predicted depth, of the hint, and of no warp."""

    def __init__(self, batch: Batch, aligned: bool = True) -> None:
        self.batch = batch
        self.aligned = aligned
        self.errors: list[Tensor] = []  # of each depth so far

        other, baseline, hints = batch["other"], batch["baseline"], batch["hints"]
        self.warp = Warp(other, batch["intrinsics"], sideways_motion(baseline), 1e-8)
        self.error_of = ColourError(batch["image"])
        self.unwarped = self.error_of(other)

        known = hints > 0
        rebuilt = fill_holes(self.warp(hints + ~known, aligned), other, known, baseline)
        self.hinted = torch.where(known, self.error_of(rebuilt), _NO_HINT)
        show(batch, "depth", hints=hints)

    def terms(self, depth: Tensor, tie_noise: float = 0.0, keeps_ties: bool = False) -> Terms:
        """Depth in metres [B, 1, H, W] -> its `photometric` and `hint` terms."""
        rebuilt = self.warp(depth, self.aligned)
        error = self.error_of(rebuilt)
        self.errors.append(error.detach())

        unwarped = with_noise(self.unwarped, tie_noise)
        beats_unwarped = error <= unwarped if keeps_ties else error < unwarped
        kept = beats_unwarped | (self.hinted < unwarped)
        follows_hint = (self.hinted < error) & (self.hinted < unwarped)
        if "usable" in self.batch:
            kept, follows_hint = kept & self.batch["usable"], follows_hint & self.batch["usable"]

        if len(self.errors) == 1:
            show(self.batch, "depth", depth=depth)
            show(self.batch, "rgb", rebuilt=rebuilt)
            show(self.batch, "error", error=error)
            show(self.batch, "mask", mask=kept, follows_hint=follows_hint)

        gap = (depth - self.batch["hints"]).abs().log1p()
        photometric = differentiated((error * kept).mean(), [depth])
        return {"photometric": photometric, "hint": (gap * follows_hint).mean()}


class DepthHints(Monodepth2):
    model_type = "depth_hints"
    config_class: ClassVar[type[DepthHintsConfig]] = DepthHintsConfig
    paper = "DepthHints"
    default_backbone = "resnet50"
    can_learn_focal = False
    plan_settings = frozenset({"tie_noise", "mask"})
    loss_weights: ClassVar = {"photometric": 1.0, "hint": 1.0}

    def needs(self) -> Needs:
        return Needs(("other",), smallest_side=33, hints=True)

    def to_metres(self, sigmoid: Tensor, batch: Batch) -> Tensor:
        """A sigmoid of any scale -> depth [B, 1, H, W] at the size of the batch's images."""
        size = batch["image"].shape[-2:]
        if sigmoid.shape[-2:] != size:
            sigmoid = F.interpolate(sigmoid, size, mode="bilinear")
        return self.depth_scale * self.to_depth(sigmoid)

    def stages(self, plan: Plan) -> list[Stage]:
        return [Stage(self.groups(plan), functools.partial(hinted_loss, self, plan))]


MODEL = DepthHints
