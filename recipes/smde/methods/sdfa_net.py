"""SDFA-Net (Zhou and Dong, ECCV 2022): a raw branch learns from stereo pairs, and later teaches a distilled one."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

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


class SdfaNet(VolumeModel):
    model_type, outputs, paper = "sdfa_net", ("raw", "distilled"), "SDFA-Net"
    loss_weights: ClassVar = SYNTHESIS_WEIGHTS | {"distill": 0.01, "smooth_distilled": 0.0016}
    authors_names: ClassVar = {
        rf"^{theirs}\.": f"decoder.{ours}." for theirs, ours in _PARTS.items()
    }
    authors_mark = "1._convs.1.delta_gen3.0.weight"

    def __init__(self, config: VolumeConfig) -> None:
        super().__init__(
            config, mean=(0.411, 0.432, 0.45), widths=(256, 128, 64, 64), style="sdfa_net"
        )

    def needs(self) -> Needs:
        return Needs(("other",), left_first=True, smallest_side=17)

    def logits(self, image: Tensor, other: Tensor | None, output: str) -> Tensor:
        logits: Tensor = self.decoder(
            [self.encode(image)], image.shape[-2:], output == "distilled"
        )[0][0]
        return logits

    def training_pass(self, stage: str, image: Tensor, other: Any, **inputs: Any) -> dict[str, Any]:
        self.reach(stage)
        features, size = self.encode(image), image.shape[-2:]
        (raw,), offsets = self.decoder([features], size)
        outputs = {"raw": raw, "offsets": offsets}
        if (
            stage == "distilled"
        ):  # mirrored features put the raw branch's occlusion errors on the other side
            outputs["distilled"] = self.decoder(
                [[level.flip(-1) for level in features]], size, True
            )[0][0].flip(-1)
        return outputs

    def stages(self, plan: Plan) -> list[Stage]:
        def loss(model: Any, batch: Batch, epoch: int) -> Terms:
            stage = "distilled" if epoch >= plan.distill_epoch else "raw"
            return self.loss(model(batch["image_aug"], stage=stage), batch, plan)

        shared, distilled = self.decoder.parameter_sets()
        groups = [
            Group("raw", [*self.encoder.parameters(), *shared], plan.lr_drops),
            Group(
                "distilled", distilled, plan.distill_lr_drops or plan.lr_drops, plan.distill_epoch
            ),
        ]
        return [Stage(groups, loss)]

    def loss(self, outputs: dict[str, Any], batch: Batch, plan: Plan) -> Terms:
        left, ratio = (
            batch["image"],
            batch["baseline_ratio"],
        )  # another rig's disparities scale with its baseline
        rho = (left.shape[-1] - 1) / left.shape[
            -1
        ]  # as in the original, a disparity d moves rho * d pixels
        terms = self.synthesis_terms(
            batch["image_aug"],
            batch["other_aug"],
            outputs["raw"],
            rho * ratio,
            batch,
            plan,
            offset=self.mean,
        )
        raw = ratio.view(-1, 1, 1, 1) * self.disparity_of(outputs["raw"])
        terms["smooth"] = disparity_smoothness(raw, left)
        self.show_disparity(batch, "raw", raw, left)
        show(batch, "vectors", offsets=outputs["offsets"])
        if "distilled" in outputs:
            distilled = ratio.view(-1, 1, 1, 1) * self.disparity_of(outputs["distilled"])
            with torch.no_grad():
                error_of = ColourError(left)
                teacher, student = (
                    error_of(shift_rows(batch["other"], -rho * d)) for d in (raw, distilled)
                )
                mask = (teacher < student + 1e-5) & (teacher < 0.2)
                mask &= (visibility(distilled, 2, 62, slack=1) > 0.5) & in_view(-rho * distilled)
            focal_baseline = batch["focal_baseline"].view(-1, 1, 1, 1)
            gap = (focal_baseline / distilled - focal_baseline / raw.detach()).abs()
            terms |= {
                "distill": (mask * gap).mean(),
                "smooth_distilled": disparity_smoothness(distilled, left),
            }
            terms |= mask_statistics("distill", gap, mask)
            self.show_disparity(batch, "distilled", distilled, left)
            show(batch, "mask", mask=mask)
        return weighted(terms, plan.weights)


MODEL = SdfaNet
