"""TiO-Depth (Zhou and Dong, ICCV 2023): one network for single images and for pairs.

Each batch gives three updates: `mono_loss`, `stereo_loss` and `refine_loss`. In each of them,
`model` is `method` as prepared for the hardware. Only it may run the network.
"""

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


def mono_loss(method: TioDepth, plan: Plan, model: nn.Module, batch: Batch, epoch: int) -> Terms:
    """The mono output rebuilds the left view from the right one."""
    outputs = model(batch["other_aug"], stage="mono")
    # The stereo stage takes these features as they were before this update.
    batch["right_features"] = outputs["features"]

    rho = batch["focal_baseline"] / method.focal_baseline  # a disparity d moves rho * d pixels
    disparity = method.disparity_of(outputs["mono"])
    source, target = batch["other_aug"], batch["image_aug"]
    terms = method.synthesis_terms(source, target, outputs["mono"], -rho, batch, plan)
    terms["smooth"] = disparity_smoothness(disparity, batch["other"])

    method.show_disparity(batch, "mono", disparity, batch["other"])
    show(batch, "vectors", offsets=outputs["offsets"])
    return weighted(terms, plan.weights)


def stereo_loss(method: TioDepth, plan: Plan, model: nn.Module, batch: Batch, epoch: int) -> Terms:
    """The stereo output rebuilds the left view, guided by the mono output where matching fails."""
    outputs = model(batch["image_aug"], stage="stereo", features=batch.pop("right_features"))
    left, right = batch["image"], batch["other"]
    rho = batch["focal_baseline"].view(-1, 1, 1, 1) / method.focal_baseline

    # Distributions [B, N, H, W] over the disparities, and their means [B, 1, H, W]
    taught = outputs["mono"].detach().float().softmax(1)
    found = outputs["stereo"].float().softmax(1)
    mono = method.expectation(taught)
    stereo = method.expectation(found)

    features = [level.detach() for level in outputs["features"]]
    batch["teachers"] = features, taught, found.detach(), stereo.detach()  # for `refine_loss`

    # Pixels that the right camera cannot see get their target from the mono output.
    inside = in_view(-rho * mono)
    mask = inside & (_visibility(mono) > 0.8)
    target = torch.where(mask, left, shift_rows(right, -rho * mono))
    error_of = ColourError(target)
    terms = {
        "photometric": error_of(shift_rows(right, -rho * stereo)).mean(),
        "smooth_stereo": disparity_smoothness(stereo, left),
    }

    # The mono output teaches each matching module, from the finest to the coarsest.
    for name, matches in reversed(list(zip(MATCH_TERMS, outputs["matches"], strict=True))):
        taught = F.interpolate(taught, matches.shape[-2:], mode="bilinear", align_corners=True)
        terms[name] = _matching_loss(matches, taught)

    # It also guides the edges, and the border that is out of the right camera's view.
    down, across = (
        (stereo.diff(dim=axis).abs() - mono.diff(dim=axis).abs()).abs().sum() for axis in (2, 3)
    )
    terms["gradient_guide"] = (down + across) / stereo.numel()
    terms["border_guide"] = (~inside * (stereo - mono).abs()).mean()

    method.show_disparity(batch, "stereo", stereo, left)
    show(batch, "mask", mask=mask)
    return weighted(terms, plan.weights)


def refine_loss(method: TioDepth, plan: Plan, model: nn.Module, batch: Batch, epoch: int) -> Terms:
    """The distilled branch learns from stereo on flat regions, and from mono at depth edges."""
    features, mono, stereo, disparity = batch.pop("teachers")
    outputs = model(batch["image_aug"], stage="refine", features=features)
    refined = outputs["logits"].float().softmax(1)

    trust = _trust_in_stereo(disparity)
    teacher = mono.lerp(stereo, trust)
    divergence = (teacher * ((teacher + 1e-5).log() - (refined + 1e-5).log())).sum(1)

    shown = method.expectation(refined[:1].detach())
    method.show_disparity(batch, "refine", shown, batch["image"])
    show(batch, "mask", trust=trust)
    return weighted({"distill": divergence.mean()}, plan.weights)


def _trust_in_stereo(disparity: Tensor) -> Tensor:
    """Stereo disparity [B, 1, H, W] -> a weight from 0 at depth edges to 1 on flat regions."""
    depth = disparity.reciprocal()
    depth = depth / depth.mean((2, 3), keepdim=True)

    # It pads with zeros, as the original's does, so the image's border counts as an edge.
    laplacian = 9 * (depth - F.avg_pool2d(depth, 3, 1, 1))
    edges = F.max_pool2d(laplacian.abs(), 3, 1, 1)
    flatness = 1 - edges.clamp(max=0.13) / 0.13

    hidden_when_mirrored = _visibility(disparity.flip(-1)).flip(-1) < 0.8
    return torch.where(hidden_when_mirrored, 1, flatness)


def _visibility(disparity: Tensor) -> Tensor:
    halved = F.avg_pool2d(disparity, 2) / 2
    return F.interpolate(visibility(halved, 3, 61, slack=0), scale_factor=2, mode="bilinear")


