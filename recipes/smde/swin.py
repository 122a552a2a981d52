"""Swin as a dense encoder, with the stride-2 stem of SDFA-Net and TiO-Depth."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.swin_transformer import PatchMerging, SwinTransformerBlock

from common.errors import UserError
from common.weights import rename

# Width of the stem, blocks and heads per stage. `tiny` is for demos and tests, and has no
# pretrained weights.
ARCHITECTURES = {
    "tiny": (16, (1, 1, 2, 1), (1, 1, 2, 4)),
    "swin_t": (96, (2, 2, 6, 2), (3, 6, 12, 24)),
    "swin_s": (96, (2, 2, 18, 2), (3, 6, 12, 24)),
}
WINDOW = 7

_MICROSOFT_NAMES: dict[str, str | None] = {
    r"relative_position_index$|attn_mask$|^(norm|head)\.": None,
    r"^patch_embed\.proj\.": "stem.",
    r"^patch_embed\.norm\.": "stem_norm.",
    r"^layers\.(\d)\.blocks\.": r"stages.\1.",
    r"^layers\.(\d)\.downsample\.": r"merges.\1.",
    r"^norm(\d)\.": r"norms.\1.",
    r"\.mlp\.fc1\.": ".mlp.0.",
    r"\.mlp\.fc2\.": ".mlp.3.",
}


class WindowAttention(nn.Module):
    """Released weights need padding before the roll (unlike timm), and small maps rolled too."""

    def __init__(
        self, width: int, window: list[int], shift: list[int], heads: int, **dropouts: Any
    ) -> None:
        super().__init__()
        self.heads, self.shift = heads, shift[0]
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        table = nn.init.trunc_normal_(torch.empty((2 * WINDOW - 1) ** 2, heads), std=0.02)
        self.relative_position_bias_table = nn.Parameter(table)

    def forward(self, values: Tensor) -> Tensor:
        """[B, H, W, C] -> the same shape."""
        _, height, width, channels = values.shape
        values = F.pad(values, (0, 0, 0, -width % WINDOW, 0, -height % WINDOW))
        rows, columns = values.shape[1] // WINDOW, values.shape[2] // WINDOW

        # Each pair of places in a window has the bias of its offset.
        place = torch.arange(WINDOW**2, device=values.device)
        place = place // WINDOW * (2 * WINDOW - 1) + place % WINDOW
        bias = self.relative_position_bias_table.T[None, :, place[:, None] - place + place[-1]]
        if self.shift:
            values = values.roll((-self.shift, -self.shift), (1, 2))
            # Only the last row and column of windows join what the roll has brought from the
            # opposite edge.
            y, x = (
                torch.arange(side, device=values.device) >= side - self.shift
                for side in values.shape[1:3]
            )
            region = _windows((2 * y[:, None] + x)[None, ..., None])
            apart = torch.where(region != region.mT, -100.0, 0.0)
            bias = bias + apart.repeat(values.shape[0], 1, 1)[:, None]

        projected = self.qkv(_windows(values)).unflatten(-1, (3, self.heads, -1))
        q, k, v = projected.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype).contiguous())
        # The ONNX exporter needs the copy.
        mixed = mixed.transpose(1, 2).clone(memory_format=torch.contiguous_format)

        # Put the windows back, and undo the roll and the padding.
        values = self.proj(mixed.flatten(2)).view(-1, rows, columns, WINDOW, WINDOW, channels)
        values = values.transpose(2, 3).flatten(3, 4).flatten(1, 2)
        values = values.roll((self.shift, self.shift), (1, 2)) if self.shift else values
        return values[:, :height, :width].clone()  # FSDP's hooks are not safe on a view


def _windows(values: Tensor) -> Tensor:
    """[B, H, W, C] -> [B * windows, 49, C]."""
    tiled = values.unflatten(2, (-1, WINDOW)).unflatten(1, (-1, WINDOW))
    return tiled.transpose(2, 3).flatten(3, 4).flatten(0, 2)


class SwinEncoder(nn.Module):
    def __init__(self, architecture: str, drop_path: float) -> None:
        super().__init__()
        stem, depths, heads = ARCHITECTURES[architecture]
        self.channels = [stem << stage for stage in range(4)]
        # Released weights depend on this: ImageNet's 4x4 kernel, at half its stride.
        self.stem, self.stem_norm = nn.Conv2d(3, stem, 4, 2, 1), nn.LayerNorm(stem)
        self.stages = nn.ModuleList(nn.Sequential() for _ in depths)
        for stage, blocks in enumerate(self.stages):
            for index in range(depths[stage]):
                earlier_blocks = sum(depths[:stage]) + index
                block = SwinTransformerBlock(
                    self.channels[stage],
                    heads[stage],
                    window_size=[WINDOW] * 2,
                    shift_size=[index % 2 * (WINDOW // 2)] * 2,
                    stochastic_depth_prob=drop_path * earlier_blocks / (sum(depths) - 1),
                    attn_layer=WindowAttention,
                )
                blocks.add_module(str(index), block)
        self.merges = nn.ModuleList(PatchMerging(width) for width in self.channels[:-1])
        self.norms = nn.ModuleList(nn.LayerNorm(width) for width in self.channels)

    def forward(self, images: Tensor) -> list[Tensor]:
        """[B, 3, H, W] -> four maps [B, C, h, w], at strides 2 to 16 after padding to fours."""
        images = F.pad(images, (0, -images.shape[-1] % 4, 0, -images.shape[-2] % 4))
        maps = self.stem(images.contiguous(memory_format=torch.channels_last))
        values = self.stem_norm(maps.permute(0, 2, 3, 1))
        features = []
        for stage, blocks in enumerate(self.stages):
            values = blocks(self.merges[stage - 1](values) if stage else values)
            features.append(self.norms[stage](values).permute(0, 3, 1, 2))
        return features


def convert_swin(
    tensors: Mapping[str, Tensor], source: str | Path
) -> tuple[str, dict[str, Tensor]]:
    """Return a Microsoft or timm Swin's architecture, and its tensors under our names."""
    ours = rename(tensors, _MICROSOFT_NAMES)
    if "merges.3.norm.weight" in ours:  # timm counts a merge with the stage after it
        ours = rename(ours, {rf"^merges\.{stage + 1}\.": f"merges.{stage}." for stage in range(3)})
    blocks = {
        match.groups() for name in ours if (match := re.match(r"stages\.(\d)\.(\d+)\.", name))
    }
    depths = tuple(sum(stage == str(number) for stage, _ in blocks) for number in range(4))
    for name, layout in ARCHITECTURES.items():
        if layout[1] == depths:
            return name, ours
    raise UserError(f"{source}: does not hold a Swin-T or Swin-S in Microsoft's or timm's layout")
