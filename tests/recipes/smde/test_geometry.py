"""Warps, losses and metrics against their plain formulas, in value and in gradient."""

import math

import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch.autograd import gradcheck

from recipes.smde import geometry, metrics
from recipes.smde.convolution import Conv3x3
from recipes.smde.loss import ColourError, edge_smoothness

K = torch.tensor([[[9.0, 0, 4.2], [0, 8, 2.7], [0, 0, 1]]], dtype=torch.float64)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64)


def plain_colour_error(x, y):
    def mean(values):
        return F.avg_pool2d(F.pad(values, (1, 1, 1, 1), mode="reflect"), 3, 1)

    mx, my = mean(x), mean(y)
    spread = mean(x * x) - mx**2 + mean(y * y) - my**2 + 9e-4
    ssim = (
        (2 * mx * my + 1e-4)
        * (2 * (mean(x * y) - mx * my) + 9e-4)
        / (mx**2 + my**2 + 1e-4)
        / spread
    )
    return (0.85 * ((1 - ssim) / 2).clamp(0, 1) + 0.15 * (x - y).abs()).mean(1, keepdim=True)


def plain_warp(source, intrinsics, motion, depth):
    height, width = depth.shape[-2:]
    points = (
        intrinsics.inverse()
        @ geometry.pixel_grid(height, width, depth).flatten(1)
        * depth.flatten(2)
    )
    u, v, z = (
        (intrinsics @ (motion[..., :3] @ points + motion[..., 3:]))
        .unflatten(2, (height, width))
        .unbind(1)
    )
    grid = torch.stack([u / (z + 1e-7) / (width - 1), v / (z + 1e-7) / (height - 1)], -1) * 2 - 1
    return F.grid_sample(source, grid, padding_mode="border", align_corners=True)


def plain_shift(values, shift, padding="border"):
    height, width = values.shape[-2:]
    x, y, _ = geometry.pixel_grid(height, width, values)
    grid = torch.stack([(x + shift) / (width - 1), y / (height - 1)], -1) * 2 - 1
    return F.grid_sample(
        values, grid.expand(len(values), -1, -1, -1), padding_mode=padding, align_corners=True
    )


def assert_same_with_gradients(found, expected, inputs, **tolerance):
    weights = torch.rand_like(expected)
    both = [
        (value, torch.autograd.grad(value, inputs, weights.to(value)))
        for value in (found, expected)
    ]
    torch.testing.assert_close(*both, **tolerance)


@pytest.mark.parametrize("size", [(2, 2), (3, 7), (6, 9)])
def test_colour_error(size):
    image, target = rand(2, 3, *size).requires_grad_(), rand(2, 3, *size)
    assert_same_with_gradients(ColourError(target)(image), plain_colour_error(image, target), image)
    assert gradcheck(ColourError(target), image, fast_mode=True)


@pytest.mark.parametrize("invert", [False, True])
def test_warping_by_depth_and_motion(invert):
    source, depth, vector = (
        rand(1, 3, 6, 9),
        (2 + rand(1, 1, 6, 9)).requires_grad_(),
        (rand(1, 6) / 9).requires_grad_(),
    )

    def warp(depth, vector):
        return geometry.Warp(source, K, geometry.rigid_motion(vector, invert))(depth)

    expected = plain_warp(source, K, geometry.rigid_motion(vector, invert), depth)
    assert_same_with_gradients(warp(depth, vector), expected, (depth, vector), rtol=1e-5, atol=1e-5)
    assert gradcheck(warp, (depth, vector))


def test_rotation_vectors_and_their_inverse():
    vector = rand(4, 6) - 0.5
    forth, back = geometry.rigid_motion(vector), geometry.rigid_motion(vector, invert=True)
    rotations = torch.from_numpy(Rotation.from_rotvec(vector[:, :3].numpy()).as_matrix())
    torch.testing.assert_close(forth[..., :3], rotations, rtol=0, atol=1e-6)
    torch.testing.assert_close(back[..., :3] @ forth[..., 3:], -back[..., 3:])
    still = torch.zeros(1, 6, requires_grad=True)
    assert torch.autograd.grad(geometry.rigid_motion(still).sum(), still)[0].isfinite().all()


@pytest.mark.parametrize("over_all_pixels", [False, True])
def test_the_gradient_of_smoothness(over_all_pixels):
    image = rand(1, 3, 4, 5)
    assert gradcheck(
        lambda values: edge_smoothness(values, image, over_all_pixels),
        rand(1, 1, 4, 5).requires_grad_(),
    )


