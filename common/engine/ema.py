"""`--ema_decay`: a moving average of the weights, kept in the same shards as they are."""

from __future__ import annotations

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from .backends import Backend

_FILE = "ema.safetensors"


class MovingAverage:
    """It starts as the weights after the first step, like `torch.optim.swa_utils.AveragedModel`."""

    def __init__(self, backend: Backend, decay: float) -> None:
        self._backend, self._decay = backend, decay
        self._shards: dict[str, Tensor] = {}

    @torch.no_grad()
    def update(self) -> None:
        for name, shard in self._backend.shards().items():
            if name in self._shards and shard.is_floating_point():
                self._shards[name].lerp_(shard, 1 - self._decay)
            else:
                self._shards[name] = shard.clone()

    def weights(self) -> dict[str, Tensor]:
        """Return the whole state dict on the CPU. Every process must call this."""
        return self._backend.joined(self._shards or self._backend.shards())

    def save(self, folder: Path) -> None:
        weights = self.weights()
        if self._backend.accelerator.is_main_process:
            save_file(
                {name: tensor.contiguous() for name, tensor in weights.items()}, folder / _FILE
            )

    def load(self, folder: Path) -> None:
        self._shards = self._backend.split(load_file(folder / _FILE))
