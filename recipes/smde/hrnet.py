"""timm's HRNet without its head, which also gives the maps between its stages."""

from __future__ import annotations

from typing import Any

from timm.models.hrnet import HighResolutionModule, HighResolutionNet
from torch import Tensor, nn

from common.nn.convolution import Conv

# The stem's width, the finest branch's, the blocks on a branch, and the modules of stages 2 to 4
_SIZES = {"hrnet_w18": (64, 18, 4, (1, 4, 3)), "tiny": (16, 8, 1, (1, 1, 1))}


class _Module(HighResolutionModule):
    def forward(self, x: list[Tensor]) -> list[Tensor]:
        # timm overwrites the list, which the decoder and activation checkpointing read again.
        return super().forward(list(x))


class HrNetEncoder(nn.Module):
    def __init__(self, architecture: str) -> None:
        super().__init__()
        stem, width, blocks, modules = _SIZES[architecture]
        branches = [width << branch for branch in range(4)]
        self.channels = [stem, 64 + 3 * branches[0], 3 * branches[1], 2 * branches[2], branches[3]]

        layout: dict[str, Any] = {"stem_width": stem}
        layout["stage1"] = _stage("BOTTLENECK", 1, blocks, [stem])
        for number, count in enumerate(modules, 2):
            layout[f"stage{number}"] = _stage("BASIC", count, blocks, branches[:number])
        for name, child in HighResolutionNet(layout, head="none").named_children():
            self.add_module(name, child)

        for module in self.modules():
            if isinstance(module, nn.Upsample):  # released depth weights depend on this
                module.mode, module.align_corners = "bilinear", True
            elif isinstance(module, HighResolutionModule):
                module.__class__ = _Module
            elif isinstance(module, nn.Conv2d):
                module.__class__ = Conv

    def forward(self, images: Tensor) -> list[list[Tensor]]:
        """[B, 3, H, W] -> for each stride from 2 to 32, its maps from the first made."""
        part = self.get_submodule
        first = part("bn1")(part("conv1")(images)).relu_()
        second = part("bn2")(part("conv2")(first)).relu_()
        by_stride = [[first], [second], [], [], []]

        branches = [part("layer1")(second)]
        for stage in (2, 3, 4):
            # A stage goes on with each branch, and starts a new one from the coarsest.
            transitions = part(f"transition{stage - 1}").children()
            inputs = zip(transitions, [*branches, branches[-1]], strict=True)
            branches = part(f"stage{stage}")([layer(values) for layer, values in inputs])
            for maps, values in zip(by_stride[1:], branches, strict=False):
                maps.append(values)
        return by_stride


def _stage(block: str, modules: int, blocks: int, widths: list[int]) -> dict[str, Any]:
    return {
        "block_type": block,
        "num_modules": modules,
        "num_branches": len(widths),
        "num_blocks": [blocks] * len(widths),
        "num_channels": widths,
        "fuse_method": "SUM",
    }
