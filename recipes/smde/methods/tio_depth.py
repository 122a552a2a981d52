"""TiO-Depth (Zhou and Dong, ICCV 2023): one network for single pictures and pairs, trained by three updates a batch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import UserError
from common.nn.convolution import Conv

from ..convolution import Conv3x3
from ..geometry import in_view, row_correlation, shift_rows, visibility
from ..loss import ColourError, disparity_smoothness, weighted
from ..model import Needs
from ..stages import Batch, Group, Plan, Stage, Terms, show
from ..volume import SYNTHESIS_WEIGHTS, VolumeConfig, VolumeModel

MATCH_TERMS = ("match_8", "match_4", "match_2")  # by stride

_LEVEL = ("entry", "skip", "up_offset", "raw_offset", "exit")
_PARTS = [
    *(f"decoder.levels.{level}.{name}" for level in range(3) for name in _LEVEL),
    *("decoder.entry", "decoder.exit", "decoder.raw_head"),
    *(f"matching.{level}" for level in range(3)),
    *(f"decoder.levels.{level}.distilled_offset" for level in range(3)),
    "decoder.distilled_head",
]


class Matching(nn.Module):
    """MFM: looks along the other view's row for each pixel, and mixes what it finds into the pixel's features."""

    def __init__(self, width: int, levels: int) -> None:
        super().__init__()
        self.query, self.key = Conv(width, width // 4, 1), Conv(width, width // 4, 1)
        self.mix = Conv3x3(width + levels, width)
        self.squeeze, self.excite = (
            nn.Linear(width, width // 16, bias=False),
            nn.Linear(width // 16, width, bias=False),
        )

    def forward(self, own: Tensor, other: Tensor, shifts: Tensor) -> tuple[Tensor, Tensor]:
        """Two of [B, C, h, w] and signed shifts [N] -> [B, C, h, w], and the distribution over them [B, N, h, w]."""
        query = self.query(own)
        matches = row_correlation(query * query.shape[1] ** -0.5, self.key(other), shifts).softmax(
            1
        )
        mixed = self.mix(
            torch.cat([own, matches.to(own.dtype, memory_format=torch.channels_last)], 1)
        )
        gate = self.excite(self.squeeze(mixed.mean((2, 3))).relu()).sigmoid()
        return F.elu_(mixed * gate[..., None, None]), matches


class TioDepth(VolumeModel):
    model_type, outputs, paper = "tio_depth", ("mono", "stereo", "refine"), "TiO-Depth"
    loss_weights: ClassVar = SYNTHESIS_WEIGHTS | {
        "photometric": 1.0,
        "smooth_stereo": 0.008,
        **dict.fromkeys((*MATCH_TERMS, "gradient_guide", "border_guide"), 0.01),
        "distill": 1.0,
    }
    authors_names: ClassVar = {
        **{rf"^{index}\.": f"{part}." for index, part in enumerate(_PARTS)},
        r"\.q_conv\.0\.": ".query.",
        r"\.k_conv\.0\.": ".key.",
        r"\.redu\.0\.conv\.": ".mix.",
        r"\.redu\.1\.fc\.0\.": ".squeeze.",
        r"\.redu\.1\.fc\.2\.": ".excite.",
    }
    authors_mark = "1._convs.18.q_conv.0.weight"

    def __init__(self, config: VolumeConfig) -> None:
        super().__init__(
            config, mean=(0.45, 0.45, 0.45), widths=(256, 256, 128, 64), style="tio_depth"
        )
        self.matching = nn.ModuleList(Matching(width, config.levels) for width in self.widths[:3])

    @property
    def focal_baseline(self) -> float:
        # Released weights depend on 400.9 where KITTI's camera gives 401.55. Training's warps make up the difference.
        return super().focal_baseline * 400.9 / 401.55

    def needs(self) -> Needs:
        return Needs(("other",), left_first=True, crop_multiple=8, smallest_side=17)

    def logits(self, image: Tensor, other: Tensor | None, output: str) -> Tensor:
        if output == "stereo":
            assert other is not None
            return self.match(self.encode(image), self.encode(other), image.shape[-2:])[0][0]
        logits: Tensor = self.decoder([self.encode(image)], image.shape[-2:], output == "refine")[
            0
        ][0]
        return logits

    def match(
        self, left: list[Tensor], right: list[Tensor], size: Sequence[int], both: bool = False
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Two views' features -> the left's logits (and the right's if `both`), and its matching distributions."""
        distributions = []

        def exchange(level: int, maps: list[Tensor]) -> list[Tensor]:
            # Released weights depend on the - 1.
            shifts = self.disparities * ((maps[0].shape[-1] - 1) / size[1])
            mixed, matches = self.matching[level](maps[0], maps[1], -shifts)
            distributions.append(matches)
            needed = both or level < len(self.matching) - 1
            return [mixed, self.matching[level](maps[1], maps[0], shifts)[0]] if needed else [mixed]

        return self.decoder([left, right], size, between=exchange)[0], distributions

    def training_pass(self, stage: str, image: Tensor, other: Any, **stored: Any) -> dict[str, Any]:
        self.reach(stage)
        size = image.shape[-2:]
        if stage == "refine":
            return {"logits": self.decoder([stored["features"]], size, True)[0][0]}
        with torch.set_grad_enabled(
            torch.is_grad_enabled() and stage == "mono"
        ):  # otherwise this is the teacher
            features = self.encode(image)
            (mono,), offsets = self.decoder([features], size)
        outputs = {
            "mono": mono,
            "features": [level.detach() for level in features],
            "offsets": offsets,
        }
        if stage == "stereo":
            (outputs["stereo"],), outputs["matches"] = self.match(
                features, stored["features"], size
            )
        return outputs

    def stages(self, plan: Plan) -> list[Stage]:
        if plan.distill_epoch < plan.stereo_epoch:
            raise UserError(
                "--distill_epoch must not come before --stereo_epoch: the stereo output is the teacher"
            )
        shared, distilled = self.decoder.parameter_sets()

        def later(
            name: str, own: list[nn.Parameter], start: int, drops: Sequence[int]
        ) -> list[Group]:
            drops = plan.drops_from(start, drops)
            return [
                Group(name, own, drops, start),
                Group(f"{name}_shared", shared, drops, start, plan.shared_lr_factor),
            ]

        groups = {
            self.mono_loss: [Group("mono", [*self.encoder.parameters(), *shared], plan.lr_drops)],
            self.stereo_loss: later(
                "stereo", list(self.matching.parameters()), plan.stereo_epoch, plan.stereo_lr_drops
            ),
            self.refine_loss: later("refine", distilled, plan.distill_epoch, plan.distill_lr_drops),
        }
        return [Stage(own, functools.partial(loss, plan)) for loss, own in groups.items()]

    def mono_loss(self, plan: Plan, model: Any, batch: Batch, epoch: int) -> Terms:
        outputs = model(batch["other_aug"], stage="mono")
        batch["right_features"] = outputs[
            "features"
        ]  # the stereo stage takes them as they were before this update
        rho, disparity = (
            batch["focal_baseline"] / self.focal_baseline,
            self.disparity_of(outputs["mono"]),
        )
        terms = self.synthesis_terms(
            batch["other_aug"], batch["image_aug"], outputs["mono"], -rho, batch, plan
        )
        self.show_disparity(batch, "mono", disparity, batch["other"])
        show(batch, "vectors", offsets=outputs["offsets"])
        return weighted(
            terms | {"smooth": disparity_smoothness(disparity, batch["other"])}, plan.weights
        )

    def stereo_loss(self, plan: Plan, model: Any, batch: Batch, epoch: int) -> Terms:
        outputs = model(batch["image_aug"], stage="stereo", features=batch.pop("right_features"))
        left, right, rho = (
            batch["image"],
            batch["other"],
            batch["focal_baseline"].view(-1, 1, 1, 1) / self.focal_baseline,
        )
        taught, found = (
            outputs["mono"].detach().float().softmax(1),
            outputs["stereo"].float().softmax(1),
        )
        mono, stereo = self.expectation(taught), self.expectation(found)
        batch["teachers"] = (
            [level.detach() for level in outputs["features"]],
            taught,
            found.detach(),
            stereo.detach(),
        )

        inside = in_view(-rho * mono)
        mask = inside & (_visibility(mono) > 0.8)
        target = torch.where(
            mask, left, shift_rows(right, -rho * mono)
        )  # hidden pixels follow the teacher
        terms = {
            "photometric": ColourError(target)(shift_rows(right, -rho * stereo)).mean(),
            "smooth_stereo": disparity_smoothness(stereo, left),
        }
        for name, matches in reversed(list(zip(MATCH_TERMS, outputs["matches"], strict=True))):
            taught = F.interpolate(taught, matches.shape[-2:], mode="bilinear", align_corners=True)
            terms[name] = _matching_loss(matches, taught)
        steps = [
            (stereo.diff(dim=axis).abs() - mono.diff(dim=axis).abs()).abs().sum() for axis in (2, 3)
        ]
        terms["gradient_guide"] = (steps[0] + steps[1]) / stereo.numel()
        terms["border_guide"] = (~inside * (stereo - mono).abs()).mean()
        self.show_disparity(batch, "stereo", stereo, left)
        show(batch, "mask", mask=mask)
        return weighted(terms, plan.weights)

    def refine_loss(self, plan: Plan, model: Any, batch: Batch, epoch: int) -> Terms:
        features, mono, stereo, disparity = batch.pop("teachers")
        refined = (
            model(batch["image_aug"], stage="refine", features=features)["logits"]
            .float()
            .softmax(1)
        )
        depth = disparity.reciprocal()
        depth = depth / depth.mean((2, 3), keepdim=True)
        # The Laplacian pads with zeros, as the original's does, so the picture's border counts as an edge.
        edges = F.max_pool2d((9 * (depth - F.avg_pool2d(depth, 3, 1, 1))).abs(), 3, 1, 1)
        trust = torch.where(
            _visibility(disparity.flip(-1)).flip(-1) < 0.8, 1, 1 - edges.clamp(max=0.13) / 0.13
        )
        teacher = mono.lerp(stereo, trust)  # stereo on flat regions, mono at depth edges
        divergence = (teacher * ((teacher + 1e-5).log() - (refined + 1e-5).log())).sum(1)
        self.show_disparity(batch, "refine", self.expectation(refined[:1].detach()), batch["image"])
        show(batch, "mask", trust=trust)
        return weighted({"distill": divergence.mean()}, plan.weights)


def _visibility(disparity: Tensor) -> Tensor:
    return F.interpolate(
        visibility(F.avg_pool2d(disparity, 2) / 2, 3, 61, slack=0), scale_factor=2, mode="bilinear"
    )


def _matching_loss(matches: Tensor, taught: Tensor) -> Tensor:
    """Two distributions [B, N, h, w] -> their L1 distance where it reaches 1, weighted by the teacher's confidence."""
    distance = (matches - taught).abs().sum(1)
    around = taught.argmax(1, keepdim=True) + torch.arange(3, device=taught.device).view(3, 1, 1)
    confidence = F.pad(taught, (0, 0, 0, 0, 1, 1)).gather(1, around).sum(1)
    return (distance * (distance >= 1) * confidence).mean()


MODEL = TioDepth
