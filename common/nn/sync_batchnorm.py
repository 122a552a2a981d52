"""Batch norm whose statistics span all processes. PyTorch's own refuses to run on a CPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn


def synchronise_batchnorm(model: nn.Module, device: torch.device) -> int:
    """Replace the model's batch-norm layers, keeping their tensors, and return how many."""
    count = 0
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if type(layer) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
                replacement = nn.SyncBatchNorm.convert_sync_batchnorm(layer)
                if device.type == "cpu":
                    replacement.__class__ = CpuSyncBatchNorm
                setattr(parent, name, replacement)
                count += 1
    return count


class CpuSyncBatchNorm(nn.BatchNorm2d):
    def _check_input_dim(self, input: Tensor) -> None:
        """Any number of trailing dimensions will do."""

    def forward(self, input: Tensor) -> Tensor:
        """[N, C, ...] -> the same shape."""
        if not self.training or not torch.distributed.is_initialized():
            return super().forward(input)
        values = input.float()
        axes = [0, *range(2, input.ndim)]
        shape = [1, -1] + [1] * (input.ndim - 2)

        own_count = values.new_full((1,), values[:, 0].numel())
        sums = _Sum.apply(torch.cat([values.sum(axes), own_count]))
        count = sums[-1].detach().clamp(min=1)  # a sensor that no clip has gives an empty batch
        mean = sums[:-1] / count
        centred = values - mean.view(shape)
        variance = _Sum.apply(centred.square().sum(axes)) / count
        if self.track_running_stats and count > 1:
            _track(self, mean, variance * count / (count - 1))

        output: Tensor = centred * torch.rsqrt(variance + self.eps).view(shape)
        if self.affine:
            output = output * self.weight.view(shape) + self.bias.view(shape)
        return output.to(input.dtype)


@torch.no_grad()
def _track(layer: Any, mean: Tensor, variance: Tensor) -> None:
    layer.num_batches_tracked += 1
    momentum = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
    layer.running_mean.lerp_(mean, momentum)
    layer.running_var.lerp_(variance, momentum)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Sum.forward(ctx, gradient)
