"""FAL-NetB (Gonzalez Bello and Kim, NeurIPS 2020): a plain U-Net chooses between disparities.

Stage 2 is a second run, from stage 1's weights. In both losses, `model` is `method` as prepared for
the hardware. Only it may run the network.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import UserError
from common.nn.convolution import Conv
from common.weights import rename

from ..convolution import Conv3x3, Padding
from ..decoders import Block
from ..disparities import (
    KITTI_MEAN,
    SYNTHESIS_WEIGHTS,
    DisparityConfig,
    DisparityModel,
    rebuilding_terms,
)
from ..geometry import blend_shifted, coverage, synthesis_weights
from ..loss import disparity_smoothness, weighted
from ..model import Needs
from ..stages import Batch, Gather, Group, Plan, Stage, Terms, show
from ..transforms import to_floats

# The encoder's widths at strides 1 to 64. Then, at strides 1 to 32, those of the decoder's enlarged
# maps, and at strides 2 to 32 those after each has joined its skip.
WIDTHS = {
    "fal_net_b": (
        (32, 64, 128, 256, 256, 256, 512),
        (64, 64, 128, 128, 128, 256),
        (64, 128, 256, 256, 256),
    ),
    "tiny": ((8, 16, 16, 32, 32, 32, 32), (8, 16, 16, 16, 16, 16), (16, 16, 32, 32, 32)),
}

_NAMES: dict[str, str | None] = {
    r"^0\.conv(\d)\.0\.": r"encoder.levels.\1.entry.",
    r"^0\.conv(\d)_1\.": r"encoder.levels.\1.",
    **{rf"^1\._convs\.{2 * k}\.conv\.": f"decoder.entries.{5 - k}." for k in range(6)},
    **{rf"^1\._convs\.{2 * k + 1}\.conv\.": f"decoder.exits.{5 - k}." for k in range(6)},
    r"^1\._convs\.12\.": "decoder.head.",
}


@dataclass(frozen=True)
class FalNetConfig(DisparityConfig):
    architecture: str = "fal_net_b"
    height: int = 375
    width: int = 1242
    stage: int = 1
    padding: str = "reflect"  # of the decoder. The authors' own weights need `zeros`.
    # The toolbox weights the left mirror term by the right view's mask and greatest depth too.
    toolbox_mirror: bool = True

    FREE = frozenset({"padding", "toolbox_mirror"})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.architecture not in WIDTHS:
            raise UserError(f"this method's encoder must be one of {', '.join(WIDTHS)}")
        if min(self.height, self.width) <= 32:
            raise UserError("height and width must be above 32")
        if self.stage not in (1, 2):
            raise UserError(f"FAL-Net has stages 1 and 2, and not {self.stage}")
        if self.padding not in ("reflect", "zeros"):
            raise UserError(f"padding must be reflect or zeros, not {self.padding}")


def synthesis_loss(method: FalNet, plan: Plan, model: nn.Module, batch: Batch, epoch: int) -> Terms:
    """Stage 1: the left view's disparities rebuild the right view."""
    source, target = batch["image_aug"], batch["other_aug"]
    logits = model(source, stage="left")["logits"]
    terms = method.synthesis_terms(source, target, logits, _rho(batch), batch, plan, method.mean)

    disparity = batch["baseline_ratio"].view(-1, 1, 1, 1) * method.disparity_of(logits)
    terms["smooth"] = disparity_smoothness(disparity, batch["image"])
    method.show_disparity(batch, "mono", disparity, batch["image"])
    return weighted(terms, plan.weights)


