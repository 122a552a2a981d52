"""S3D-G, MIL-NCE's video network. Tensors are [B, T, H, W, C]: each layer is channels-last 2-D."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.nn.convolution import convolve

# Each block's widths: the 1x1x1 branch; into and out of each separable branch; the pooled branch.
_BLOCKS = {
    "3b": (64, 96, 128, 16, 32, 32),
    "3c": (128, 128, 192, 32, 96, 64),
    "4b": (192, 96, 208, 16, 48, 64),
    "4c": (160, 112, 224, 24, 64, 64),
    "4d": (128, 128, 256, 24, 64, 64),
    "4e": (112, 144, 288, 32, 64, 64),
    "4f": (256, 160, 320, 32, 128, 128),
    "5b": (256, 160, 320, 32, 128, 128),
    "5c": (384, 192, 384, 48, 128, 128),
}


def in_unit_range(video: Tensor) -> Tensor:
    return video if video.is_floating_point() else video.float().div_(255)


def _is_eager_on_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()


class S3d(nn.Module):
    channels = 1024

    def __init__(self, space_to_depth: bool) -> None:
        super().__init__()
        self.stem = Stem(space_to_depth)
        self.reduce, self.expand, self.gate = Unit(64, 64), separable(64, 192), Gate(192)
        inputs = 192
        for name, widths in _BLOCKS.items():
            self.add_module(f"block_{name}", Block(inputs, widths))
            inputs = widths[0] + widths[2] + widths[4] + widths[5]

    def forward(self, video: Tensor) -> Tensor:
        """[B, T, H, W, 3] in uint8 or 0..1 -> [B, T / 8, H / 32, W / 32, 1024], rounded up."""
        if _is_eager_on_cpu(video) and not (self.stem.norm.training or torch.is_grad_enabled()):
            # One clip's early maps nearly fit in the cache, and a batch's take a gigabyte.
            x = torch.cat([self._early(clip) for clip in video.split(1)])
        else:
            x = self._early(video)
        x = self._blocks(x, "4")
        return self._blocks(max_pool(x, (2, 2, 2), (2, 2, 2)), "5")

    def _early(self, video: Tensor) -> Tensor:
        x = max_pool(self.stem(in_unit_range(video)), (1, 3, 3), (1, 2, 2))
        x = max_pool(self.expand(self.reduce(x)), (1, 3, 3), (1, 2, 2), self.gate)
        return max_pool(self._blocks(x, "3"), (3, 3, 3), (2, 2, 2))

    def _blocks(self, x: Tensor, stage: str) -> Tensor:
        for name, block in self.named_children():
            x = block(x) if name.startswith(f"block_{stage}") else x
        return x


class Unit(nn.Module):
    """A convolution over space or over time, batch norm and ReLU.

    It owns the norm's scale and shift, to fold them into its kernel when statistics are fixed.
    """

    def __init__(self, inputs: int, outputs: int, kernel: tuple[int, int, int] = (1, 1, 1)) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.Conv3d(inputs, outputs, kernel, bias=False).weight.detach())
        self.scale = nn.Parameter(torch.ones(outputs))
        self.shift = nn.Parameter(torch.zeros(outputs))
        self.norm = nn.BatchNorm2d(outputs, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        batch, frames, height, width, _ = x.shape
        if self.weight.shape[2] == 1:
            planes = self._convolve(
                x.flatten(0, 1), self.weight[:, :, 0], 1, (self.weight.shape[3] // 2,) * 2
            )
        else:  # time is the planes' height, and all of space their width
            planes = self._convolve(x.flatten(2, 3), self.weight[..., 0], 1, (1, 0))
        return planes.reshape(batch, frames, height, width, -1)

    def _convolve(
        self, planes: Tensor, kernel: Tensor, stride: int, padding: Sequence[int]
    ) -> Tensor:
        """[N, H, W, C] -> [N, H', W', C']."""
        planes = planes.permute(0, 3, 1, 2)

        def convolved(weight: Tensor, bias: Tensor | None) -> Tensor:
            if kernel.shape[2:] == (2 * padding[0] + 1,) * 2:  # square, and padded by half of it
                return convolve(planes, weight, bias, stride)
            return F.conv2d(planes, weight, bias, stride, padding)

        if self.norm.training:
            normed = self.norm(convolved(kernel, None))
            scale, shift = (
                value.to(normed.dtype)[:, None, None] for value in (self.scale, self.shift)
            )
            return torch.addcmul(shift, normed, scale).relu_().permute(0, 2, 3, 1)
        scale = self.scale * torch.rsqrt(self.norm.get_buffer("running_var") + self.norm.eps)
        shift = self.shift - self.norm.get_buffer("running_mean") * scale
        return convolved(kernel * scale[:, None, None, None], shift).relu_().permute(0, 2, 3, 1)


class Stem(Unit):
    """The first convolution, over space and time at once: its frames are stacked as channels."""

    def __init__(self, space_to_depth: bool) -> None:
        super().__init__(*((24, 64, (2, 4, 4)) if space_to_depth else (3, 64, (3, 7, 7))))
        self.space_to_depth = space_to_depth

    def forward(self, x: Tensor) -> Tensor:
        kernel = self.weight.transpose(1, 2).flatten(1, 2)
        if not self.space_to_depth:
            x = F.pad(x, (0, 0, 0, 0, 0, 0, 1, 1)).unfold(1, 3, 2).transpose(-1, -2).flatten(-2)
            return self._convolve(x.flatten(0, 1), kernel, 2, (3, 3)).unflatten(0, x.shape[:2])
        batch, frames, height, width, _ = x.shape
        # Released weights depend on this order of channels, and on losing the first index of each
        # axis.
        x = x.reshape(batch, frames // 2, 2, height // 2, 2, width // 2, 2, 3)
        x = x.permute(0, 1, 3, 5, 2, 4, 6, 7)

        # Batch statistics include those places; otherwise they need not be computed.
        lost = int(self.norm.training)
        x = F.pad(x.flatten(4), (0, 0, 1 + lost, 2, 1 + lost, 2, lost, 1))
        x = torch.cat([x[:, :-1], x[:, 1:]], -1)
        x = self._convolve(x.flatten(0, 1), kernel, 1, (0, 0)).unflatten(0, x.shape[:2])
        return x[:, lost:, lost:, lost:]


def separable(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(Unit(inputs, outputs, (1, 3, 3)), Unit(outputs, outputs, (3, 1, 1)))


class Gate(nn.Linear):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        """Return a factor [B, 1, 1, 1, C] for each channel of [B, T, H, W, C]."""
        return super().forward(x.mean((1, 2, 3), keepdim=True)).sigmoid()


class Block(nn.Module):
    """Four gated branches. The three 1x1x1 convolutions that read the input are one."""

    def __init__(self, inputs: int, widths: Sequence[int]) -> None:
        super().__init__()
        direct, narrow_1, wide_1, narrow_2, wide_2, pooled = widths
        self.entry_widths = [direct, narrow_1, narrow_2]
        self.entry = Unit(inputs, sum(self.entry_widths))
        self.branch_1, self.branch_2 = separable(narrow_1, wide_1), separable(narrow_2, wide_2)
        self.branch_3 = Unit(inputs, pooled)
        self.gates = nn.ModuleList(Gate(width) for width in (direct, wide_1, wide_2, pooled))

    def forward(self, x: Tensor) -> Tensor:
        direct, first, second = self.entry(x).split(self.entry_widths, -1)
        first, second = self.branch_1(first.contiguous()), self.branch_2(second.contiguous())
        branches = direct, first, second, self.branch_3(max_pool(x, (3, 3, 3), (1, 1, 1)))
        factors = [gate(branch) for gate, branch in zip(self.gates, branches, strict=True)]
        return torch.cat(branches, -1).mul_(torch.cat(factors, -1))


def max_pool(
    x: Tensor, kernel: tuple[int, ...], stride: tuple[int, ...], gate: Gate | None = None
) -> Tensor:
    """Pool T, H and W of a tensor that is not negative.

    A gate's factors are positive, so they can wait until after the pooling.

    Unstrided windows are centred. Released weights depend on strided ones being padded at the end
    alone.
    """
    centred, pooled = max(stride) == 1, x
    if x.requires_grad or not _is_eager_on_cpu(x):
        ends = [(1, 1) if centred else (0, size - 1) for size in reversed(kernel)]
        padded = F.pad(x, [0, 0, *(count for end in ends for count in end)])
        pooled = F.max_pool3d(padded.permute(0, 4, 1, 2, 3), kernel, stride).permute(0, 2, 3, 4, 1)
    else:  # one axis at a time is several times faster on a CPU
        for axis, (size, step) in enumerate(zip(kernel, stride, strict=True), 1):
            if size > 1:
                source = pooled.movedim(axis, 0)
                best = source[::step].clone()
                for offset in (-1, 1) if centred else range(1, size):
                    others = source[offset::step] if offset > 0 else source[:-1]
                    (best[: len(others)] if offset > 0 else best[1:]).clamp_min_(others)
                pooled = best.movedim(0, axis)
    return pooled if gate is None else pooled * gate(x)
