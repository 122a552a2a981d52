"""PackNet (Guizilini et al., CVPR 2020): 3-D convolutions fold detail into channels, and back."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.nn.convolution import Conv

from ..convolution import Conv3x3
from .monodepth2 import SCALES, Monodepth2, RelativeConfig


class Size(NamedTuple):
    widths: tuple[int, ...]  # at strides 1 to 32
    blocks: tuple[int, ...]  # before the packing to strides 4 to 32
    features: int  # of each 3-D convolution
    groups: int  # of each norm
    pose_widths: tuple[int, ...]


SIZES = {
    "packnet": Size(
        (64, 64, 64, 128, 256, 512), (2, 2, 3, 3), 8, 16, (16, 32, 64, 128, *[256] * 3)
    ),
    "tiny": Size((4, 4, 8, 16, 16, 32), (1, 1, 1, 1), 2, 2, (8, 16, 16, 32, 32, 32, 32)),
}

_NAMES: dict[str, str | None] = {
    r"^0\.pre_calc\.": "encoder.stem.",
    **{rf"^0\.conv{k + 1}\.": f"encoder.stages.{k}." for k in range(5)},
    **{rf"^0\.pack{k + 1}\.": f"encoder.packs.{k}." for k in range(5)},
    **{rf"^1\.unpack{k + 1}\.": f"decoder.unpacks.{k}." for k in range(5)},
    **{rf"^1\.iconv{k + 1}\.": f"decoder.exits.{k}." for k in range(5)},
    **{rf"^1\.disp{k + 1}_layer\.conv1\.": f"decoder.heads.{k}." for k in range(SCALES)},
    **{rf"^3\.conv{k + 1}\.": f"pose_encoder.layers.{k}." for k in range(7)},
    r"^3\.pose_pred\.": "pose_head.",
    r"\.conv3d\.": ".lift.",
    r"\.conv3\.": ".shortcut.",
    r"\.conv\.": ".unit.",
    r"\.conv_base\.": ".conv.",
    r"\.normalize\.": ".norm.",
}


@dataclass(frozen=True)
class PackNetConfig(RelativeConfig):
    architecture: str = "packnet"
    min_depth: float = 0.5
    max_depth: float = 0.0  # no limit

    ENCODERS = SIZES
    SIDE_MULTIPLE = 32


class Unit(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, size: Size) -> None:
        super().__init__()
        self.conv = Conv(inputs, outputs, kernel, padding=kernel // 2)
        self.norm = nn.GroupNorm(size.groups, outputs)

    def forward(self, values: Tensor) -> Tensor:
        return F.elu_(self.norm(self.conv(values.contiguous(memory_format=torch.channels_last))))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: Size) -> None:
        super().__init__()
        self.conv1 = Unit(inputs, outputs, 3, size)
        self.conv2 = Unit(outputs, outputs, 3, size)
        self.shortcut = Conv(inputs, outputs, 1)
        self.norm = nn.GroupNorm(size.groups, outputs)

    def forward(self, values: Tensor) -> Tensor:
        return F.elu_(self.norm(self.conv2(self.conv1(values)) + self.shortcut(values)))


class Lift(nn.Conv3d):
    """Reads the channels as a third axis, and gives several features of each."""

    def __init__(self, size: Size) -> None:
        super().__init__(1, size.features, 3, padding=1)

    def forward(self, input: Tensor) -> Tensor:
        """[B, C, h, w] -> [B, features * C, h, w]."""
        return super().forward(input.contiguous()[:, None]).flatten(1, 2)


class Pack(nn.Module):
    def __init__(self, width: int, kernel: int, size: Size) -> None:
        super().__init__()
        self.lift = Lift(size)
        self.unit = Unit(4 * size.features * width, width, kernel, size)

    def forward(self, values: Tensor) -> Any:
        """[B, width, h, w] -> [B, width, h / 2, w / 2]."""
        return self.unit(self.lift(F.pixel_unshuffle(values, 2)))


class Unpack(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: Size) -> None:
        super().__init__()
        self.unit = Unit(inputs, 4 * outputs // size.features, 3, size)
        self.lift = Lift(size)

    def forward(self, values: Tensor) -> Tensor:
        """[B, inputs, h, w] -> [B, outputs, 2 h, 2 w]."""
        return F.pixel_shuffle(self.lift(self.unit(values)), 2)


class PackingEncoder(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        widths = size.widths
        self.stem = Unit(3, widths[0], 5, size)
        self.stages = nn.ModuleList([Unit(widths[0], widths[1], 7, size)])
        for (inputs, width), count in zip(itertools.pairwise(widths[1:]), size.blocks, strict=True):
            blocks = [Residual(width if k else inputs, width, size) for k in range(count)]
            self.stages.append(nn.Sequential(*blocks))
        self.packs = nn.ModuleList(
            Pack(width, 3 if k else 5, size) for k, width in enumerate(widths[1:])
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        """[B, 3, H, W] -> six maps, at strides 1 to 32."""
        features = [self.stem(images)]
        for stage, pack in zip(self.stages, self.packs, strict=True):
            features.append(pack(stage(features[-1])))
        return features


class UnpackingDecoder(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        widths = size.widths[1:]  # of the levels at strides 1 to 16
        below = [*widths[1:], widths[-1]]
        self.unpacks = nn.ModuleList(Unpack(below[k], widths[k], size) for k in range(5))
        self.exits = nn.ModuleList(
            Unit(widths[k] + size.widths[k] + (k < SCALES - 1), widths[k], 3, size)
            for k in range(5)
        )
        self.heads = nn.ModuleList(Conv3x3(width, 1, padding="zeros") for width in widths[:SCALES])

    def forward(self, features: list[Tensor], size: Sequence[int], scales: int) -> list[Tensor]:
        """The encoder's maps -> sigmoids [B, 1, H / 2^s, W / 2^s] for s below `scales`."""
        values = features[-1]
        sigmoids: list[Tensor] = []
        for level in reversed(range(5)):
            parts = [self.unpacks[level](values), features[level]]
            if sigmoids:  # a level also reads the inverse depth of the one before
                parts.append(F.interpolate(2 * sigmoids[0], scale_factor=2.0))
            values = self.exits[level](torch.cat(parts, 1))
            if level < SCALES:
                sigmoids.insert(0, self.heads[level](values).float().sigmoid())
        return sigmoids[:scales]