def mirror_loss(method: FalNet, plan: Plan, model: nn.Module, batch: Batch, epoch: int) -> Terms:
    """Stage 2: each view rebuilds the other, and follows the teacher where the other is blind.

    Every pair here is the left view's, then the right view's. `ask_teacher` has seen the batch.
    """
    views = batch["image_aug"], batch["other_aug"]
    logits = [values.float() for values in model(*views, stage="both")["logits"]]
    rightwards = _rho(batch)[:, None] * method.disparities
    shifts = rightwards, -rightwards

    # Distributions [B, N, H, W] over the disparities: in each view, and moved into the other
    chosen = [values.softmax(1) for values in logits]
    moved = [synthesis_weights(*pair) for pair in zip(logits, shifts, strict=True)]

    # A pixel that the other camera also sees is reached by both views' distributions.
    visible = [
        (coverage(chosen[other], shifts[other]) * coverage(moved[own], shifts[other])).clamp(max=1)
        for own, other in ((0, 1), (1, 0))
    ]
    blind = [(1 - visible[own]) / batch["greatest_taught"][own] for own in (0, 1)]
    if method.config.toolbox_mirror:
        blind[0] = (1 - visible[0]) * blind[1]

    by_view = {}
    for own, other, plain in ((1, 0, batch["other"]), (0, 1, batch["image"])):  # the last is shown
        rebuilt = blend_shifted(views[own], moved[own], shifts[own])
        rebuilt = views[other].lerp(rebuilt, visible[other])
        terms = rebuilding_terms(rebuilt, views[other], batch, plan, method.mean)

        disparity = batch["baseline_ratio"].view(-1, 1, 1, 1) * method.expectation(chosen[own])
        depth = batch["focal_baseline"].view(-1, 1, 1, 1) / disparity
        terms["smooth_both"] = disparity_smoothness(disparity, plain)
        terms["mirror"] = (blind[own] * (depth - batch["taught"][own]).abs()).mean()
        terms["visible"] = visible[own].mean()
        method.show_disparity(batch, "mono", disparity, plain)
        by_view[own] = terms

    show(batch, "mask", mask=visible[0])
    stacked = {name: torch.stack([by_view[0][name], by_view[1][name]]) for name in by_view[0]}
    batch["by_view"] = {name: values.detach() for name, values in stacked.items()}
    sums = {name: values.sum() for name, values in stacked.items()}
    return weighted(sums | {"visible": sums["visible"] / 2}, plan.weights)


@torch.no_grad()
def ask_teacher(model: Any, batches: list[Batch], gather: Gather) -> None:
    """Leave the teacher's depth of both views [2, B, 1, H, W], and the global batch's greatest."""
    for batch in map(to_floats, batches):
        disparities = model(batch["image_aug"], batch["other_aug"], stage="teacher")["disparities"]
        focal_baseline = batch["focal_baseline"] / batch["baseline_ratio"]
        batch["taught"] = focal_baseline.view(-1, 1, 1, 1) / disparities

    greatest = gather(torch.stack([batch["taught"].flatten(1).amax(1) for batch in batches]))
    for batch in batches:
        batch["greatest_taught"] = greatest.amax(0)


def _rho(batch: Batch) -> Tensor:
    """Return the pixels [B] that one pixel of a level's disparity moves, as in the original."""
    width = batch["image"].shape[-1]
    rho: Tensor = batch["baseline_ratio"] * (width - 1) / width
    return rho


