"""EPCDepth (Peng et al., ICCV 2021): DepthHints with grafted images and ten self-taught outputs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import UserError

from ..decoders import Block, sigmoid_heads, skip_at
from ..loss import weighted
from ..model import Needs
from ..stages import Batch, Gather, Plan, Stage, Terms
from ..transforms import to_floats
from .depth_hints import Contest, DepthHints, DepthHintsConfig, by_scale
from .monodepth2 import TRUNK_NAMES

LEVELS = 5  # each gives an output in the decoder, and another straight from the encoder
GRAFTED = "image", "other", "image_aug", "hints", "usable"

_NAMES: dict[str, str | None] = {
    **{rf"^1\.stage{k + 1}d\.": f"decoder.levels.{k}." for k in range(LEVELS)},
    **{rf"^1\.disps\.{4 - k}\.0\.": f"decoder.heads.{k}." for k in range(LEVELS)},
    r"^1\.encoder_disps\.(\d)\.bottleneck\.": r"decoder.side_levels.\1.",
    r"^1\.encoder_disps\.(\d)\.disp\.0\.": r"decoder.side_heads.\1.",
    r"\.rebnconvin\.": ".entry.",
    **{rf"\.rebnconv{k + 1}\.": f".downs.{k}." for k in range(7)},
    **{rf"\.rebnconv{k + 1}d\.": f".ups.{k}." for k in range(7)},
    r"\.conv_s1\.": ".conv.",
}


@dataclass(frozen=True)
class EpcDepthConfig(DepthHintsConfig):
    height: int = 320
    width: int = 1024
    corner_aligned: bool = True  # false warps up to half a pixel off, as the toolbox does
    grafting: bool = True

    SIDE_MULTIPLE = 32
    FREE = frozenset({"corner_aligned", "grafting"})


def self_taught_loss(
    method: EpcDepth, plan: Plan, model: nn.Module, batch: Batch, epoch: int
) -> Terms:
    """Each output has DepthHints' terms, and follows the best of its five at each pixel.

    `model` is `method` as prepared for the hardware. Only it may run the network.
    """
    sigmoids = model(batch["image_aug"], stage="depth")["sigmoids"]
    depths = [method.to_metres(sigmoid, batch) for sigmoid in sigmoids]
    contest = Contest(batch, method.config.corner_aligned)
    scales = [contest.terms(depth, keeps_ties=True) for depth in depths]

    for group in (slice(0, LEVELS), slice(LEVELS, None)):
        winner = torch.cat(contest.errors[group], 1).argmin(1, keepdim=True)
        best = torch.cat(depths[group], 1).detach().gather(1, winner).reciprocal()
        for terms, depth in zip(scales[group], depths[group], strict=True):
            gap = (depth.reciprocal() - best).abs().log1p()
            terms["distill"] = (gap * batch["usable"] if "usable" in batch else gap).mean()

    terms = {name: values.mean() for name, values in by_scale(scales, batch).items()}
    return weighted(terms, plan.weights)


def graft_batches(model: Any, batches: list[Batch], gather: Gather) -> None:
    """Give each sample the lower rows of a partner in the global batch, by the samples' `draws`."""
    batches = [to_floats(batch) for batch in batches]

    def whole(name: str) -> Tensor:
        return gather(torch.cat([batch[name] for batch in batches]))

    # The global batch's first sample draws the cut for all.
    draws, sides = whole("draws"), 2 * (whole("baseline") > 0)
    fifths, swap = (5 * draws[0, 0]).long(), draws[0, 1] < 0.5

    # Two random orders, both with the left views first, pair each sample with one of its side.
    first_order, second_order = draws[:, 2] + sides, (draws[:, 3] + sides).argsort(stable=True)
    donors = {name: whole(name) for name in GRAFTED if name in batches[0]}
    for batch in batches:
        keys = batch["draws"][:, 2] + 2 * (batch["baseline"] > 0)
        partners = second_order[(first_order < keys[:, None]).sum(1)]
        for name, maps in donors.items():
            batch[name] = graft(batch[name], maps.index_select(0, partners), fifths, swap)


def graft(own: Tensor, partner: Tensor, fifths: Tensor, swap: Tensor) -> Tensor:
    """Two of [B, C, H, W] -> the top `fifths` of `own` over the rest of `partner`.

    With `swap` the two parts change places. With 0 fifths, `own` stays as it is.
    """
    height = own.shape[2]
    cut = fifths * height // 5
    rows = torch.arange(height, device=own.device)
    joined = torch.where(((rows < cut) | (cut == 0))[:, None], own, partner)
    return joined.index_select(2, (rows + swap * cut) % height)


