"""3x3 convolutions with a quarter of the multiplications.

This is Winograd's F(4x4, 3x3): tiles and kernels are evaluated at 6x6 points, multiplied there,
and interpolated.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# With infinity these are six. Points near 1 keep the rounding error small.
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
_TILES = 256  # worked on at a time, so that they stay in the cache


def _powers(count: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


_INPUT, _KERNEL, _OUTPUT = (
    torch.tensor(np.kron(matrix, matrix), dtype=torch.float32)
    for matrix in (np.linalg.inv(_powers(6)).T, _powers(3), _powers(4).T)
)


def convolve(maps: Tensor, weight: Tensor, padding: int, transposed: bool = False) -> Tensor:
    """`F.conv2d` of channels-last [N, C, H, W] and [O, C, 3, 3], or its transpose."""
    transform = _KERNEL.flip(1) if transposed else _KERNEL
    kernels = (transform @ weight.reshape(-1, 9).T).view(36, *weight.shape[:2])
    if transposed:
        padding = 2 - padding
    else:
        kernels = kernels.mT

    height, width = (side + 2 * padding - 2 for side in maps.shape[2:])
    result = maps.new_empty(len(maps), -(-height // 4), 4, -(-width // 4), 4, kernels.shape[2])
    for part, tiles in _tiles(_INPUT, maps, 6, padding):
        target = result[part].transpose(2, 3)
        target.copy_(_transformed(_OUTPUT, (tiles @ kernels).transpose(0, 1)).view(target.shape))
    result = result.flatten(3, 4).flatten(1, 2)[:, :height, :width].permute(0, 3, 1, 2)
    result = result.contiguous(memory_format=torch.channels_last)
    return result.detach()  # autograd must not take it for a view


def weight_gradient(maps: Tensor, gradient: Tensor, padding: int) -> Tensor:
    """Return [O, C, 3, 3] from a convolution's input and the gradient at its output."""
    total = maps.new_zeros(36, gradient.shape[1], maps.shape[1])
    parts = zip(_tiles(_INPUT, maps, 6, padding), _tiles(_OUTPUT.T, gradient, 4, 0), strict=True)
    for (_, inputs), (_, outputs) in parts:
        total.baddbmm_(outputs.mT, inputs)
    return (total.flatten(1).T @ _KERNEL).view(*total.shape[1:], 3, 3)


def parts(count: int, rows: int, columns: int, most: int) -> Iterator[tuple[slice, slice]]:
    """Cut `count` grids into parts of about `most` cells: runs of grids, or bands of rows."""
    grids = max(1, most // (rows * columns))
    bands = -(-rows * columns // most)
    band = -(-rows // bands)
    for first in range(0, count, grids):
        for row in range(0, rows, band):
            yield slice(first, first + grids), slice(row, row + band)


def _tiles(
    transform: Tensor, maps: Tensor, side: int, padding: int
) -> Iterator[tuple[tuple[slice, slice], Tensor]]:
    """Yield each part's place and transformed tiles [36, tiles, C]. One starts every 4 pixels."""
    count, channels, height, width = maps.shape
    below, right = (padding + (side - length - 2 * padding) % 4 for length in (height, width))
    rows, columns = (
        (length + padding - side) // 4 + 1 for length in (height + below, width + right)
    )
    for images, band in parts(count, rows, columns, _TILES):
        top, bottom = 4 * band.start - padding, 4 * (min(band.stop, rows) - 1) + side - padding
        pixels = maps[images, :, max(top, 0) : bottom].permute(0, 2, 3, 1)
        margins = padding, right, max(-top, 0), max(bottom - height, 0)
        pixels = F.pad(pixels, (0, 0, *margins)) if any(margins) else pixels
        windows = pixels.unfold(1, side, 4).unfold(2, side, 4)
        tiles = windows.movedim(3, -1).reshape(-1, side * side, channels)
        yield (images, band), _transformed(transform, tiles).transpose(0, 1)


def _transformed(transform: Tensor, tiles: Tensor) -> Tensor:
    """[tiles, points, C] -> the same at other points."""
    # A product for each tile is twice as fast as one for all.
    return torch.bmm(transform.expand(len(tiles), -1, -1), tiles)
