import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from common.nn.recompute import recompute_blocks
from recipes.comma.head import AttentionHead
from recipes.comma.metrics import ranks
from recipes.comma.s3d import S3d, Stem, Unit, max_pool


def plain_score(head, regions, words):
    """One pair, as the paper writes it."""

    def self_attention(layer, x):
        query, key, value = F.linear(x, layer.input_weight, layer.input_bias).chunk(3, -1)
        return F.linear(
            F.scaled_dot_product_attention(query, key, value),
            layer.output_weight,
            layer.output_bias,
        )

    def cross(video, text):
        return F.scaled_dot_product_attention(video, text, text), F.scaled_dot_product_attention(
            text, video, video
        )

    video, text = cross(head.video(regions), head.text(words))
    video, text = (
        video + self_attention(head.video_attention, video),
        text + self_attention(head.text_attention, text),
    )
    more_video, more_text = cross(video, text)
    return (video + more_video).mean(0) @ (text + more_text).mean(0)


def test_blocks_and_recomputation_give_the_plain_formulas_scores_and_gradients():
    torch.manual_seed(0)
    head = AttentionHead(5, 6, 8).double()
    for parameter in head.parameters():
        nn.init.normal_(parameter, std=0.4)
    regions, words = torch.randn(34, 4, 5).double(), torch.randn(35, 7, 6).double()
    mask = torch.arange(7) < torch.randint(1, 8, (35, 1))
    kept = []
    codes = head(regions, words, mask)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        scores = head.score(*codes, mask)
    assert all(len(shape) < 4 for shape in kept)  # nothing of any pair waits for the backward pass
    pairs = [(i, j) for i in (0, 15, 16, 33) for j in range(0, 35, 3)]
    found = torch.stack([scores[pair] for pair in pairs])
    expected = torch.stack([plain_score(head, regions[i], words[j, mask[j]]) for i, j in pairs])
    torch.testing.assert_close(found, expected)
    gradients = (
        torch.autograd.grad(values.square().sum(), list(head.parameters()))
        for values in (found, expected)
    )
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("kind", ["space", "time", "plain stem", "space-to-depth stem"])
def test_units_train_as_3d_convolutions_with_batch_norm(kind):
    torch.manual_seed(0)
    x = torch.rand(2, 4, 10, 12, 3)
    video, stride = x.permute(0, 4, 1, 2, 3), 1
    if kind == "space-to-depth stem":
        unit, padding = Stem(True), (1, 2, 2)
        video = torch.cat(
            [video[:, :, t::2, h::2, w::2] for t in (0, 1) for h in (0, 1) for w in (0, 1)], 1
        )
    elif kind == "plain stem":
        unit, padding, stride = Stem(False), (1, 3, 3), 2
    else:
        unit, padding = (
            (Unit(3, 64, (1, 3, 3)), (0, 1, 1))
            if kind == "space"
            else (Unit(3, 64, (3, 1, 1)), (1, 0, 0))
        )
    norm = nn.BatchNorm3d(64)
    norm.weight, norm.bias = (nn.init.uniform_(parameter) for parameter in (unit.scale, unit.shift))
    for training in (True, False):
        expected = (
            norm.train(training)(F.conv3d(video, unit.weight, None, stride, padding))
            .relu()
            .permute(0, 2, 3, 4, 1)
        )
        expected = expected[:, 1:, 1:, 1:] if kind == "space-to-depth stem" else expected
        torch.testing.assert_close(unit.train(training)(x), expected, atol=1e-4, rtol=1e-4)


def test_activation_checkpointing_changes_no_gradient_or_statistic_of_s3d():
    torch.manual_seed(0)
    plain, video = S3d(space_to_depth=True), torch.rand(2, 8, 64, 64, 3)
    recomputing = copy.deepcopy(plain)
    assert recompute_blocks(recomputing)
    for model in (plain, recomputing):
        model(video).square().mean().backward()
    found, expected = (
        [parameter.grad for parameter in model.parameters()] for model in (recomputing, plain)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    torch.testing.assert_close(recomputing.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kernel", "stride"), [((1, 3, 3), (1, 2, 2)), ((3,) * 3, (1,) * 3), ((2,) * 3, (2,) * 3)]
)
@pytest.mark.parametrize("size", [(1, 1, 2), (3, 6, 7)])
def test_both_ways_of_pooling_agree(kernel, stride, size):
    x = torch.rand(2, *size, 3, generator=torch.Generator().manual_seed(0))
    pooled = max_pool(x, kernel, stride)
    assert pooled.shape[1:4] == tuple(
        -(-side // step) for side, step in zip(size, stride, strict=True)
    )
    assert torch.equal(pooled, max_pool(x.requires_grad_(), kernel, stride))


def test_ties_and_nan_count_against_a_query():
    scores = torch.tensor([[1, 1, 1], [0, 2, 1], [3, 0, torch.nan]]).numpy()
    assert ranks(scores, [0, 1, 2]).tolist() == [3, 1, 3]
