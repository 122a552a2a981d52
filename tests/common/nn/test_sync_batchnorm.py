from unittest import mock

import torch

from common.nn.sync_batchnorm import CpuSyncBatchNorm


def test_an_empty_batch_leaves_statistics_and_gradients_sound():
    layer = CpuSyncBatchNorm(3)
    alone = {"is_initialized": lambda: True, "all_reduce": lambda tensor: None}
    with mock.patch.multiple(torch.distributed, **alone):
        layer(torch.zeros(0, 3, 4)).sum().backward()
    assert layer.running_mean.tolist() == layer.weight.grad.tolist() == [0, 0, 0]
    assert layer.running_var.tolist() == [1, 1, 1]
