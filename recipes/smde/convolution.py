"""A 3x3 convolution that trains faster on a CPU, where PyTorch's weight gradient is slow for channels-last maps."""

from __future__ import annotations

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Conv3x3(nn.Conv2d):
    def __init__(
        self, inputs: int, outputs: int, bias: bool = True, padding: Literal["reflect", "zeros"] = "reflect"
    ) -> None:
        super().__init__(inputs, outputs, 3, padding=1, padding_mode=padding, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        """[B, inputs, H, W] -> [B, outputs, H, W]."""
        on_cpu = input.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
        if not (on_cpu and self.training and torch.is_grad_enabled()):
            return super().forward(input)
        output: Tensor = _Convolve.apply(input, self.weight, self.bias, self.padding_mode == "reflect")
        return output


class _Convolve(torch.autograd.Function):
    """It also keeps the input, which the layer before has kept anyway, in place of a padded copy."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor | None, reflect: bool) -> Tensor:
        ctx.reflect = reflect
        ctx.save_for_backward(values, weight)
        return F.conv2d(_pad(values, True), weight, bias) if reflect else F.conv2d(values, weight, bias, padding=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (values, weight), by_values = ctx.saved_tensors, None
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        if ctx.needs_input_grad[0]:
            by_values = F.conv_transpose2d(gradient, weight, padding=0 if ctx.reflect else 1)
            if ctx.reflect:
                by_values = torch.ops.aten.reflection_pad2d_backward(by_values, values, [1] * 4)
        # With all pixels in one list, each of the nine taps is one matrix product with that list moved along.
        maps = _pad(values, ctx.reflect), F.pad(gradient, (0, 2, 0, 2))
        inputs, outputs = (part.permute(0, 2, 3, 1).flatten(0, 2) for part in maps)
        starts = [row * maps[0].shape[-1] + column for row in range(3) for column in range(3)]
        count = len(inputs) - starts[-1]
        taps = torch.stack([outputs[:count].T @ inputs[start : start + count] for start in starts], -1)
        return by_values, taps.unflatten(-1, (3, 3)), outputs.sum(0) if ctx.needs_input_grad[2] else None, None


def _pad(values: Tensor, reflect: bool) -> Tensor:
    return F.pad(values, [1] * 4, mode="reflect" if reflect else "constant")
