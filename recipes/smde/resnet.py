"""A ResNet encoder with trainable batch norm and torchvision's tensor names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor, nn

from common.nn.convolution import Conv
from common.nn.pooling import pool_stem
from common.nn.resnet import ARCHITECTURES
from common.weights import load_strictly

# The toolbox's names for a ResNet's first layers and its stages, behind any prefix
TOOLBOX_RESNET: dict[str, str | None] = {
    r"\.layers?0\.0\.": ".conv1.",
    r"\.layers?0\.1\.": ".bn1.",
    r"\.layers1\.1\.": ".layer1.",
    r"\.layers(\d)\.": r".layer\1.",
}


class ResNetEncoder(nn.Module):
    def __init__(self, architecture: str, frames: int = 1, stages: int = 4) -> None:
        super().__init__()
        kind, depths, inputs = ARCHITECTURES[architecture]
        self.conv1 = nn.Conv2d(3 * frames, inputs, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(inputs)
        self.channels = [inputs]

        for stage, depth in enumerate(depths[:stages]):
            width = self.channels[0] << stage
            outputs = width * kind.expansion
            blocks = []
            for index in range(depth):
                stride = 2 if stage and not index else 1
                shortcut = None
                if stride > 1 or inputs != outputs:
                    projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
                    shortcut = nn.Sequential(projection, nn.BatchNorm2d(outputs))
                blocks.append(kind(inputs, width, stride, shortcut))
                inputs = outputs
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
            self.channels.append(inputs)

        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                module.__class__ = Conv  # torchvision's blocks offer no choice of convolution
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, images: Tensor) -> list[Tensor]:
        """[B, 3 * frames, H, W] -> the stem's map and each stage's, at strides 2 to 32."""
        stem = self.bn1(self.conv1(images))
        # Pooling and ReLU commute, and so the pose network need not keep the first map.
        values = pool_stem(stem).relu_()
        features = [F.relu(stem, inplace=not stem.requires_grad)]
        del stem
        for stage in range(1, len(self.channels)):
            values = self.get_submodule(f"layer{stage}")(values)
            features.append(values)
        return features

    def load_trunk(self, tensors: Mapping[str, Tensor], source: str) -> None:
        """Load a whole ResNet's tensors, less the stages that this one lacks."""
        absent = tuple(f"layer{stage}." for stage in range(len(self.channels), 5))
        used = {name: tensor for name, tensor in tensors.items() if not name.startswith(absent)}
        load_with_counters(self, used, source)


def load_with_counters(
    module: nn.Module, tensors: Mapping[str, Tensor], source: str | Path
) -> None:
    """Load strictly, but for batch norm's counters, which older files lack."""
    state = module.state_dict()
    counters = {name: state[name] for name in state if name.endswith("num_batches_tracked")}
    load_strictly(module, counters | dict(tensors), source)


def trunk_of(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a torchvision or timm ResNet's tensors without the classifier."""
    return {
        name: tensor for name, tensor in tensors.items() if re.match(r"(conv1|bn1|layer\d)\.", name)
    }
