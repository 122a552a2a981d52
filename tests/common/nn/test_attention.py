import pytest
import torch
from torch import nn

from common.nn.attention import Attention, split_stacked_projections
from common.nn.cpu import attention
from common.nn.cpu.attention import BlockedAttention


def test_equals_torch_with_a_key_mask():
    torch.manual_seed(0)
    theirs, ours = nn.MultiheadAttention(16, 4, batch_first=True), Attention(16, 4)
    stacked = {f"a.{name}": tensor for name, tensor in theirs.state_dict().items()}
    nn.ModuleDict({"a": ours}).load_state_dict(split_stacked_projections(stacked))
    q, k, v = torch.randn(3, 2, 5, 16)
    real = torch.tensor([[True] * 5, [True] * 2 + [False] * 3])
    torch.testing.assert_close(ours(q, k, v, real), theirs(q, k, v, key_padding_mask=~real)[0])
    torch.testing.assert_close(
        ours.probabilities(q, k, real), theirs(q, k, v, key_padding_mask=~real)[1]
    )


@pytest.mark.parametrize("dropout", [0.0, 1e-9], ids=["fused", "blocked"])
def test_keys_may_be_wider_than_values(dropout):
    torch.manual_seed(0)
    layer, (q, k), v = (
        Attention(8, 2, dropout),
        torch.randn(2, 1, 2, 5, 12),
        torch.randn(1, 2, 5, 4),
    )
    mixed = (q @ k.mT / 12**0.5).softmax(-1) @ v
    torch.testing.assert_close(
        layer.attend(q, k, v, None), layer.output(mixed.transpose(1, 2).flatten(2))
    )


@pytest.mark.parametrize("block", [50, 1 << 19])
def test_blocked_dropout_equals_the_plain_formula(block, monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK_ELEMENTS", block)
    torch.manual_seed(0)
    q, k, v = (
        torch.randn(1, 3, length, 4, dtype=torch.double, requires_grad=True)
        for length in (70, 9, 9)
    )
    # With the identity as values, the output is the matrix of probabilities, which shows the mask.
    kept = (
        BlockedAttention.apply(q, k, torch.eye(9, dtype=torch.double).expand(1, 3, 9, 9), 0.25, 7)
        > 0
    )
    assert kept.double().mean().item() == pytest.approx(0.75, abs=0.03)
    found, expected = (
        BlockedAttention.apply(q, k, v, 0.25, 7),
        ((q @ k.mT / 2).softmax(-1) * kept / 0.75) @ v,
    )
    torch.testing.assert_close(found, expected)
    upstream = torch.randn_like(found)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, (q, k, v), upstream) for output in (found, expected))
    )


def test_the_masks_of_different_blocks_are_unrelated():
    q, k, v = (
        torch.zeros(1, 2, 8192, 4),
        torch.zeros(1, 2, 256, 4),
        torch.eye(256).expand(1, 2, 256, 256),
    )
    kept = (BlockedAttention.apply(q, k, v, 0.1, 3) > 0).float()
    assert kept.mean().item() == pytest.approx(0.9, abs=0.001)
    blocks = kept[0].unflatten(1, (8, -1)).transpose(0, 1).flatten(1)
    assert (
        torch.corrcoef(blocks) - torch.eye(8)
    ).abs().max() < 0.006  # four deviations of independent masks


def test_dropout_follows_the_global_seed():
    layer, x = Attention(8, 2, dropout=0.5), torch.randn(1, 6, 8)
    torch.manual_seed(1)
    first, second = layer(x, x, x), layer(x, x, x)
    torch.manual_seed(1)
    assert torch.equal(layer(x, x, x), first) and not torch.equal(first, second)
