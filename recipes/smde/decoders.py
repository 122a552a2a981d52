"""Decoders and their pieces."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .geometry import move


def conv3x3(inputs: int, outputs: int, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect", bias=bias)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: bool = False) -> None:
        super().__init__()
        self.conv, self.norm = conv3x3(inputs, outputs), nn.BatchNorm2d(outputs) if norm else nn.Identity()

    def forward(self, values: Tensor) -> Tensor:
        return F.elu_(self.norm(self.conv(values)))


class SkipDecoder(nn.Module):
    """Monodepth2's U-Net half. `widths` and `skips` run from the finest level to the coarsest."""

    def __init__(self, skips: Sequence[int], widths: Sequence[int], scales: int) -> None:
        super().__init__()
        inputs, extra = [*widths[1:], skips[-1]], [0, *skips[:-1]]
        self.entries = nn.ModuleList(Block(a, b) for a, b in zip(inputs, widths, strict=True))
        self.exits = nn.ModuleList(Block(width + skip, width) for width, skip in zip(widths, extra, strict=True))
        self.heads = nn.ModuleList(conv3x3(width, 1) for width in widths[:scales])

    def forward(self, features: list[Tensor], size: Sequence[int], scales: int) -> list[Tensor]:
        """The encoder's maps -> sigmoids [B, 1, H / 2^s, W / 2^s] for s below `scales`."""
        values, sigmoids = features[-1], []
        for level in reversed(range(len(self.entries))):
            values = F.interpolate(self.entries[level](values), features[level - 1].shape[-2:] if level else size)
            values = self.exits[level](torch.cat([values, features[level - 1]], 1) if level else values)
            if level < scales:
                sigmoids.append(self.heads[level](values).float().sigmoid())
        return sigmoids[::-1]


def _offset_head(width: int) -> nn.Sequential:
    last = conv3x3(width, 2, bias=False)
    nn.init.zeros_(last.weight)
    return nn.Sequential(nn.Conv2d(2 * width, width, 1, bias=False), nn.BatchNorm2d(width), nn.ELU(inplace=True), last)


class FusionLevel(nn.Module):
    """SDFA: adds the decoder's map to the encoder's after moving each by learned offsets.

    Released weights depend on `style`: the skip's norm, the enlargement and the order of the offsets' input.
    """

    def __init__(self, inputs: int, skip: int, width: int, style: str) -> None:
        super().__init__()
        self.sdfa_style = style == "sdfa_net"
        self.entry, self.skip = Block(inputs, width), Block(skip, width, norm=self.sdfa_style)
        self.up_offset, self.raw_offset, self.distilled_offset = (_offset_head(width) for _ in range(3))
        self.exit = Block(width, width)

    def forward(self, values: Tensor, skip: Tensor, distilled: bool) -> tuple[Tensor, Tensor]:
        """The coarser level's map and the encoder's [B, C, h, w] -> [B, width, h, w] and the skip's offsets."""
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
