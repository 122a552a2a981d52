"""torchvision's ResNet as a feature extractor, with frozen batch norm folded into its weights."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from ..errors import UserError
from ..weights import rename
from .convolution import convolve, is_cpu_fp32, plainly
from .pooling import pool_stem

# Block, blocks per stage, width of the stem. `tiny` is for demos, and has no pretrained weights.
ARCHITECTURES: dict[str, tuple[type[BasicBlock | Bottleneck], tuple[int, ...], int]] = {
    "tiny": (BasicBlock, (1, 1, 1, 1), 16),
    "resnet18": (BasicBlock, (2, 2, 2, 2), 64),
    "resnet34": (BasicBlock, (3, 4, 6, 3), 64),
    "resnet50": (Bottleneck, (3, 4, 6, 3), 64),
    "resnet101": (Bottleneck, (3, 4, 23, 3), 64),
}

# A CPU's allocator reuses the first stage's maps of this many pixels, and maps larger ones anew.
_CPU_PIXELS = 500_000

_TRANSFORMERS_NAMES: dict[str, str | None] = {
    r"^resnet\.": "",
    r"^embedder\.embedder\.convolution": "conv1",
    r"^embedder\.embedder\.normalization": "bn1",
    **{rf"^encoder\.stages\.{stage}\.layers": f"layer{stage + 1}" for stage in range(4)},
    **{rf"layer\.{index}\.convolution": f"conv{index + 1}" for index in range(3)},
    **{rf"layer\.{index}\.normalization": f"bn{index + 1}" for index in range(3)},
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}
_TORCHVISION_NAMES: dict[str, str | None] = {
    r"num_batches_tracked$": None,
    r"^(?!conv1\.|bn1\.|layer\d\.)": None,  # a classifier, or SwAV's projection head and prototypes
    r"bn(\d)\.": r"conv\1.norm_",
    r"downsample\.0\.": "downsample.",
    r"downsample\.1\.": "downsample.norm_",
}


class FoldedConv(nn.Conv2d):
    """A convolution followed by batch norm with fixed statistics, computed as one convolution."""

    norm_weight: Tensor
    norm_bias: Tensor
    norm_running_mean: Tensor
    norm_running_var: Tensor

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int) -> None:
        super().__init__(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
        nn.init.kaiming_normal_(self.weight, mode="fan_out", nonlinearity="relu")
        identity = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}
        for name, value in identity.items():
            self.register_buffer(f"norm_{name}", torch.full((outputs,), value))

    def forward(self, input: Tensor) -> Tensor:
        scale = self.norm_weight * torch.rsqrt(self.norm_running_var + 1e-5)
        bias = self.norm_bias - self.norm_running_mean * scale
        weight = self.weight * scale.view(-1, 1, 1, 1)
        return convolve(input, weight, bias, self.stride[0], self.dilation[0])


class FrozenNormResNet(nn.Module):
    def __init__(self, architecture: str, dilated: bool = False) -> None:
        """`dilated` trades the last stage's stride for dilation, and changes no weight."""
        super().__init__()
        kind, depths, inputs = ARCHITECTURES[architecture]
        self.conv1 = FoldedConv(3, inputs, 7, 2)
        widths = [inputs << stage for stage in range(4)]
        self.channels = [width * kind.expansion for width in widths]

        for stage, width in enumerate(widths):
            outputs = self.channels[stage]
            blocks = []
            for index in range(depths[stage]):
                stride = 2 if stage and not index else 1
                shortcut = None
                if stride > 1 or inputs != outputs:
                    shortcut = FoldedConv(inputs, outputs, 1, stride)
                blocks.append(_fold(kind(inputs, width, stride, shortcut, norm_layer=nn.Identity)))
                inputs = outputs
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
        if dilated:
            _dilate(blocks)

    def forward(self, images: Tensor) -> list[Tensor]:
        """[B, 3, H, W] -> the four stages' maps, at strides 4, 8, 16 and 32 (16 if dilated)."""
        images = images.contiguous(memory_format=torch.channels_last)
        batches = [images]
        if is_cpu_fp32(images):
            batches = list(images.split(max(1, _CPU_PIXELS // images[0, 0].numel())))
        parts = [self._first_stage(batch) for batch in batches]
        stages = [torch.cat(parts) if len(parts) > 1 else parts[0]]
        del parts
        for stage in range(2, 5):
            stages.append(self.get_submodule(f"layer{stage}")(stages[-1]))
        return stages

    def _first_stage(self, images: Tensor) -> Tensor:
        pooled = pool_stem(self.conv1(images)).relu_()  # the two commute, and this way is cheaper
        maps: Tensor = self.get_submodule("layer1")(pooled)
        return maps

    @torch.no_grad()
    def calibrate(self, images: Tensor) -> None:
        """Measure an untrained network's statistics on images [B, 3, H, W], layer after layer.

        With the initial 0 and 1 nothing is centred, and the last stage's cells are nearly alike.
        """

        def measure(conv: FoldedConv, inputs: tuple[Tensor, ...]) -> None:
            maps = nn.Conv2d.forward(conv, inputs[0])
            variance, mean = torch.var_mean(maps, (0, 2, 3), correction=0)
            conv.norm_running_mean.copy_(mean)
            # Flat images must not cause huge gains.
            conv.norm_running_var.copy_(variance.clamp(min=1e-3))

        with ExitStack() as hooks, plainly():  # all images in one pass
            for module in self.modules():
                if isinstance(module, FoldedConv):
                    hooks.enter_context(module.register_forward_pre_hook(measure))
            self(images)


def _dilate(blocks: list[nn.Module]) -> None:
    for index, block in enumerate(blocks):
        for conv in block.modules():
            if isinstance(conv, FoldedConv):
                conv.stride = (1, 1)
                if index and conv.kernel_size == (3, 3):
                    conv.dilation = conv.padding = (2, 2)


def _fold(block: nn.Module) -> nn.Module:
    for name, conv in list(block.named_children()):
        if type(conv) is nn.Conv2d:
            sizes = conv.in_channels, conv.out_channels, conv.kernel_size[0], conv.stride[0]
            setattr(block, name, FoldedConv(*sizes))

    # Untrained, with no statistics to normalise by, each block would double the variance.
    last = block.get_submodule("conv3" if isinstance(block, Bottleneck) else "conv2")
    last.get_buffer("norm_weight").fill_(0.25)
    return block


def convert_resnet(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a ResNet's tensors under our names, from torchvision, timm, SwAV or transformers."""
    return rename(rename(tensors, _TRANSFORMERS_NAMES), _TORCHVISION_NAMES)


def architecture_of(tensors: Mapping[str, Tensor], source: str | Path) -> str:
    """Return the architecture that converted tensors belong to."""
    blocks = {
        match.groups() for name in tensors if (match := re.match(r"layer(\d)\.(\d+)\.", name))
    }
    depths = tuple(sum(stage == str(number) for stage, _ in blocks) for number in range(1, 5))
    kind = Bottleneck if "layer1.0.conv3.weight" in tensors else BasicBlock
    for name, layout in ARCHITECTURES.items():
        if layout[:2] == (kind, depths):
            return name
    raise UserError(f"{source}: does not hold a ResNet-18, -34, -50 or -101")
