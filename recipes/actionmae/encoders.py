"""The paper's encoders of single frames: a ResNet, and convolutions along a skeleton's joints."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.nn.convolution import Conv, convolve
from common.nn.dropout import Dropout
from common.nn.pooling import pool_stem
from common.nn.recompute import recomputed

from .config import ActionMaeConfig

# Size -> name, blocks per stage, bottlenecks or not, width of the stem. `micro` has no pretrained
# weights.
RESNETS = {
    "micro": ("micro", (1, 1, 1), False, 16),
    "tiny": ("resnet18", (2, 2, 2, 2), False, 64),
    "small": ("resnet34", (3, 4, 6, 3), False, 64),
    "base": ("resnet50", (3, 4, 6, 3), True, 64),
    "large": ("resnet101", (3, 4, 23, 3), True, 64),
    "huge": ("resnet152", (3, 8, 36, 3), True, 64),
}
# The activations of this many input pixels are reused by the allocator, not mapped anew.
_CPU_PIXELS = 8 * 224 * 224


class ConvNorm(nn.Module):
    """A convolution and its batch norm, which inference folds into one convolution."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = Conv(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        nn.init.kaiming_normal_(self.conv.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, maps: Tensor) -> Tensor:
        conv, norm = self.conv, self.norm
        if self.training or torch.is_grad_enabled():
            return norm(conv(maps))
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        weight, bias = conv.weight * scale.view(-1, 1, 1, 1), norm.bias - norm.running_mean * scale
        return convolve(maps, weight, bias, conv.stride[0])


class Residual(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = width * (4 if bottleneck else 1)
        shapes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        self.convs = nn.ModuleList(ConvNorm(*shape) for shape in shapes)
        same = stride == 1 and inputs == self.outputs
        self.shortcut = nn.Identity() if same else ConvNorm(inputs, self.outputs, 1, stride)

    def forward(self, maps: Tensor) -> Tensor:
        branch = maps
        for index, conv in enumerate(self.convs):
            branch = conv(branch.relu_() if index else branch)
        return branch.add_(self.shortcut(maps)).relu_()


class Stem(ConvNorm):
    def forward(self, maps: Tensor) -> Tensor:
        return pool_stem(super().forward(maps)).relu_()  # the two commute, and this way is cheaper


class ResNet(nn.Module):
    """The function of torchvision's and timm's ResNets, up to the pooled features."""

    def __init__(self, config: ActionMaeConfig) -> None:
        super().__init__()
        self.config = config
        _, depths, bottleneck, stem = RESNETS[config.size]
        self.stages, self.channels = nn.ModuleList([Stem(3, stem, 7, 2)]), stem
        for stage, depth in enumerate(depths):
            blocks = []
            for index in range(depth):
                stride = 2 if stage and not index else 1
                blocks.append(Residual(self.channels, stem << stage, stride, bottleneck))
                self.channels = blocks[-1].outputs
            self.stages.append(nn.Sequential(*blocks))

    def forward(self, images: Tensor) -> Tensor:
        """[F, 3, H, W] -> [F, channels]."""
        parts = [images]
        if not self.training and images.is_cpu and not torch.compiler.is_compiling():
            parts = list(images.split(max(1, _CPU_PIXELS // images.shape[2:].numel())))
        return torch.cat([self._pool(part) for part in parts])

    def _pool(self, maps: Tensor) -> Tensor:
        # The input's layout picks the kernels. Weights stay contiguous, which sharding needs.
        layout = torch.channels_last if self.config.channels_last else torch.contiguous_format
        maps = maps.contiguous(memory_format=layout)
        for stage in self.stages:
            if self.config.checkpoint_stages and self.training:
                maps = recomputed(stage, stage, maps)
            else:
                maps = stage(maps)
        return maps.mean((2, 3))


class SkeletonEncoder(nn.Module):
    def __init__(self, config: ActionMaeConfig) -> None:
        super().__init__()
        self.channels = width = config.width
        self.embedding = nn.Linear(3, width)
        self.convs = nn.ModuleList(
            nn.Conv1d(width, width, 3) for _ in range(config.skeleton_layers)
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(config.skeleton_layers))
        self.dropout = Dropout(config.dropout)

    def forward(self, joints: Tensor) -> Tensor:
        """[F, J, 3] -> [F, channels]."""
        layers, count = len(self.convs), joints.shape[1]
        # Each layer costs two joints. If none would be left, the first layers are padded, and five
        # or six remain.
        padded = 0 if count > 2 * layers else layers - max(count - 5, 0) // 2
        features = self.embedding(joints).mT
        for index, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            features = norm(conv(F.pad(features, (1, 1)) if index < padded else features))
            if index < layers - 1:
                features = features.relu() if index % 2 else self.dropout(features.relu())
        return features.mean(2)
