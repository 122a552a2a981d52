"""DIFFNet (Zhou, Greenwood and Taylor, BMVC 2021): all of an HRNet's stages feed its decoder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import UserError
from common.weights import rename

from ..convolution import Conv3x3
from ..decoders import Gate, Tail, apply_heads, sigmoid_heads
from ..resnet import load_with_counters
from .monodepth2 import TRUNK_NAMES, Monodepth2, RelativeConfig

_NAMES: dict[str, str | None] = {
    r"^1\.decoder\.": None,  # every tensor a second time
    **{rf"^1\.convs\.{9 << level}\.": f"decoder.levels.{level}." for level in range(4)},
    r"\.ca\.fc\.0\.": ".gate.squeeze.",
    r"\.ca\.fc\.2\.": ".gate.excite.",
    r"\.conv_se\.": ".conv.",
    r"^1\.convs\.up_x9_0\.conv\.": "decoder.tail.entry.",
    r"^1\.convs\.up_x9_1\.conv\.": "decoder.tail.exit.",
    r"^1\.convs\.dispConvScale(\d)\.conv\.": r"decoder.heads.\1.",
}
_CLASSIFIER = r"^(incre_modules|downsamp_modules|final_layer|classifier)\."


@dataclass(frozen=True)
class DiffNetConfig(RelativeConfig):
    architecture: str = "hrnet_w18"

    ENCODERS = "hrnet_w18", "tiny"
    SIDE_MULTIPLE = 32


class GatedLevel(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.gate = Gate(inputs)
        self.conv = Conv3x3(inputs, outputs, padding="zeros")

    def forward(self, values: Tensor, *skips: Tensor) -> Tensor:
        """The coarser map, and the encoder's [B, C, h, w] -> [B, outputs, h, w]."""
        joined = torch.cat([F.interpolate(values, skips[0].shape[-2:]), *skips], 1)
        return F.relu_(self.conv(self.gate(joined)))


class GatedDecoder(nn.Module):
    """`skips` has the channels at strides 2 to 32, and `widths` at strides 2 to 16."""

    def __init__(self, skips: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        below = [*widths[1:], skips[-1]]
        self.levels = nn.ModuleList(GatedLevel(below[k] + skips[k], widths[k]) for k in range(4))
        self.tail = Tail(widths[0])
        self.heads = sigmoid_heads([widths[0] // 2, *widths[:3]])

    def forward(self, features: list[Any], size: Sequence[int], scales: int) -> list[Tensor]:
        """The encoder's maps -> sigmoids [B, 1, H / 2^s, W / 2^s] for s below `scales`."""
        maps = [features[-1][0]]
        for level in reversed(range(4)):
            maps.insert(0, self.levels[level](maps[0], *features[level]))
        return apply_heads(self.heads, [self.tail(maps[0], size), *maps], scales)


class DiffNet(Monodepth2):
    model_type = "diffnet"
    config_class = DiffNetConfig
    paper = "DIFFNet"
    default_backbone = "hrnet_w18"
    takes_any_backbone = False
    authors_names: ClassVar = TRUNK_NAMES | _NAMES
    authors_marks = ("0.stage2.0.branches.0.0.conv1.weight",)

    def build_depth_network(self) -> None:
        from ..hrnet import HrNetEncoder  # importing timm takes seconds

        encoder = HrNetEncoder(self.config.architecture)
        self.encoder = encoder
        self.decoder = GatedDecoder(encoder.channels, self.widths[1:])

    def encode(self, image: Tensor) -> Any:
        # Released weights depend on raw pixels, although ImageNet's were normalised.
        return self.encoder(image.contiguous(memory_format=torch.channels_last))

    @classmethod
    def read_backbone(
        cls, tensors: Mapping[str, Tensor], source: str
    ) -> tuple[str, dict[str, Tensor]]:
        if cls.authors_marks[0].removeprefix("0.") not in tensors:
            raise UserError(f"{source}: does not hold an HRNet-W18")
        return "hrnet_w18", rename(tensors, {_CLASSIFIER: None})

    def load_backbone(self, tensors: Mapping[str, Tensor], source: str) -> None:
        load_with_counters(self.encoder, tensors, source)

    @classmethod
    def implied_by(cls, tensors: Mapping[str, Tensor], source: str | Path) -> dict[str, Any]:
        return {"architecture": "hrnet_w18"}


MODEL = DiffNet
