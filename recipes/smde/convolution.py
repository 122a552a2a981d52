"""The decoders' 3x3 convolution, which can also stand for the enlargement before it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from common.nn.convolution import (
    Conv,
    convolve,
    has_cpu_route,
    is_plain,
    pad_sides,
    weight_gradient,
)

Padding = Literal["reflect", "zeros"]


class Conv3x3(Conv):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        bias: bool = True,
        padding: Padding = "reflect",
        dilation: int = 1,
    ) -> None:
        super().__init__(inputs, outputs, 3, 1, dilation, dilation, bias=bias, padding_mode=padding)

    def forward(
        self, input: Tensor, size: Sequence[int] | None = None, skip: Tensor | None = None
    ) -> Tensor:
        """[B, inputs, H, W] -> [B, outputs, H, W].

        With `size`, the input is first enlarged to that by repeating pixels, and `skip` joins it as
        further channels.
        """
        if size is None:
            return super().forward(input)

        doubled = tuple(size) == (2 * input.shape[2], 2 * input.shape[3])
        if not doubled or self.padding_mode != "reflect" or self.dilation != (1, 1) or is_plain():
            enlarged = F.interpolate(input, tuple(size))
            return super().forward(enlarged if skip is None else torch.cat([enlarged, skip], 1))
        if skip is None:
            return _convolve_doubled(input, self.weight, self.bias)
        own, skipped = self.weight.split([input.shape[1], skip.shape[1]], 1)
        result = _convolve_doubled(input, own, None)
        return result.add_(convolve(skip, skipped, self.bias, 1, reflect=True))


def _convolve_doubled(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Nine taps on a doubled map meet only four pixels, so their sums can act on the small map."""
    kernel = F.pad(weight.flip(2, 3).transpose(0, 1), [1] * 4)
    kernel = kernel[..., 1:] + kernel[..., :-1]
    kernel = kernel[..., 1:, :] + kernel[..., :-1, :]
    padded = pad_sides(maps, 1, "replicate")  # what reflection comes to, after doubling
    result: Tensor = (_Spread.apply if has_cpu_route(padded) else _spread)(padded, kernel, bias)
    return result


def _spread(padded: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    return F.conv_transpose2d(padded, kernel, bias, stride=2, padding=3)


class _Spread(torch.autograd.Function):
    """`_spread` with the CPU's faster weight gradient."""

    @staticmethod
    def forward(ctx: Any, padded: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(padded, kernel)
        return _spread(padded, kernel, bias)

    @staticmethod
    @torch.amp.autocast("cpu", enabled=False)
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        padded, kernel = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=torch.channels_last)

        by_padded = F.conv2d(gradient, kernel, None, 2, 3)
        by_kernel = weight_gradient(gradient, padded, kernel, 2, 3, 1)
        by_bias = None
        if ctx.needs_input_grad[2]:
            by_bias = gradient.permute(0, 2, 3, 1).flatten(0, 2).sum(0)
        return by_padded, by_kernel, by_bias
