"""HR-Depth (Lyu et al., AAAI 2021): Monodepth2 with a nested decoder, for high resolutions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.nn.convolution import Conv

from ..decoders import Block, Gate, Tail, apply_heads, sigmoid_heads
from .monodepth2 import TRUNK_NAMES, Monodepth2, RelativeConfig

# Node (row, column) has stride 2^(row + 1). Column 0 is the encoder; these run in order.
NODES = [(row, column) for column in range(1, 5) for row in range(5 - column)]


def _node_names(index: int, row: int, column: int) -> dict[str, str | None]:
    below, own, node = f"X_{row + 1}{column - 1}", f"X_{row}{column}", f"decoder.nodes.{index}"
    return {
        rf"^{below}_Conv_0\.conv\.": f"{node}.halve.",
        rf"^{below}_Conv_1\.conv\.": f"{node}.exit.",
        rf"^{own}_downsample\.conv\.": f"{node}.narrow.",
        rf"^{own}_attention\.fc\.0\.": f"{node}.gate.squeeze.",
        rf"^{own}_attention\.fc\.2\.": f"{node}.gate.excite.",
        rf"^{own}_attention\.conv_se\.": f"{node}.narrow.",
    }


_NAMES: dict[str, str | None] = {
    r"^1\.decoder\.": None,  # every tensor a second time
    r"^1\.convs\.": "",
    r"^X_0[0-3]_Conv_0\.": None,  # never used
    r"^X_04_Conv_0\.conv\.": "decoder.tail.entry.",
    r"^X_04_Conv_1\.conv\.": "decoder.tail.exit.",
    r"^dispConvScale(\d)\.conv\.": r"decoder.heads.\1.",
    r"^IN_(\d)_Conv\.conv\.": r"decoder.adapters.\1.",
}
for _index, _place in enumerate(NODES):
    _NAMES |= _node_names(_index, *_place)


@dataclass(frozen=True)
class HrDepthConfig(RelativeConfig):
    height: int = 384
    width: int = 1280
    adapters: bool = False  # the toolbox's 1x1 convolutions, even where the encoder's widths fit

    SIDE_MULTIPLE = 32


class Node(nn.Module):
    """Joins the enlarged node below to all earlier ones of its row. A row's last one is gated."""

    def __init__(self, width: int, column: int, encoded: int, is_last: bool) -> None:
        super().__init__()
        joined = column * width + encoded
        self.halve = Block(2 * width, width)
        self.gate = Gate(joined) if is_last else None
        if is_last:
            self.narrow: nn.Module | None = Conv(joined, width, 1)
            self.exit: nn.Module = nn.ReLU(inplace=True)
        elif column > 1:
            self.narrow = Conv(joined, 2 * width, 1, bias=False)
            self.exit = Block(2 * width, width)
        else:
            self.narrow = None
            self.exit = Block(joined, width)

    def forward(self, below: Tensor, *row: Tensor) -> Any:
        """[B, 2 * width, h / 2, w / 2] and the row's [B, C, h, w] -> [B, width, h, w]."""
        below, size = self.halve(below), row[0].shape[-2:]
        if self.narrow is None:
            return self.exit(below, size, row[0])

        joined = torch.cat([F.interpolate(below, size), *row], 1)
        return self.exit(self.narrow(self.gate(joined) if self.gate else joined))


class NestedDecoder(nn.Module):
    def __init__(self, channels: Sequence[int], width: int, adapters: bool) -> None:
        super().__init__()
        encoded = [2 * width, *(width << row for row in range(1, 5))]
        self.adapters = nn.ModuleList()
        if adapters or list(channels) != encoded:
            pairs = zip(channels, encoded, strict=True)
            self.adapters.extend(Conv(inputs, outputs, 1, bias=False) for inputs, outputs in pairs)

        self.nodes = nn.ModuleList(
            Node(width << row, column, encoded[row], row + column == 4) for row, column in NODES
        )
        self.tail = Tail(width)
        self.heads = sigmoid_heads([width // 2, width, 2 * width, 4 * width])

    def forward(self, features: list[Tensor], size: Sequence[int], scales: int) -> list[Tensor]:
        """The encoder's maps -> sigmoids [B, 1, H / 2^s, W / 2^s] for s below `scales`."""
        if self.adapters:
            features = [adapt(level) for adapt, level in zip(self.adapters, features, strict=True)]

        rows = [[level] for level in features]
        for node, (row, column) in zip(self.nodes, NODES, strict=True):
            rows[row].append(node(rows[row + 1][column - 1], *rows[row]))

        ends = [row[-1] for row in rows]
        return apply_heads(self.heads, [self.tail(ends[0], size), *ends], scales)


class HrDepth(Monodepth2):
    config: HrDepthConfig

    model_type = "hr_depth"
    config_class = HrDepthConfig
    paper = "HR-Depth"
    authors_names: ClassVar = TRUNK_NAMES | _NAMES
    authors_marks = ("1.convs.X_04_Conv_0.conv.conv.weight",)

    def build_depth_network(self) -> None:
        width = 8 if self.is_tiny else 32
        self.decoder = NestedDecoder(self.build_encoder(), width, self.config.adapters)

    @classmethod
    def implied_by(cls, tensors: Mapping[str, Tensor], source: str | Path) -> dict[str, Any]:
        has_adapters = "decoder.adapters.0.weight" in tensors
        return super().implied_by(tensors, source) | {"adapters": has_adapters}


MODEL = HrDepth