class SmallUNet(nn.Module):
    """U2-Net's residual block: `depth` layers down, the last of them dilated, and back up."""

    def __init__(self, depth: int, inputs: int, middle: int, outputs: int, dilation: int) -> None:
        super().__init__()
        self.entry = Block(inputs, outputs)
        self.downs = nn.ModuleList(
            Block(middle if k else outputs, middle) for k in range(depth - 1)
        )
        self.downs.append(Block(middle, middle, dilation=dilation))
        self.ups = nn.ModuleList(
            Block(2 * middle, middle if k else outputs) for k in range(depth - 1)
        )

    def forward(
        self, values: Tensor, size: Sequence[int] | None = None, skip: Tensor | None = None
    ) -> Tensor:
        """It takes what a `Block` does, and gives [B, outputs, h, w]."""
        start: Tensor = self.entry(values, size, skip)
        first, *pooled, dilated = self.downs
        maps = [first(start)]
        for block in pooled:
            maps.append(block(F.max_pool2d(maps[-1], 2, ceil_mode=True)))

        values = dilated(maps[-1])
        for block, earlier in zip(reversed(self.ups), reversed(maps), strict=True):
            if values.shape != earlier.shape:
                values = F.interpolate(values, earlier.shape[-2:], mode="bilinear")
            values = block(torch.cat([values, earlier], 1))
        return values + start


class FullScaleDecoder(nn.Module):
    """Its lists run from the finest level to the coarsest."""

    def __init__(self, channels: Sequence[int], widths: Sequence[int], is_tiny: bool) -> None:
        super().__init__()
        # The tiny one is shallower too, so that it fits small images.
        depths, dilation = ((3, 3, 3, 2, 2), 1) if is_tiny else ((7, 6, 5, 4, 3), 2)

        below, skips = [*widths[1:], channels[-1]], [0, *channels[:-1]]
        self.levels = nn.ModuleList(
            SmallUNet(depths[k], below[k] + skips[k], widths[k] // 4, widths[k], dilation)
            for k in range(LEVELS)
        )
        self.heads = sigmoid_heads(widths)

        sides = [2 * width for width in (widths[1], *widths[1:])]
        self.side_levels = nn.ModuleList(
            SmallUNet(depths[k], channels[k], sides[k] // 2, sides[k], dilation)
            for k in range(LEVELS)
        )
        self.side_heads = sigmoid_heads(sides)

    def forward(self, features: list[Tensor], size: Sequence[int], scales: int) -> list[Tensor]:
        """The encoder's maps -> the first `scales` of ten sigmoids, at strides 1 to 16, 32 to 2."""
        values = features[-1]
        logits: list[Tensor] = []
        for level in reversed(range(LEVELS)):
            values = self.levels[level](values, *skip_at(level, features, size))
            if level < scales:
                logits.insert(0, self.heads[level](values))

        for level in reversed(range(2 * LEVELS - scales, LEVELS)):
            logits.append(self.side_heads[level](self.side_levels[level](features[level])))
        return [logit.float().sigmoid() for logit in logits]


class EpcDepth(DepthHints):
    config: EpcDepthConfig

    model_type = "epc_depth"
    config_class = EpcDepthConfig
    paper = "EPCDepth"
    plan_settings = frozenset({"mask"})
    loss_weights: ClassVar = DepthHints.loss_weights | {"distill": 1.0}
    authors_names: ClassVar = TRUNK_NAMES | _NAMES
    authors_marks = ("1.stage5d.rebnconvin.conv_s1.weight",)

    def build_depth_network(self) -> None:
        self.decoder = FullScaleDecoder(self.build_encoder(), self.widths, self.is_tiny)
        if min(self.config.height, self.config.width) < self.smallest_side:
            raise UserError(f"height and width must be at least {self.smallest_side}")

    @property
    def smallest_side(self) -> int:
        return 64 if self.is_tiny else 96

    def needs(self) -> Needs:
        # The dilated layer of the output at stride 32, which only training runs, needs 3x3 pixels.
        side = 64 if self.is_tiny else 160
        return Needs(("other",), crop_multiple=32, smallest_side=side, hints=True, draws=4)

    def depth_pass(self, image: Tensor) -> dict[str, Any]:
        return {"sigmoids": self.sigmoids(image, 2 * LEVELS)}

    def stages(self, plan: Plan) -> list[Stage]:
        loss = functools.partial(self_taught_loss, self, plan)
        return [Stage(self.groups(plan), loss, graft_batches if self.config.grafting else None)]


MODEL = EpcDepth
