"""OCFD-Net (Zhou and Dong, ACM Multimedia 2022): a choice of disparities, and a fine residual."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from common.errors import UserError
from common.nn.convolution import Conv
from common.nn.resnet import ARCHITECTURES, architecture_of
from common.weights import rename

from ..convolution import Conv3x3
from ..decoders import skip_at, skip_levels
from ..disparities import (
    KITTI_MEAN,
    SYNTHESIS_WEIGHTS,
    DisparityConfig,
    DisparityModel,
    rebuilding_terms,
)
from ..geometry import blend_shifted, coverage, in_view, shift_rows, synthesis_weights, visibility
from ..loss import ColourError, Perceptual, disparity_smoothness, weighted
from ..model import Needs
from ..resnet import TOOLBOX_RESNET, ResNetEncoder, trunk_of
from ..stages import Batch, Group, Plan, Stage, Terms, show
from .monodepth2 import part_of

_DILATIONS = 3, 6, 12, 18, 24

_NAMES: dict[str, str | None] = {
    r"^0\.": "encoder.",
    **TOOLBOX_RESNET,
    r"^1\._convs\.(\d)\.atrous_conv\.": r"decoder.dense.branches.\1.",
    r"\.first_bn\.": ".0.",
    **{rf"\.aconv_sequence\.{k}\.": f".{k + 1}." for k in (1, 2, 4)},
    r"^1\._convs\.5\.0\.": "decoder.dense.join.0.",
    r"^1\._convs\.7\.conv\.conv\.": "decoder.exits.4.",
    **{rf"^1\._convs\.{6 + 2 * k}\.conv\.": f"decoder.entries.{4 - k}." for k in range(5)},
    **{rf"^1\._convs\.{7 + 2 * k}\.conv\.": f"decoder.exits.{4 - k}." for k in range(5)},
    r"^1\._convs\.16\.conv\.": "decoder.head.",
}


@dataclass(frozen=True)
class OcfdNetConfig(DisparityConfig):
    architecture: str = "resnet50"
    height: int = 384
    width: int = 1280
    residual_range: float = 10.0  # metres, half of them to either side of the coarse depth

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.architecture not in ARCHITECTURES:
            raise UserError(f"this method's encoder must be one of {', '.join(ARCHITECTURES)}")
        if min(self.height, self.width) <= 32:
            raise UserError("height and width must be above 32")
        if not 0 <= self.residual_range < 1000:
            raise UserError("residual_range must be from 0 to below 1000")


def coarse_to_fine_loss(
    method: OcfdNet, plan: Plan, model: nn.Module, batch: Batch, epoch: int
) -> Terms:
    """The disparities rebuild the other view, and the residual the image where both cameras see it.

    `model` is `method` as prepared for the hardware. Only it may run the network.
    """
    outputs = model(batch["image_aug"], stage="depth")
    image, other, logits = batch["image"], batch["other"], outputs["logits"].float()
    baseline, focal_baseline, ratio = (
        batch[name].view(-1, 1, 1, 1) for name in ("baseline", "focal_baseline", "baseline_ratio")
    )

    # The coarse depth. As in the original, a disparity d moves (W - 1) / W * d pixels.
    width = image.shape[-1]
    shifts = (-baseline.sign() * ratio * (width - 1) / width).view(-1, 1) * method.disparities
    weights = synthesis_weights(logits, shifts)
    rebuilt = blend_shifted(batch["image_aug"], weights, shifts)
    terms = rebuilding_terms(rebuilt, batch["other_aug"], batch, plan, method.mean)
    disparity = ratio * method.disparity_of(logits)
    terms["smooth"] = disparity_smoothness(disparity, image)

    # The fine depth's terms reach only the residual.
    depth = (focal_baseline / disparity.detach() + outputs["residual"]).clamp(0.001, 150)
    shift = batch["intrinsics"][:, 0, 0].view(-1, 1, 1, 1) * baseline / depth
    covered = coverage(weights, -shifts).clamp(max=1)
    mask = in_view(shift) * covered * _visibility(disparity, is_right=baseline > 0)

    error = ColourError(image - method.mean)(shift_rows(other, shift) - method.mean)
    terms["photometric"] = (mask * error).mean()
    terms["smooth_fine"] = disparity_smoothness(focal_baseline / depth, image, 1, 2 - mask)
    terms["visible"] = mask.mean()

    method.show_disparity(batch, "coarse", disparity, image)
    show(batch, "depth", depth=depth)
    show(batch, "signed", residual=outputs["residual"])
    show(batch, "mask", mask=mask)
    return weighted(terms, plan.weights)


def _visibility(disparity: Tensor, is_right: Tensor) -> Tensor:
    def as_left(values: Tensor) -> Tensor:
        return torch.where(is_right, values.flip(-1), values)

    return as_left(visibility(as_left(disparity.detach()), 2, 42, slack=1))


class DenseDilations(nn.Module):
    """Each dilated branch reads the input and all the branches before it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList()
        inputs = width
        for dilation in _DILATIONS:
            is_first = inputs == width
            branch = nn.Sequential(
                nn.Identity() if is_first else nn.BatchNorm2d(inputs, 1.1e-5, momentum=0.01),
                nn.ReLU(),
                Conv(inputs, width, 1, bias=False),
                nn.BatchNorm2d(width, momentum=0.01),
                nn.ReLU(inplace=True),
                Conv3x3(width, width // 2, False, "zeros", dilation),
            )
            self.branches.append(branch)
            inputs += width // 2
        self.join = nn.Sequential(Conv3x3(inputs, width, False, "zeros"), nn.ELU(inplace=True))

    def forward(self, values: Tensor) -> Any:
        for branch in self.branches:
            values = torch.cat([values, branch(values)], 1)
        return self.join(values)


class DilatedDecoder(nn.Module):
    """Monodepth2's levels, of which the coarsest ends in `DenseDilations` in place of its ELU."""

    def __init__(self, skips: Sequence[int], widths: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.entries, self.exits = skip_levels(skips, widths)
        self.exits[4] = Conv3x3(widths[4] + skips[3], widths[4])
        self.dense = DenseDilations(widths[4])
        self.head = Conv3x3(widths[0], outputs)

    def forward(self, features: list[Tensor], size: Sequence[int]) -> Any:
        """The encoder's maps -> [B, outputs, H, W]."""
        values = features[-1]
        for level in reversed(range(5)):
            values = self.exits[level](self.entries[level](values), *skip_at(level, features, size))
            if level == 4:
                values = self.dense(values)
        return self.head(values)


class OcfdNet(DisparityModel):
    config: OcfdNetConfig
    encoder: ResNetEncoder

    model_type = "ocfd_net"
    config_class = OcfdNetConfig
    paper = "OCFD-Net"
    default_backbone = "resnet50"
    perceptual_option = "perceptual_resnet"
    follows_calibration = True
    plan_settings = frozenset()
    loss_weights: ClassVar = {
        **SYNTHESIS_WEIGHTS,
        **dict.fromkeys(Perceptual.TERMS, 0.1),
        "photometric": 1.0,
        "smooth_fine": 0.001,
    }

    def __init__(self, config: OcfdNetConfig) -> None:
        super().__init__(config, KITTI_MEAN)
        widths = (16, 16, 16, 32, 32) if config.architecture == "tiny" else (64, 64, 64, 128, 256)
        self.encoder = ResNetEncoder(config.architecture)
        self.decoder = DilatedDecoder(self.encoder.channels, widths, config.levels + 1)

    def needs(self) -> Needs:
        return Needs(("other",), smallest_side=33)

    def training_pass(self, stage: str, image: Tensor, other: Any, **inputs: Any) -> dict[str, Any]:
        """[B, 3, H, W] -> `logits` [B, N, H, W], and a `residual` [B, 1, H, W] in metres."""
        pixels = ((image - self.mean) / 0.225).contiguous(memory_format=torch.channels_last)
        maps = self.decoder(self.encoder(pixels), image.shape[-2:])
        logits, last = maps.split([self.config.levels, 1], 1)
        residual = self.config.residual_range * (last.float().sigmoid() - 0.5)
        return {"logits": logits, "residual": residual}

    def depth(self, image: Tensor, other: Tensor | None, output: str) -> Tensor:
        outputs = self.training_pass("depth", image, other)
        coarse = self.focal_baseline / self.disparity_of(outputs["logits"])
        return torch.clamp(coarse + outputs["residual"], 0.001, 100_000.0)

    def stages(self, plan: Plan) -> list[Stage]:
        groups = [Group("all", list(self.parameters()), plan.lr_drops)]
        return [Stage(groups, functools.partial(coarse_to_fine_loss, self, plan))]

    @classmethod
    def read_backbone(
        cls, tensors: Mapping[str, Tensor], source: str
    ) -> tuple[str, dict[str, Tensor]]:
        return architecture_of(tensors, source), trunk_of(tensors)

    def load_backbone(self, tensors: Mapping[str, Tensor], source: str) -> None:
        self.encoder.load_trunk(tensors, source)

    @classmethod
    def from_authors(
        cls, tensors: Mapping[str, Tensor], source: str | Path
    ) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        if "1._convs.0.atrous_conv.aconv_sequence.1.weight" not in tensors:
            return None
        ours = rename(tensors, _NAMES)
        return ours, {"architecture": architecture_of(part_of(ours, "encoder"), source)}


MODEL = OcfdNet
