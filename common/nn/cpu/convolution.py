"""Convolution of channels-last fp32 maps, with matrix products in place of PyTorch's kernels.

With AVX2, PyTorch's weight gradient reaches a third of the rate of a matrix product, and wide
layers gain from Winograd's algorithm.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from . import winograd

# With AVX-512 PyTorch's own convolutions outrun matrix products, and other CPUs are unmeasured.
# Timing would choose better, but not always alike, and a resumed run must keep its bits.
WINS_HERE = torch.backends.cpu.get_cpu_capability() == "AVX2"

_PATCH_ELEMENTS = 1 << 20  # unfolded at a time, so that they stay in the cache


class Convolve(torch.autograd.Function):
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

        if _suits_winograd(maps, weight, stride * dilation, 128):
            padded, padding = _pad(maps, weight, dilation, reflect)
            result = winograd.convolve(padded, weight, padding)
            return result if bias is None else result.add_(bias[:, None, None])

        is_plain_3x3 = weight.shape[2] == 3 and stride == dilation == 1
        if reflect and is_plain_3x3 and maps.numel() > _PATCH_ELEMENTS:
            return _reflect_edges(maps, weight, bias)

        padded, padding = _pad(maps, weight, dilation, reflect)
        return F.conv2d(padded, weight, bias, stride, padding, dilation)

    @staticmethod
    @torch.amp.autocast("cpu", enabled=False)
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        maps, weight = ctx.saved_tensors
        stride, dilation, reflect = ctx.settings
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        padded, padding = _pad(maps, weight, dilation, reflect)

        by_maps = by_weight = by_bias = None
        if ctx.needs_input_grad[0]:
            by_maps = _input_gradient(maps, gradient, weight, stride, padding, dilation)
            if reflect:
                margin = (padded.shape[3] - maps.shape[3]) // 2
                by_maps = torch.ops.aten.reflection_pad2d_backward(by_maps, maps, [margin] * 4)
        if ctx.needs_input_grad[1]:
            by_weight = weight_gradient(padded, gradient, weight, stride, padding, dilation)
        if ctx.needs_input_grad[2]:
            by_bias = gradient.permute(0, 2, 3, 1).flatten(0, 2).sum(0)
        return by_maps, by_weight, by_bias, None, None, None


def weight_gradient(
    maps: Tensor, gradient: Tensor, weight: Tensor, stride: int, padding: int, dilation: int
) -> Tensor:
    """Return the gradient at `F.conv2d`'s weight, from its input and the gradient at its output."""
    outputs, channels, side, _ = weight.shape
    if _suits_winograd(gradient, weight, stride * dilation, 32):
        return winograd.weight_gradient(maps, gradient, padding)
    if outputs < 32:  # too little arithmetic for each unfolded value
        return conv2d_weight(maps, weight.shape, gradient, stride, padding, dilation).contiguous()

    # A view [N, rows, columns, side, side, C] of the pixels under each output.
    pixels = (F.pad(maps, [padding] * 4) if padding else maps).permute(0, 2, 3, 1)
    reach = dilation * (side - 1) + 1
    windows = pixels.unfold(1, reach, stride).unfold(2, reach, stride)
    patches = windows[..., ::dilation, ::dilation].movedim(3, -1)

    gradient = gradient.permute(0, 2, 3, 1)
    count, rows, columns, _ = gradient.shape
    patch_size = side * side * channels
    total = maps.new_zeros(outputs, patch_size)
    for part in winograd.parts(count, rows, columns, max(1024, _PATCH_ELEMENTS // patch_size)):
        total.addmm_(gradient[part].flatten(0, 2).T, patches[part].reshape(-1, patch_size))
    return total.view(outputs, -1, channels).mT.contiguous().view(weight.shape)


def _input_gradient(
    maps: Tensor, gradient: Tensor, weight: Tensor, stride: int, padding: int, dilation: int
) -> Tensor:
    if _suits_winograd(maps, weight, stride * dilation, 128):
        return winograd.convolve(gradient, weight, padding, transposed=True)
    if weight.shape[2] == stride == 1:
        return (gradient.permute(0, 2, 3, 1) @ weight.flatten(1)).permute(0, 3, 1, 2)
    spare = [(side - 1) % stride for side in maps.shape[2:]]
    return F.conv_transpose2d(gradient, weight, None, stride, padding, spare, 1, dilation)


def _reflect_edges(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Reflect without a padded copy of the maps: pad with zeros, then redo the four edges."""
    result = F.conv2d(maps, weight, bias, padding=1)
    for axis in (2, 3):
        for start, edge in ((0, 0), (-2, -1)):
            strip = F.pad(maps.narrow(axis, start, 2), [1] * 4, mode="reflect")
            result.select(axis, edge).copy_(F.conv2d(strip, weight, bias).select(axis, edge))
    return result


def _suits_winograd(maps: Tensor, weight: Tensor, step: int, least_channels: int) -> bool:
    """The saving goes to transforming tiles if channels are few, and kernels if pixels are."""
    outputs, channels, side, _ = weight.shape
    pixels = len(maps) * maps.shape[2] * maps.shape[3]
    wide = min(outputs, channels) >= least_channels and min(maps.shape[2:]) >= 8
    return side == 3 and step == 1 and wide and 80 * pixels >= outputs * channels


def _pad(maps: Tensor, weight: Tensor, dilation: int, reflect: bool) -> tuple[Tensor, int]:
    """Return the maps with any reflection added, and the padding with zeros that remains."""
    margin = dilation * (weight.shape[2] // 2)
    if reflect:
        return F.pad(maps, [margin] * 4, mode="reflect"), 0
    return maps, margin
