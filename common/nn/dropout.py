"""`nn.Dropout`, with cheaper masks on a CPU."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .cpu import masks


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        drops = self.training and 0 < self.p < 1
        if drops and input.is_cpu and not torch.compiler.is_compiling():
            return masks.dropout(input, self.p)
        return super().forward(input)
