import importlib
from unittest import mock

import pytest
import torch
from torch import nn

from common.nn.convolution import Conv, plainly
from common.nn.cpu import convolution, winograd

pytestmark = pytest.mark.usefixtures("cpu_routes")


@pytest.mark.parametrize(
    ("shape", "outputs", "settings", "winograd_calls"),
    [
        ((2, 5, 9, 8), 7, {"kernel_size": 3}, 0),
        ((3, 40, 9, 8), 33, {"kernel_size": 1}, 0),
        ((3, 40, 9, 8), 33, {"kernel_size": 1, "stride": 2}, 0),
        ((2, 3, 70, 131), 32, {"kernel_size": 7, "stride": 2}, 0),
        ((2, 40, 10, 9), 33, {"kernel_size": 3, "stride": 2}, 0),
        ((2, 40, 10, 9), 33, {"kernel_size": 3, "dilation": 2}, 0),
        ((2, 8, 5, 4), 33, {"kernel_size": 3, "padding_mode": "reflect"}, 0),
        ((2, 8, 2, 3), 1, {"kernel_size": 3, "padding_mode": "reflect"}, 0),
        ((2, 32, 16, 12), 33, {"kernel_size": 3}, 1),
        ((5, 130, 9, 14), 128, {"kernel_size": 3}, 3),
        ((1, 128, 29, 34), 129, {"kernel_size": 3, "padding_mode": "reflect"}, 3),
        ((2, 128, 24, 32), 128, {"kernel_size": 3, "bias": False}, 3),
    ],
)
def test_every_route_is_the_plain_convolution(
    shape, outputs, settings, winograd_calls, monkeypatch
):
    torch.manual_seed(0)
    # Several images to a part, and several parts to an image.
    monkeypatch.setattr(winograd, "_TILES", 30)
    monkeypatch.setattr(convolution, "_PATCH_ELEMENTS", 1)
    spy = mock.Mock(wraps=winograd, parts=winograd.parts)
    monkeypatch.setattr(convolution, "winograd", spy)
    layer = Conv(
        shape[1],
        outputs,
        padding=settings["kernel_size"] // 2 * settings.get("dilation", 1),
        **settings,
    )
    maps = torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()
    found, expected = layer(maps).mul_(2), nn.Conv2d.forward(layer, maps).mul_(2)
    assert found.is_contiguous(memory_format=torch.channels_last)
    gradient, leaves = torch.randn_like(found), [maps, *layer.parameters()]
    results = (
        [output, *torch.autograd.grad(output, leaves, gradient)] for output in (found, expected)
    )
    for ours, plain in zip(*results, strict=True):
        torch.testing.assert_close(
            ours, plain, rtol=0, atol=2e-5 * float(plain.detach().abs().max())
        )
    assert len(spy.method_calls) == winograd_calls


def test_plainly_takes_no_shortcut():
    layer, maps = Conv(128, 128, 3, padding=1), torch.randn(1, 16, 16, 128).permute(0, 3, 1, 2)
    with plainly():
        assert torch.equal(layer(maps), nn.Conv2d.forward(layer, maps))
    assert not torch.equal(layer(maps), nn.Conv2d.forward(layer, maps))


@pytest.mark.parametrize(
    ("capability", "routed"), [("AVX2", True), ("AVX512", False), ("DEFAULT", False)]
)
def test_the_routes_are_taken_only_on_the_kind_of_cpu_where_they_win(capability, routed):
    with mock.patch.object(torch.backends.cpu, "get_cpu_capability", lambda: capability):
        importlib.reload(convolution)
    layer, maps = Conv(128, 128, 3, padding=1), torch.randn(1, 16, 16, 128).permute(0, 3, 1, 2)
    assert torch.equal(layer(maps), nn.Conv2d.forward(layer, maps)) != routed
