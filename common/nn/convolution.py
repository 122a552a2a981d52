"""Convolution of channels-last maps. It is `F.conv2d`, by faster routes on some CPUs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cpu import convolution as cpu

weight_gradient = cpu.weight_gradient  # for a recipe's own layers, where `has_cpu_route`

_plain_requests: list[bool] = []


@contextmanager
def plainly() -> Iterator[None]:
    """Take no shortcut meanwhile, so that operations can be counted as papers count them."""
    _plain_requests.append(True)
    try:
        yield
    finally:
        _plain_requests.pop()


def is_plain() -> bool:
    """Compilers and exporters get plain operations too: they fuse them, and fail on shortcuts."""
    return bool(_plain_requests) or torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_cpu_fp32(maps: Tensor) -> bool:
    """Return whether shortcuts may be taken on channels-last maps, in fp32 on a CPU."""
    if is_plain() or not maps.is_cpu or torch.is_autocast_enabled("cpu"):
        return False
    return maps.dtype == torch.float32 and maps.stride(1) == 1


def has_cpu_route(maps: Tensor) -> bool:
    return cpu.WINS_HERE and is_cpu_fp32(maps)


def convolve(
    maps: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int,
    dilation: int = 1,
    reflect: bool = False,
) -> Tensor:
    """[N, C, H, W] -> [N, O, H / stride, W / stride], padded with zeros or by reflection."""
    if has_cpu_route(maps):
        result: Tensor = cpu.Convolve.apply(maps, weight, bias, stride, dilation, reflect)
        return result

    margin = dilation * (weight.shape[2] // 2)
    if reflect:
        return F.conv2d(pad_sides(maps, margin, "reflect"), weight, bias, stride, 0, dilation)
    return F.conv2d(maps, weight, bias, stride, margin, dilation)


def pad_sides(maps: Tensor, margin: int, mode: str) -> Tensor:
    """`F.pad` on all four sides of [N, C, H, W], which keeps channels-last on a GPU too."""
    if maps.is_cpu or is_plain() or maps.stride(1) != 1:
        return F.pad(maps, [margin] * 4, mode=mode)

    # CUDA's padding gives a contiguous tensor, so it is told that the channels are the last axis.
    padded = F.pad(maps.permute(0, 2, 3, 1), [0, 0, *[margin] * 4], mode=mode)
    return padded.permute(0, 3, 1, 2)


class Conv(nn.Conv2d):
    """`nn.Conv2d` through `convolve`: square, ungrouped, and padded by half its kernel."""

    def forward(self, input: Tensor) -> Tensor:
        reflect = self.padding_mode == "reflect"
        return convolve(input, self.weight, self.bias, self.stride[0], self.dilation[0], reflect)
