import pytest
import torch
from torchvision.transforms import ColorJitter

from common import colour


@pytest.fixture(params=["one by one", "all at once"])
def jitter(request):
    """The second is what a GPU runs."""
    if request.param == "one by one":
        return colour.jitter
    return lambda images, draws, inside=None: colour._jitter(
        images, draws, inside, range(draws.shape[1])
    )


@pytest.mark.parametrize(
    "ranges", [ColorJitter(0.4, 0.4, 0.4, 0.1), ColorJitter(0.4, 0.4, 0.4)], ids=["hue", "no hue"]
)
def test_each_picture_gets_what_torchvision_would_give_it(ranges, jitter):
    torch.manual_seed(0)
    images = torch.rand(40, 3, 6, 7)
    state = torch.get_rng_state()
    expected = torch.stack([*map(ranges, images[:-1]), images[-1]])
    torch.set_rng_state(state)
    draws = torch.stack([*(colour.draw_jitter(ranges) for _ in images[:-1]), colour.jitter_of()])
    torch.testing.assert_close(jitter(images, draws if ranges.hue else draws[:, :3]), expected)


def test_the_canvas_around_a_picture_stays_black_and_does_not_count(jitter):
    picture, draws = torch.rand(1, 3, 4, 5), colour.jitter_of([("contrast", 0.5)])[None]
    canvas, inside = (
        torch.nn.functional.pad(part, [2] * 4) for part in (picture, torch.ones(1, 1, 4, 5))
    )
    expected = torch.nn.functional.pad(jitter(picture, draws), [2] * 4)
    torch.testing.assert_close(jitter(canvas, draws, inside.bool()), expected)


def test_off_the_cpu_no_draw_is_read():
    images = torch.empty(2, 3, 4, 5, device="meta")
    assert colour.jitter(images, torch.empty(2, 7, 3, device="meta")).shape == images.shape
