import pytest
import torch
import torch.nn.functional as F

from common.nn.pooling import pool_stem


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_is_max_pooling_in_value_and_gradient(layout, dtype):
    maps = torch.randn(2, 3, 9, 12, dtype=dtype).contiguous(memory_format=layout).requires_grad_()
    found, expected, gradient = (
        pool_stem(maps),
        F.max_pool2d(maps, 3, 2, 1),
        torch.randn(2, 3, 5, 6, dtype=dtype),
    )
    assert torch.equal(found, expected)
    assert torch.equal(
        *(torch.autograd.grad(pooled, maps, gradient)[0] for pooled in (found, expected))
    )
