"""3x3 convolutions with a quarter of the multiplications, for the CPU. On a GPU, cuDNN picks its own algorithm.

This is Winograd's F(4x4, 3x3): tiles and kernels are evaluated at 6x6 points, multiplied there, and interpolated.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # and infinity. Points near 1 keep the rounding error small
_TILES = 256  # worked on at a time, so that they stay in the cache


def _powers(count: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


_INPUT, _KERNEL, _OUTPUT = (
    torch.tensor(np.kron(matrix, matrix), dtype=torch.float32)
    for matrix in (np.linalg.inv(_powers(6)).T, _powers(3), _powers(4).T)
)


def convolve(maps: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """`F.conv2d`, padded by half the kernel."""
    # With fewer channels, or smaller maps, the transforms cost what the multiplications save.
    channels = 64 if torch.is_grad_enabled() else 128  # the backward pass gains more
    pays = weight.shape[2] == 3 and stride == 1 and maps.shape[1] >= channels and min(maps.shape[2:]) >= 8
    exact = maps.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if pays and exact and maps.is_cpu and maps.stride(1) == 1 and not torch.compiler.is_compiling():
        result = _Winograd.apply(maps, weight)
        return result if bias is None else result.add_(bias[:, None, None])
    return F.conv2d(maps, weight, bias, stride, weight.shape[2] // 2)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(maps, weight)
        return _multiply(maps, _at_points(_KERNEL, weight).mT)

    @staticmethod
    @torch.amp.autocast("cpu", enabled=False)
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        maps, weight = ctx.saved_tensors
        d_maps = _multiply(gradient, _at_points(_KERNEL.flip(1), weight))
        d_kernels = weight.new_zeros(36, *weight.shape[:2])
        for inputs, outputs in zip(_parts(maps), _parts(gradient), strict=True):
            d_kernels.baddbmm_(_tiles(_OUTPUT.T, outputs, 0).mT, _tiles(_INPUT, inputs, 1))
        return d_maps, (_KERNEL.T @ d_kernels.flatten(1)).T.contiguous().view(weight.shape)


def _at_points(transform: Tensor, weight: Tensor) -> Tensor:
    """[O, C, 3, 3] -> [36, O, C]."""
    return (transform @ weight.reshape(-1, 9).T).view(36, *weight.shape[:2])


def _parts(maps: Tensor) -> tuple[Tensor, ...]:
    """[N, C, H, W] -> views [n, H, W, C]."""
    return maps.permute(0, 2, 3, 1).split(max(1, _TILES // (-(-maps.shape[2] // 4) * -(-maps.shape[3] // 4))))


def _tiles(transform: Tensor, part: Tensor, margin: int) -> Tensor:
    """[n, H, W, C] -> [36, tiles, C], from 4x4 tiles with a `margin` around each."""
    _, height, width, channels = part.shape
    side, padded = 4 + 2 * margin, F.pad(part, (0, 0, margin, margin + -width % 4, margin, margin + -height % 4))
    tiles = padded.unfold(1, side, 4).unfold(2, side, 4).permute(4, 5, 0, 1, 2, 3)
    return (transform @ tiles.reshape(side * side, -1)).view(36, -1, channels)


def _multiply(maps: Tensor, kernels: Tensor) -> Tensor:
    """[N, C, H, W] and [36, C, O] -> [N, O, H, W], channels last."""
    (count, _, height, width), outputs = maps.shape, kernels.shape[2]
    result = torch.empty(count, outputs, height, width, memory_format=torch.channels_last, dtype=maps.dtype)
    for part, target in zip(_parts(maps), _parts(result), strict=True):
        tiles = _OUTPUT @ (_tiles(_INPUT, part, 1) @ kernels).flatten(1)
        tiles = tiles.view(4, 4, len(part), -(-height // 4), -1, outputs).permute(2, 3, 0, 4, 1, 5)
        target.copy_(tiles.flatten(3, 4).flatten(1, 2)[:, :height, :width])
    return result
