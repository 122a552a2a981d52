"""The max pooling of a ResNet's stem, which acts on the network's largest map."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .convolution import is_plain


def pool_stem(maps: Tensor) -> Tensor:
    """[N, C, H, W] -> [N, C, H / 2, W / 2].

    Training keeps only where the maxima were: a sixth of the memory that PyTorch keeps.
    """
    if not maps.requires_grad or is_plain():
        return F.max_pool2d(maps, 3, 2, 1)
    pooled: Tensor = _Pool.apply(maps)
    return pooled


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor) -> Tensor:
        pooled, places = F.max_pool2d(maps, 3, 2, 1, return_indices=True)
        ctx.save_for_backward(places.int())
        ctx.like = torch.empty_like(maps, device="meta")
        return pooled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        blank = torch.empty_like(ctx.like, device=gradient.device)
        places = ctx.saved_tensors[0].long()
        return torch.ops.aten.max_pool2d_with_indices_backward(
            gradient, blank, 3, 2, 1, 1, False, places
        )
