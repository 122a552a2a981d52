import copy

import torch
from torch import nn

from common.nn.dropout import Dropout
from common.nn.recompute import recompute_blocks


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(8, 64), nn.BatchNorm1d(64), nn.GELU(), Dropout(0.3), nn.Linear(64, 8)
        )

    def forward(self, values):
        return values + self.layers(values)


def step(model):
    """Return the gradients, and the number of values that were kept for the backward pass."""
    torch.manual_seed(0)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.numel()) or t, lambda t: t
    ):
        loss = model(torch.randn(50, 8)).square().sum()
    return torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad]), sum(kept)


def test_it_keeps_less_and_changes_neither_gradients_nor_statistics():
    plain = nn.Sequential(
        Block().requires_grad_(False), nn.Sequential(Block(), Block()), nn.Linear(8, 8)
    )
    recomputing = copy.deepcopy(plain)
    assert recompute_blocks(recomputing) == 2
    (found, few), (expected, many) = step(recomputing), step(plain)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    torch.testing.assert_close(recomputing.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert few < many / 10
