"""A ResNet encoder with trainable batch norm and torchvision's tensor names."""

from __future__ import annotations

import re
from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor, nn

from common.nn.convolution import Conv
from common.nn.pooling import pool_stem
from common.nn.resnet import ARCHITECTURES


class ResNetEncoder(nn.Module):
    def __init__(self, architecture: str, frames: int = 1) -> None:
        super().__init__()
        kind, depths, inputs = ARCHITECTURES[architecture]
        self.conv1 = nn.Conv2d(3 * frames, inputs, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(inputs)
        self.channels = [inputs]

        for stage, depth in enumerate(depths):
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
        """[B, 3 * frames, H, W] -> five maps, at strides 2 to 32."""
        stem = self.bn1(self.conv1(images))
        # Pooling and ReLU commute, and so the pose network need not keep the first map.
        values = pool_stem(stem).relu_()
        features = [F.relu(stem, inplace=not stem.requires_grad)]
        del stem
        for stage in range(1, 5):
            values = self.get_submodule(f"layer{stage}")(values)
            features.append(values)
        return features


def trunk_of(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a torchvision or timm ResNet's tensors without the classifier."""
    return {
        name: tensor for name, tensor in tensors.items() if re.match(r"(conv1|bn1|layer\d)\.", name)
    }
