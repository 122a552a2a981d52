import pytest
import torch

from common.nn.dropout import Dropout


def test_it_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    values = torch.ones(301, 333, requires_grad=True)
    thinned = Dropout(0.1)(values)
    assert thinned.unique().tolist() == pytest.approx([0, 1 / 0.9], rel=1e-4)
    assert (thinned == 0).float().mean().item() == pytest.approx(0.1, abs=0.003)
    assert torch.equal(torch.autograd.grad(thinned.sum(), values)[0], thinned)
    assert Dropout(0.1).eval()(values) is values


def test_masks_follow_the_global_seed():
    layer, values = Dropout(0.5), torch.ones(100)
    torch.manual_seed(1)
    first, second = layer(values), layer(values)
    torch.manual_seed(1)
    assert torch.equal(layer(values), first) and not torch.equal(first, second)
