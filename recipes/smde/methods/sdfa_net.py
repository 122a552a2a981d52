"""SDFA-Net (Zhou and Dong, ECCV 2022): a raw branch learns from pairs, then teaches another."""

from __future__ import annotations

import functools
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..disparities import KITTI_MEAN
from ..geometry import in_view, shift_rows, visibility
from ..loss import ColourError, disparity_smoothness, mask_statistics, weighted
from ..model import Needs
from ..stages import Batch, Group, Plan, Stage, Terms, show
from ..volume import SYNTHESIS_WEIGHTS, VolumeConfig, VolumeModel

_PARTS = {
    **{f"{2 * level}": f"levels.{level}.skip" for level in range(3)},
    **{
        rf"{2 * level + 1}\.delta_gen{number}": f"levels.{level}.{name}_offset"
        for level in range(3)
        for number, name in enumerate(("up", "raw", "distilled"), 1)
    },
    **{
        f"{6 + 2 * level + k}": f"levels.{level}.{name}"
        for level in range(3)
        for k, name in enumerate(("entry", "exit"))
    },
    **{"12": "entry", "13": "exit", "14": "raw_head", "15": "distilled_head"},
}


def self_distillation_loss(
    method: SdfaNet, plan: Plan, model: nn.Module, batch: Batch, epoch: int
) -> Terms:
    """The raw branch rebuilds the right view, and from `distill_epoch` teaches the distilled one.

    `model` is `method` as prepared for the hardware. Only it may run the network.
    """
    distilling = epoch >= plan.distill_epoch
    outputs = model(batch["image_aug"], stage="distilled" if distilling else "raw")

    left = batch["image"]
    ratio = batch["baseline_ratio"]  # another rig's disparities scale with its baseline
    width = left.shape[-1]
    rho = (width - 1) / width  # as in the original, a disparity d moves rho * d pixels

    # The raw branch
    source, target = batch["image_aug"], batch["other_aug"]
    terms = method.synthesis_terms(
        source, target, outputs["raw"], rho * ratio, batch, plan, offset=method.mean
    )
    raw = ratio.view(-1, 1, 1, 1) * method.disparity_of(outputs["raw"])
    terms["smooth"] = disparity_smoothness(raw, left)
    method.show_disparity(batch, "raw", raw, left)
    show(batch, "vectors", offsets=outputs["offsets"])
    if not distilling:
        return weighted(terms, plan.weights)

    # The distilled branch follows the raw one's depth where that is reliable.
    distilled = ratio.view(-1, 1, 1, 1) * method.disparity_of(outputs["distilled"])
    mask = _reliable(raw, distilled, left, batch["other"], rho)
    focal_baseline = batch["focal_baseline"].view(-1, 1, 1, 1)
    gap = (focal_baseline / distilled - focal_baseline / raw.detach()).abs()
    terms["distill"] = (mask * gap).mean()
    terms["smooth_distilled"] = disparity_smoothness(distilled, left)

    terms |= mask_statistics("distill", gap, mask)
    method.show_disparity(batch, "distilled", distilled, left)
    show(batch, "mask", mask=mask)
    return weighted(terms, plan.weights)


@torch.no_grad()
def _reliable(raw: Tensor, distilled: Tensor, left: Tensor, right: Tensor, rho: float) -> Tensor:
    """Two disparities [B, 1, H, W] -> where `raw` matches better, and both cameras see a pixel."""
    error_of = ColourError(left)
    teacher = error_of(shift_rows(right, -rho * raw))
    student = error_of(shift_rows(right, -rho * distilled))
    matches_better = (teacher < student + 1e-5) & (teacher < 0.2)

    visible = visibility(distilled, 2, 62, slack=1) > 0.5
    return matches_better & visible & in_view(-rho * distilled)


class SdfaNet(VolumeModel):
    model_type = "sdfa_net"
    paper = "SDFA-Net"
    outputs = ("raw", "distilled")
    plan_settings = frozenset({"distill_epoch", "distill_lr_drops"})
    loss_weights: ClassVar = SYNTHESIS_WEIGHTS | {"distill": 0.01, "smooth_distilled": 0.0016}

    authors_names: ClassVar = {
        rf"^{theirs}\.": f"decoder.{ours}." for theirs, ours in _PARTS.items()
    }
    authors_mark = "1._convs.1.delta_gen3.0.weight"

    def __init__(self, config: VolumeConfig) -> None:
        super().__init__(config, mean=KITTI_MEAN, widths=(256, 128, 64, 64), style="sdfa_net")

    def needs(self) -> Needs:
        return Needs(("other",), left_first=True, smallest_side=17)

    def logits(self, image: Tensor, other: Tensor | None, output: str) -> Tensor:
        return self.decode(self.encode(image), image.shape[-2:], distilled=output == "distilled")

    def training_pass(self, stage: str, image: Tensor, other: Any, **inputs: Any) -> dict[str, Any]:
        self.reach(stage)
        size = image.shape[-2:]
        features = self.encode(image)
        (raw,), offsets = self.decoder([features], size)
        outputs = {"raw": raw, "offsets": offsets}

        if stage == "distilled":
            # Mirrored features put the raw branch's occlusion errors on the other side.
            mirrored = [level.flip(-1) for level in features]
            outputs["distilled"] = self.decode(mirrored, size, distilled=True).flip(-1)
        return outputs

    def stages(self, plan: Plan) -> list[Stage]:
        shared, distilled = self.decoder.parameter_sets()
        distilled_drops = plan.distill_lr_drops or plan.lr_drops
        groups = [
            Group("raw", [*self.encoder.parameters(), *shared], plan.lr_drops),
            Group("distilled", distilled, distilled_drops, plan.distill_epoch),
        ]
        return [Stage(groups, functools.partial(self_distillation_loss, self, plan))]


MODEL = SdfaNet