class Level(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.entry = Conv(inputs, width, 3, stride, 1)
        self.conv1, self.conv2 = (Conv(width, width, 3, padding=1, bias=False) for _ in range(2))
        for conv in (self.entry, self.conv1, self.conv2):
            nn.init.kaiming_normal_(conv.weight)
        nn.init.zeros_(self.entry.get_parameter("bias"))

    def forward(self, values: Tensor) -> Tensor:
        values = F.elu_(self.entry(values.contiguous(memory_format=torch.channels_last)))
        return F.elu_(values + self.conv2(F.elu_(self.conv1(values))))


class Encoder(nn.Module):
    def __init__(self, widths: Sequence[int], max_disparity: float) -> None:
        super().__init__()
        self.plane = max_disparity / 100  # the second level reads a channel of this one value
        inputs = [3, widths[0] + 1, *widths[1:-1]]
        self.levels = nn.ModuleList(Level(inputs[k], widths[k], 2 if k else 1) for k in range(7))

    def forward(self, images: Tensor) -> list[Tensor]:
        """[B, 3, H, W] -> seven maps, at strides 1 to 64."""
        first, *others = self.levels
        features = [first(images)]
        values = F.pad(features[0], (0, 0, 0, 0, 0, 1), value=self.plane)
        for level in others:
            values = level(values)
            features.append(values)
        return features


class Decoder(nn.Module):
    """Its lists run from the finest level to the coarsest."""

    def __init__(self, widths: Sequence[Sequence[int]], levels: int, padding: Padding) -> None:
        super().__init__()
        skips, enlarged, joined = widths
        below = [*joined, skips[-1]]
        self.entries = nn.ModuleList(
            Block(below[k], enlarged[k], bias=False, padding=padding) for k in range(6)
        )
        self.exits = nn.ModuleList([Conv3x3(enlarged[0] + skips[0], levels, False, padding)])
        self.exits.extend(
            Block(enlarged[k] + skips[k], joined[k - 1], padding=padding) for k in range(1, 6)
        )
        self.head = Conv(levels, levels, 1)

    def forward(self, features: list[Tensor]) -> Any:
        """The encoder's maps -> logits [B, N, H, W]."""
        values = features[-1]
        for level in reversed(range(6)):
            values = self.entries[level](values, features[level].shape[-2:])
            values = self.exits[level](torch.cat([values, features[level]], 1))
        return self.head(values)


class FalNet(DisparityModel):
    config: FalNetConfig

    model_type = "fal_net"
    config_class = FalNetConfig
    paper = "FAL-Net"
    default_backbone = "fal_net_b"
    starts_from_imagenet = False
    follows_calibration = True
    keeps_size = True
    plan_settings = frozenset()
    loss_weights: ClassVar = SYNTHESIS_WEIGHTS | {"smooth_both": 0.0016, "mirror": 1.0}

    def __init__(self, config: FalNetConfig) -> None:
        super().__init__(config, KITTI_MEAN)
        widths = WIDTHS[config.architecture]
        self.encoder = Encoder(widths[0], config.max_disparity)
        self.decoder = Decoder(widths, config.levels, cast(Padding, config.padding))
        if config.stage == 2:  # as a part of the model, the teacher is in every checkpoint
            parts = copy.deepcopy([self.encoder, self.decoder])
            self.teacher = nn.Sequential(*parts).requires_grad_(False)

    def needs(self) -> Needs:
        return Needs(("other",), left_first=True, smallest_side=33)

    def logits(self, image: Tensor, other: Tensor | None = None, output: str = "") -> Any:
        return self.decoder(self.encoder(image - self.mean))

    def training_pass(self, stage: str, image: Tensor, other: Any, **inputs: Any) -> dict[str, Any]:
        if stage == "left":
            return {"logits": self.logits(image)}
        if stage == "both":  # mirrored, a right view looks like a left one
            left, right = self.logits(torch.cat([image, other.flip(-1)])).chunk(2)
            return {"logits": [left, right.flip(-1)]}

        # The teacher sees each view the other way round, which moves its errors to the other side.
        logits = self.teacher(torch.cat([image.flip(-1), other]) - self.mean)
        left, right = self.disparity_of(logits).chunk(2)
        return {"disparities": torch.stack([left.flip(-1), right])}

    def stages(self, plan: Plan) -> list[Stage]:
        parameters = [*self.encoder.parameters(), *self.decoder.parameters()]
        groups = [Group("all", parameters, plan.lr_drops)]
        if self.config.stage == 1:
            return [Stage(groups, functools.partial(synthesis_loss, self, plan))]
        return [Stage(groups, functools.partial(mirror_loss, self, plan), ask_teacher)]

    @classmethod
    def from_library(cls, source: str, pretrained: bool, settings: Mapping[str, Any]) -> None:
        if settings.get("stage") == 2:
            raise UserError("FAL-Net's stage 2 goes on from stage 1: give that model as --weights")

    def continued(self, **changes: Any) -> Self:
        model = type(self)(dataclasses.replace(self.config, **changes))
        model.provenance = self.provenance
        model.load_authors(rename(self.state_dict(), {r"^teacher\.": None}), "--weights")
        return model

    @classmethod
    def from_authors(
        cls, tensors: Mapping[str, Tensor], source: str | Path
    ) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        if "0.conv0_1.conv1.weight" not in tensors:
            return None
        return rename(tensors, _NAMES), {"architecture": "fal_net_b"}

    def load_authors(self, tensors: Mapping[str, Tensor], source: str | Path) -> None:
        """In stage 2, the teacher starts from the same weights."""
        teacher = rename(tensors, {r"^encoder\.": "teacher.0.", r"^decoder\.": "teacher.1."})
        super().load_authors({**tensors, **teacher} if self.config.stage == 2 else tensors, source)


MODEL = FalNet