def test_shifting_rows_by_a_map():
    image, shift = rand(1, 3, 4, 9), (8 * rand(1, 1, 4, 9) - 4).requires_grad_()
    assert_same_with_gradients(
        geometry.shift_rows(image, shift), plain_shift(image, shift[0, 0]), shift
    )


def test_view_synthesis():
    image, logits, shifts = (
        rand(1, 3, 4, 9),
        rand(1, 4, 4, 9).requires_grad_(),
        [-20.0, -1.25, 0.5, 3.0],
    )
    weights = torch.cat(
        [plain_shift(logits[:, n : n + 1], s, "zeros") for n, s in enumerate(shifts)], 1
    ).softmax(1)
    expected = sum(weights[:, n : n + 1] * plain_shift(image, s) for n, s in enumerate(shifts))
    assert_same_with_gradients(
        geometry.synthesise(image, logits, torch.tensor([shifts]).double()), expected, logits
    )


def test_row_correlation():
    query, key = (torch.rand(2, 5, 3, 9, requires_grad=True) for _ in range(2))
    shifts = torch.tensor([-20.0, -1.25, 0, 0.5, 3, 20])
    expected = torch.stack([(query * plain_shift(key, shift)).sum(1) for shift in shifts], 1)
    assert_same_with_gradients(geometry.row_correlation(query, key, shifts), expected, (query, key))


@pytest.mark.parametrize("padding", ["reflect", "zeros"])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("size", [(2, 2), (5, 7)])
def test_the_convolution(padding, layout, size):
    layer = Conv3x3(4, 3, bias=padding == "reflect", padding=padding)
    values = torch.rand(2, 4, *size).contiguous(memory_format=layout).requires_grad_()
    assert_same_with_gradients(
        layer(values), torch.nn.Conv2d.forward(layer, values), [values, *layer.parameters()]
    )


@pytest.mark.parametrize("size", [(10, 14), (9, 14)], ids=["doubled", "odd"])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("skipped", [0, 3])
def test_the_convolution_of_an_enlarged_map(size, layout, skipped):
    layer = Conv3x3(32 + skipped, 4)
    values, skip = torch.rand(2, 32, 5, 7), torch.rand(2, skipped, *size)
    values, skip = (
        maps.contiguous(memory_format=layout).requires_grad_() for maps in (values, skip)
    )
    expected = torch.nn.Conv2d.forward(layer, torch.cat([F.interpolate(values, size), skip], 1))
    leaves = [values, *layer.parameters(), *([skip] if skipped else [])]
    assert_same_with_gradients(layer(values, size, skip if skipped else None), expected, leaves)


def test_a_near_object_hides_the_wall_to_its_left():
    disparity = torch.full((1, 1, 3, 40), 2.0)
    disparity[..., 20:30] = 8
    hidden = geometry.visibility(disparity, 3, 61, slack=0)[0, 0, 1] < 0.5
    assert hidden.nonzero().flatten().tolist() == list(range(14, 20))


def test_view_metrics():
    image = torch.rand(3, 20, 30) * 0.8
    same, brighter = metrics.view_errors(image, image), metrics.view_errors(image + 0.1, image)
    assert (same["ssim"], same["colour_rmse"]) == pytest.approx((1, 0), abs=1e-5)
    assert (brighter["psnr"], brighter["colour_rmse"]) == pytest.approx((20, 25.5))
    assert metrics.view_errors(image.flip(-1), image)["ssim"] < 0.5 < brighter["ssim"] < 1


@pytest.mark.parametrize(
    ("protocol", "abs_rel"),
    [("ddad", 1 / 3), ("vkitti2", 0), ("kitti_niantic_improved", (0.6 + 22 / 30) / 3)],
)
def test_protocols_without_a_reference_case(protocol, abs_rel):
    truth, depth = torch.tensor([[0, 10, 200, 300, 150.0]]), torch.tensor([[5, 10, 200, 300, 50.0]])
    if protocol == "kitti_niantic_improved":
        truth[0, -1] = 0
    scores = metrics.depth_errors(depth, truth, metrics.PROTOCOLS[protocol], median_scaling=False)
    assert math.isclose(scores["abs_rel"], abs_rel, abs_tol=1e-6)
