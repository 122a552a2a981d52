"""Any timm or transformers vision model as Monodepth2's encoder."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from common import colour
from common.backbones import Backbone
from common.nn.convolution import Conv


class LibraryEncoder(nn.Module):
    """It gives five maps at strides 2 to 32, as a ResNet does, whatever the backbone's own are."""

    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__()
        self.backbone = Backbone(description)
        self.channels = [32, 64, 128, 256, 512]
        self.stem = nn.Sequential(Conv(3, self.channels[0], 3, 2, 1), nn.ReLU())

        # The last four of its maps, with the finest repeated if it has fewer.
        count = len(self.backbone.channels)
        self.levels = [max(0, level) for level in range(count - 4, count)]
        widths = [self.backbone.channels[level] for level in self.levels]
        self.projections = nn.ModuleList(
            nn.Sequential(nn.GroupNorm(1, width), Conv(width, outputs, 1))
            for width, outputs in zip(widths, self.channels[1:], strict=True)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        """RGB in 0 to 1 [B, 3, H, W] -> five maps."""
        images = colour.normalise(images)
        maps = self.backbone(images)

        features = [self.stem(images)]
        for level, projection in zip(self.levels, self.projections, strict=True):
            size = [(side + 1) // 2 for side in features[-1].shape[2:]]
            features.append(F.interpolate(projection(maps[level]), size, mode="bilinear"))
        return features