class PoseEncoder(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        pairs = itertools.pairwise((6, *size.pose_widths))
        for (inputs, width), kernel in zip(pairs, (7, 5, 3, 3, 3, 3, 3), strict=True):
            conv = nn.Conv2d(inputs, width, kernel, 2, kernel // 2)
            self.layers.append(nn.Sequential(conv, nn.GroupNorm(size.groups, width), nn.ReLU()))

    def forward(self, pair: Tensor) -> list[Tensor]:
        """[B, 6, H, W] -> its one map, at stride 128."""
        return [self.layers(pair)]


class PackNet(Monodepth2):
    model_type = "packnet"
    config_class = PackNetConfig
    paper = "PackNet"
    default_backbone = "packnet"
    starts_from_imagenet = False
    takes_any_backbone = False
    authors_names: ClassVar = _NAMES
    authors_marks = ("0.pack1.conv3d.weight",)

    def __init__(self, config: PackNetConfig) -> None:
        super().__init__(config)
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d):
                nn.init.xavier_uniform_(module.weight)
                nn.init.zeros_(module.get_parameter("bias"))

        # That gives a first turn of about a degree, which skews depth for longer than a demo runs.
        if self.is_tiny and self.has_motion:
            nn.init.xavier_uniform_(self.pose_head.get_parameter("weight"), gain=0.03)

    def build_depth_network(self) -> None:
        size = SIZES[self.config.architecture]
        self.encoder = PackingEncoder(size)
        self.decoder = UnpackingDecoder(size)

    def build_pose_network(self) -> None:
        size = SIZES[self.config.architecture]
        self.pose_encoder = PoseEncoder(size)
        self.pose_head = nn.Conv2d(size.pose_widths[-1], 6, 1)

    def encode(self, image: Tensor) -> Any:
        return self.encoder(image)  # raw pixels

    @classmethod
    def implied_by(cls, tensors: Mapping[str, Tensor], source: str | Path) -> dict[str, Any]:
        return {"architecture": "packnet"}


MODEL = PackNet