def _matching_loss(matches: Tensor, taught: Tensor) -> Tensor:
    """Two distributions [B, N, h, w] -> their L1 distance, where it reaches 1.

    A pixel counts by the teacher's confidence: the mass of its best level and the two beside it.
    """
    distance = (matches - taught).abs().sum(1)
    around = taught.argmax(1, keepdim=True) + torch.arange(3, device=taught.device).view(3, 1, 1)
    confidence = F.pad(taught, (0, 0, 0, 0, 1, 1)).gather(1, around).sum(1)
    return (distance * (distance >= 1) * confidence).mean()


class Matching(nn.Module):
    """MFM: looks for each pixel along the other view's row, and mixes in what it finds."""

    def __init__(self, width: int, levels: int) -> None:
        super().__init__()
        self.query = Conv(width, width // 4, 1)
        self.key = Conv(width, width // 4, 1)
        self.mix = Conv3x3(width + levels, width)
        self.squeeze = nn.Linear(width, width // 16, bias=False)
        self.excite = nn.Linear(width // 16, width, bias=False)

    def forward(self, own: Tensor, other: Tensor, shifts: Tensor) -> tuple[Tensor, Tensor]:
        """Two of [B, C, h, w], signed shifts [N] -> [B, C, h, w], and matches [B, N, h, w]."""
        query = self.query(own)
        query = query * query.shape[1] ** -0.5
        matches = row_correlation(query, self.key(other), shifts).softmax(1)

        evidence = matches.to(own.dtype, memory_format=torch.channels_last)
        mixed = self.mix(torch.cat([own, evidence], 1))
        gate = self.excite(self.squeeze(mixed.mean((2, 3))).relu()).sigmoid()
        return F.elu_(mixed * gate[..., None, None]), matches


class TioDepth(VolumeModel):
    model_type = "tio_depth"
    paper = "TiO-Depth"
    outputs = ("mono", "stereo", "refine")
    plan_settings = frozenset(
        {"stereo_epoch", "stereo_lr_drops", "distill_epoch", "distill_lr_drops", "shared_lr_factor"}
    )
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
        # Released weights depend on 400.9 where KITTI's camera gives 401.55.
        # Training's warps make up the difference.
        return super().focal_baseline * 400.9 / 401.55

    def needs(self) -> Needs:
        return Needs(("other",), left_first=True, crop_multiple=8, smallest_side=17)

    def logits(self, image: Tensor, other: Tensor | None, output: str) -> Tensor:
        size = image.shape[-2:]
        if output != "stereo":
            return self.decode(self.encode(image), size, distilled=output == "refine")

        assert other is not None
        logits, _ = self.match(self.encode(image), self.encode(other), size)
        return logits[0]

    def match(
        self, left: list[Tensor], right: list[Tensor], size: Sequence[int], both: bool = False
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Two views' features -> logits of the left view (or of `both`), and its matches."""
        distributions = []

        def exchange(level: int, maps: list[Tensor]) -> list[Tensor]:
            matching = self.matching[level]
            # Released weights depend on the - 1.
            shifts = self.disparities * ((maps[0].shape[-1] - 1) / size[1])
            mixed_left, matches = matching(maps[0], maps[1], -shifts)
            distributions.append(matches)
            if level == len(self.matching) - 1 and not both:  # nothing reads the right view now
                return [mixed_left]

            mixed_right, _ = matching(maps[1], maps[0], shifts)
            return [mixed_left, mixed_right]

        logits, _ = self.decoder([left, right], size, between=exchange)
        return logits, distributions

    def training_pass(self, stage: str, image: Tensor, other: Any, **stored: Any) -> dict[str, Any]:
        self.reach(stage)
        size = image.shape[-2:]
        if stage == "refine":
            return {"logits": self.decode(stored["features"], size, distilled=True)}

        # In the stereo stage, the mono output is only the teacher.
        with torch.set_grad_enabled(torch.is_grad_enabled() and stage == "mono"):
            features = self.encode(image)
            (mono,), offsets = self.decoder([features], size)
        outputs = {
            "mono": mono,
            "features": [level.detach() for level in features],
            "offsets": offsets,
        }

        if stage == "stereo":
            (stereo,), matches = self.match(features, stored["features"], size)
            outputs |= {"stereo": stereo, "matches": matches}
        return outputs

    def stages(self, plan: Plan) -> list[Stage]:
        if plan.distill_epoch < plan.stereo_epoch:
            raise UserError(
                "--distill_epoch must not come before --stereo_epoch: "
                "the stereo output is the teacher"
            )
        shared, distilled = self.decoder.parameter_sets()
        matching = list(self.matching.parameters())

        def later_groups(
            name: str, own: list[nn.Parameter], start: int, drops: Sequence[int]
        ) -> list[Group]:
            drops = plan.drops_from(start, drops)
            return [
                Group(name, own, drops, start),
                Group(f"{name}_shared", shared, drops, start, plan.shared_lr_factor),
            ]

        mono = [Group("mono", [*self.encoder.parameters(), *shared], plan.lr_drops)]
        stereo = later_groups("stereo", matching, plan.stereo_epoch, plan.stereo_lr_drops)
        refine = later_groups("refine", distilled, plan.distill_epoch, plan.distill_lr_drops)
        return [
            Stage(mono, functools.partial(mono_loss, self, plan)),
            Stage(stereo, functools.partial(stereo_loss, self, plan)),
            Stage(refine, functools.partial(refine_loss, self, plan)),
        ]


MODEL = TioDepth
