"""Decoders and their pieces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.nn.convolution import Conv

from .convolution import Conv3x3
from .geometry import move


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: bool = False, **convolution: Any) -> None:
        super().__init__()
        self.conv = Conv3x3(inputs, outputs, **convolution)
        self.norm = nn.BatchNorm2d(outputs) if norm else nn.Identity()

    def forward(
        self, values: Tensor, size: Sequence[int] | None = None, skip: Tensor | None = None
    ) -> Tensor:
        """With `size`, enlarge `values` to it first, and join `skip` to them."""
        return F.elu_(self.norm(self.conv(values, size, skip)))


class Gate(nn.Module):
    """Squeeze and excitation: weights each channel by what the whole map holds."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.squeeze = nn.Linear(width, width // 16, bias=False)
        self.excite = nn.Linear(width // 16, width, bias=False)

    def forward(self, values: Tensor) -> Tensor:
        weights: Tensor = self.excite(self.squeeze(values.mean((2, 3))).relu()).sigmoid()
        return values * weights[..., None, None]


class Tail(nn.Module):
    """From stride 2 to the image's size, at half the width."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.entry = Block(inputs, inputs // 2)
        self.exit = Block(inputs // 2, inputs // 2)

    def forward(self, values: Tensor, size: Sequence[int]) -> Tensor:
        result: Tensor = self.exit(self.entry(values), size)
        return result


def skip_levels(skips: Sequence[int], widths: Sequence[int]) -> tuple[nn.ModuleList, nn.ModuleList]:
    """Return each level's block before its enlargement, and the one that also reads its skip.

    `skips` and `widths` run from the finest level to the coarsest.
    """
    inputs, extra = [*widths[1:], skips[-1]], [0, *skips[:-1]]
    entries = nn.ModuleList(Block(a, b) for a, b in zip(inputs, widths, strict=True))
    exits = nn.ModuleList(
        Block(width + skip, width) for width, skip in zip(widths, extra, strict=True)
    )
    return entries, exits


def skip_at(
    level: int, features: list[Tensor], size: Sequence[int]
) -> tuple[Sequence[int], Tensor | None]:
    """Return the size that a level enlarges to, and the encoder's map of that size, if any."""
    if level == 0:
        return size, None
    return features[level - 1].shape[-2:], features[level - 1]


def sigmoid_heads(widths: Sequence[int]) -> nn.ModuleList:
    return nn.ModuleList(Conv3x3(width, 1) for width in widths)


def apply_heads(heads: nn.ModuleList, maps: Sequence[Tensor], scales: int) -> list[Tensor]:
    """Maps from the finest on -> the first `scales` sigmoids [B, 1, h, w], in float32."""
    return [heads[scale](maps[scale]).float().sigmoid() for scale in range(scales)]


class SkipDecoder(nn.Module):
    """Monodepth2's U-Net half. `widths` and `skips` run from the finest level to the coarsest."""

    def __init__(self, skips: Sequence[int], widths: Sequence[int], scales: int) -> None:
        super().__init__()
        self.entries, self.exits = skip_levels(skips, widths)
        self.heads = sigmoid_heads(widths[:scales])

    def forward(self, features: list[Tensor], size: Sequence[int], scales: int) -> list[Tensor]:
        """The encoder's maps -> sigmoids [B, 1, H / 2^s, W / 2^s] for s below `scales`."""
        values, sigmoids = features[-1], []
        for level in reversed(range(len(self.entries))):
            values = self.entries[level](values)
            values = self.exits[level](values, *skip_at(level, features, size))
            if level < scales:
                sigmoids.append(self.heads[level](values).float().sigmoid())
        return sigmoids[::-1]


def _offset_head(width: int) -> nn.Sequential:
    last = Conv3x3(width, 2, bias=False)
    nn.init.zeros_(last.weight)
    return nn.Sequential(
        Conv(2 * width, width, 1, bias=False), nn.BatchNorm2d(width), nn.ELU(inplace=True), last
    )


class FusionLevel(nn.Module):
    """SDFA: adds the decoder's map to the encoder's after moving each by learned offsets.

    Released weights depend on `style`: the skip's norm, the enlargement and the order of the
    offsets' input.
    """

    def __init__(self, inputs: int, skip: int, width: int, style: str) -> None:
        super().__init__()
        self.sdfa_style = style == "sdfa_net"
        self.entry, self.skip = Block(inputs, width), Block(skip, width, norm=self.sdfa_style)
        self.up_offset = _offset_head(width)
        self.raw_offset = _offset_head(width)
        self.distilled_offset = _offset_head(width)
        self.exit = Block(width, width)

    def forward(self, values: Tensor, skip: Tensor, distilled: bool) -> tuple[Tensor, Tensor]:
        """The coarser map and the encoder's [B, C, h, w] -> [B, width, h, w], and the offsets."""
        values, skip = self.entry(values), self.skip(skip)
        if self.sdfa_style:
            up = F.interpolate(values, skip.shape[-2:], mode="bilinear", align_corners=True)
            both = torch.cat([skip, up], 1)
        else:
            up = F.interpolate(values, skip.shape[-2:])
            both = torch.cat([up, skip], 1)
        offsets = (self.distilled_offset if distilled else self.raw_offset)(both)
        fused = move(up, self.up_offset(both)) + move(skip, offsets)
        return self.exit(fused.contiguous(memory_format=torch.channels_last)), offsets.detach()


class FusionDecoder(nn.Module):
    """Three fusion levels and a plain one, raw or distilled. `widths` run from coarse to fine."""

    def __init__(
        self, skips: Sequence[int], widths: Sequence[int], outputs: int, style: str
    ) -> None:
        super().__init__()
        inputs = [skips[-1], *widths]
        self.levels = nn.ModuleList(
            FusionLevel(inputs[k], skips[-2 - k], widths[k], style) for k in range(3)
        )
        self.entry, self.exit = Block(widths[2], widths[3]), Block(widths[3], widths[3])
        self.raw_head = Conv3x3(widths[3], outputs)
        self.distilled_head = Conv3x3(widths[3], outputs)

    def forward(
        self,
        views: list[list[Tensor]],
        size: Sequence[int],
        distilled: bool = False,
        between: Callable[[int, list[Tensor]], list[Tensor]] | None = None,
    ) -> tuple[list[Tensor], Tensor]:
        """Each view's four maps -> its logits [B, N, H, W]; and the first view's finest offsets.

        Views pass one by one, each with its own batch statistics. `between` may change their maps
        after each level.
        """
        maps = [features[-1] for features in views]
        for index, level in enumerate(self.levels):
            fused = [
                level(values, view[-2 - index], distilled)
                for values, view in zip(maps, views, strict=True)
            ]
            maps = [values for values, _ in fused]
            maps = between(index, maps) if between else maps
        head = self.distilled_head if distilled else self.raw_head
        return [head(self.exit(self.entry(values), size)) for values in maps], fused[0][1]

    def parameter_sets(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """Return the parameters that the raw branch uses, and those of the distilled one alone."""
        named = list(self.named_parameters())
        raw = [parameter for name, parameter in named if "distilled" not in name]
        return raw, [parameter for name, parameter in named if "distilled" in name]
