"""ManyDepth (Watson et al., CVPR 2021): Monodepth2 that can also match against an earlier frame.

As in the toolbox, it evaluates and predicts from one frame, and does not train.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from common.nn.convolution import Conv, convolve

from ..decoders import SkipDecoder
from ..geometry import Warp
from ..resnet import ResNetEncoder
from .monodepth2 import (
    DECODER_NAMES,
    NO_POSE,
    SCALES,
    TRUNK_NAMES,
    Monodepth2,
    RelativeConfig,
    normalise,
)

BINS = 96

_NAMES: dict[str, str | None] = {
    r"^0\.(prematching_conv|backprojector)\.": None,  # never used; pixel grids
    r"^[23]\.": None,
    r"^0\.layer1\.1\.": "0.layer1.",
    r"^0\.reduce_conv\.0\.": "0.reduce.",
}


@dataclass(frozen=True)
class ManyDepthConfig(RelativeConfig):
    pose_architecture: str | None = NO_POSE

    SUPERVISIONS = ("mono",)


class Reduction(Conv):
    def forward(self, input: Tensor) -> Tensor:
        """The input may lack the cost volume's channels, which then count as 0."""
        return convolve(input, self.weight[:, : input.shape[1]], self.bias, 1).relu_()


class MatchingEncoder(ResNetEncoder):
    min_depth_bin: Tensor
    max_depth_bin: Tensor

    def __init__(self, architecture: str) -> None:
        super().__init__(architecture)
        self.reduce = Reduction(self.channels[1] + BINS, self.channels[1], 3, padding=1)
        self.register_buffer("min_depth_bin", torch.tensor([0.1]))
        self.register_buffer("max_depth_bin", torch.tensor([20.0]))

    def first_maps(self, images: Tensor) -> list[Tensor]:
        """[B, 3, H, W] -> the maps at strides 2 and 4."""
        stem = self.bn1(self.conv1(images)).relu_()
        return [stem, self.get_submodule("layer1")(F.max_pool2d(stem, 3, 2, 1))]

    def later_maps(self, values: Tensor) -> list[Tensor]:
        """The map at stride 4, with any cost volume behind it -> those at strides 8 to 32."""
        maps = [self.reduce(values)]
        for stage in (2, 3, 4):
            maps.append(self.get_submodule(f"layer{stage}")(maps[-1]))
        return maps[1:]

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.first_maps(images)
        return maps + self.later_maps(maps[-1])

    @torch.no_grad()
    def cost_volume(
        self, own: Tensor, earlier: Tensor, intrinsics: Tensor, motion: Tensor
    ) -> Tensor:
        """Two maps [B, C, h, w] -> their difference [B, BINS, h, w] at each depth.

        It is 0 at pixels that any depth moves out of the earlier frame, or near its border.
        """
        height, width = own.shape[-2:]
        warp = Warp(
            earlier.float(), torch.cat([intrinsics[:, :2] / 4, intrinsics[:, 2:]], 1), motion
        )
        steps = torch.linspace(0, 1, BINS, device=own.device)

        costs = []
        for depth in self.min_depth_bin.lerp(self.max_depth_bin, steps):
            x, y = ((warp.grid(depth) + 1) / 2).unbind(-1)
            x, y = x * (width - 1), y * (height - 1)
            inside = (x >= 2) & (x <= width - 2) & (y >= 2) & (y <= height - 2)
            costs.append((warp(depth) - own).abs().mean(1) * inside)

        volume = F.pad(torch.stack(costs, 1)[..., 2:-2, 2:-2], [2] * 4)
        return volume * (volume > 0).all(1, keepdim=True)


class ManyDepth(Monodepth2):
    encoder: MatchingEncoder

    model_type = "manydepth"
    config_class = ManyDepthConfig
    paper = "ManyDepth"
    instead_of_training = "train --method monodepth2, which it equals but for its cost volume"
    authors_names: ClassVar = _NAMES | TRUNK_NAMES | DECODER_NAMES
    authors_marks = ("0.reduce_conv.0.weight",)

    def build_depth_network(self) -> None:
        self.encoder = MatchingEncoder(self.config.architecture)
        self.decoder = SkipDecoder(self.encoder.channels, self.widths, SCALES)

    def match(
        self, image: Tensor, previous: Tensor, intrinsics: Tensor, motion: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Two frames [B, 3, H, W] -> relative depth [B, 1, H, W], and the cost volume.

        It takes K [B, 3, 3] in pixels, and the motion [B, 3, 4] from `image` to `previous` in the
        network's unit of depth.
        """
        maps = self.encoder.first_maps(normalise(image))
        _, earlier = self.encoder.first_maps(normalise(previous))
        volume = self.encoder.cost_volume(maps[-1], earlier, intrinsics, motion)

        maps += self.encoder.later_maps(torch.cat([maps[-1], volume], 1))
        (sigmoid,) = self.decoder(maps, image.shape[-2:], 1)
        return self.to_depth(sigmoid), volume


MODEL = ManyDepth
