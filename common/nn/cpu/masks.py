"""Random draws for dropout masks. PyTorch's generator takes longer than the layer that it thins."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

_LEVELS = 1 << 16  # a draw has 16 bits


def dropout(values: Tensor, probability: float) -> Tensor:
    least, gain = threshold(probability)
    kept = draws(np.random.SFC64(next_seed()), values.numel()).view(values.shape) >= least
    return (values * kept).mul_(gain)


def next_seed() -> int:
    """Draw from PyTorch's generator, so that its seed and saved state govern these masks too."""
    return int(torch.randint(1 << 62, ()))


def draws(bits: np.random.BitGenerator, count: int) -> Tensor:
    """Return `count` uniform int16 values."""
    return torch.from_numpy(bits.random_raw(-(-count // 4)).view(np.int16)[:count])


def threshold(probability: float) -> tuple[int, float]:
    """Return the least draw that keeps a value, and the factor that preserves the mean."""
    dropped = min(round(probability * _LEVELS), _LEVELS - 1)
    return dropped - _LEVELS // 2, _LEVELS / (_LEVELS - dropped)
