"""Convolution of channels-last maps. It is `F.conv2d`, by faster routes where that runs in fp32 on a CPU.

There PyTorch's weight gradient reaches a third of the rate of a matrix product, and wide layers gain from Winograd.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from . import winograd

_PATCH_ELEMENTS = 1 << 20  # unfolded at a time, so that they stay in the cache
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
    """Compilers and exporters get the plain operations too. They fuse them, and fail on some of the shortcuts."""
    return bool(_plain_requests) or torch.compiler.is_compiling() or torch.jit.is_tracing()


def has_cpu_route(maps: Tensor) -> bool:
    if is_plain() or not maps.is_cpu:
        return False
    return (
        maps.dtype == torch.float32 and maps.stride(1) == 1 and not torch.is_autocast_enabled("cpu")
    )


def convolve(
    maps: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int,
    dilation: int = 1,
    reflect: bool = False,
) -> Tensor:
    """[N, C, H, W] -> [N, O, H / stride, W / stride], padded by half the kernel with zeros or by reflection."""
    if has_cpu_route(maps):
        result: Tensor = _Convolve.apply(maps, weight, bias, stride, dilation, reflect)
        return result
    padded, padding = _pad(maps, weight, dilation, reflect)
    return F.conv2d(padded, weight, bias, stride, padding, dilation)


class Conv(nn.Conv2d):
    """`nn.Conv2d` through `convolve`: square, ungrouped, and padded by half its kernel."""

    def forward(self, input: Tensor) -> Tensor:
        reflect = self.padding_mode == "reflect"
        return convolve(input, self.weight, self.bias, self.stride[0], self.dilation[0], reflect)


class _Convolve(torch.autograd.Function):
    """It keeps the input, which the layer before has kept anyway, in place of a reflected copy."""

    @staticmethod
    def forward(
        ctx: Any,
        maps: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: int,
        dilation: int,
        reflect: bool,
    ) -> Tensor:
        ctx.save_for_backward(maps, weight)
        ctx.settings = stride, dilation, reflect
        direct = not _suits_winograd(maps, weight, stride * dilation, 128)
        if (
            direct
            and reflect
            and weight.shape[2] == 3
            and stride == dilation == 1
            and maps.numel() > _PATCH_ELEMENTS
        ):
            return _reflect_edges(maps, weight, bias)
        padded, padding = _pad(maps, weight, dilation, reflect)
        if direct:
            return F.conv2d(padded, weight, bias, stride, padding, dilation)
        result = winograd.convolve(padded, weight, padding)
        return result if bias is None else result.add_(bias[:, None, None])

    @staticmethod
    @torch.amp.autocast("cpu", enabled=False)
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (maps, weight), (stride, dilation, reflect) = ctx.saved_tensors, ctx.settings
        gradient, (padded, padding) = (
            _channels_last(gradient),
            _pad(maps, weight, dilation, reflect),
        )
        by_maps = by_weight = None
        if ctx.needs_input_grad[0]:
            if _suits_winograd(maps, weight, stride * dilation, 128):
                by_maps = winograd.convolve(gradient, weight, padding, transposed=True)
            elif weight.shape[2] == stride == 1:
                by_maps = (gradient.permute(0, 2, 3, 1) @ weight.flatten(1)).permute(0, 3, 1, 2)
            else:
                spare = [(side - 1) % stride for side in maps.shape[2:]]
                by_maps = F.conv_transpose2d(
                    gradient, weight, None, stride, padding, spare, 1, dilation
                )
            if reflect:
                margin = (padded.shape[3] - maps.shape[3]) // 2
                by_maps = torch.ops.aten.reflection_pad2d_backward(by_maps, maps, [margin] * 4)
        if ctx.needs_input_grad[1]:
            by_weight = weight_gradient(padded, gradient, weight, stride, padding, dilation)
        by_bias = (
            gradient.permute(0, 2, 3, 1).flatten(0, 2).sum(0) if ctx.needs_input_grad[2] else None
        )
        return by_maps, by_weight, by_bias, None, None, None


def weight_gradient(
    maps: Tensor, gradient: Tensor, weight: Tensor, stride: int, padding: int, dilation: int
) -> Tensor:
    """Return the gradient at the weight of `F.conv2d`, from its input and the gradient at its output."""
    outputs, channels, side, _ = weight.shape
    if _suits_winograd(gradient, weight, stride * dilation, 32):
        return winograd.weight_gradient(maps, gradient, padding)
    if outputs < 32:  # too little arithmetic for each unfolded value
        return conv2d_weight(maps, weight.shape, gradient, stride, padding, dilation).contiguous()
    reach, gradient = dilation * (side - 1) + 1, gradient.permute(0, 2, 3, 1)
    pixels = (F.pad(maps, [padding] * 4) if padding else maps).permute(0, 2, 3, 1)
    patches = (
        pixels.unfold(1, reach, stride)
        .unfold(2, reach, stride)[..., ::dilation, ::dilation]
        .movedim(3, -1)
    )
    total = maps.new_zeros(outputs, side * side * channels)
    count, rows, columns, _ = gradient.shape
    for part in winograd.parts(count, rows, columns, max(1024, _PATCH_ELEMENTS // total.shape[1])):
        total.addmm_(gradient[part].flatten(0, 2).T, patches[part].reshape(-1, total.shape[1]))
    return total.view(outputs, -1, channels).mT.contiguous().view(weight.shape)


def _reflect_edges(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A reflecting 3x3 convolution without a padded copy of the maps: pad with zeros, then redo the four edges."""
    result = F.conv2d(maps, weight, bias, padding=1)
    for axis in (2, 3):
        for start, edge in ((0, 0), (-2, -1)):
            strip = F.pad(maps.narrow(axis, start, 2), [1] * 4, mode="reflect")
            result.select(axis, edge).copy_(F.conv2d(strip, weight, bias).select(axis, edge))
    return result


def _suits_winograd(maps: Tensor, weight: Tensor, step: int, least_channels: int) -> bool:
    """With few channels the tiles' transforms cost what the products save, and with few pixels the kernels' do."""
    outputs, channels, side, _ = weight.shape
    pixels = len(maps) * maps.shape[2] * maps.shape[3]
    wide = min(outputs, channels) >= least_channels and min(maps.shape[2:]) >= 8
    return side == 3 and step == 1 and wide and 80 * pixels >= outputs * channels


def _pad(maps: Tensor, weight: Tensor, dilation: int, reflect: bool) -> tuple[Tensor, int]:
    """Return the maps with any reflection added, and the padding with zeros that remains to be done."""
    margin = dilation * (weight.shape[2] // 2)
    return (F.pad(maps, [margin] * 4, mode="reflect"), 0) if reflect else (maps, margin)


def _channels_last(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)
