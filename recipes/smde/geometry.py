"""Moving pixels between views, in float32: half precision cannot tell adjacent columns apart."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def pixel_grid(height: int, width: int, like: Tensor) -> Tensor:
    """Return [3, H, W]: each pixel's (column, row, 1)."""
    rows, columns = (
        torch.arange(side, dtype=like.dtype, device=like.device) for side in (height, width)
    )
    x, y = torch.meshgrid(columns, rows, indexing="xy")
    return torch.stack([x, y, torch.ones_like(x)])


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for a short inner side. A GPU's TF32 would move pixels by a third of one."""
    return functools.reduce(
        torch.add, (left[..., k, None] * right[..., None, k, :] for k in range(left.shape[-1]))
    )


def rigid_motion(vector: Tensor, invert: bool = False) -> Tensor:
    """[B, 6], a rotation vector and a translation -> [B, 3, 4]."""
    rotation, translation = vector[:, :3], vector[:, 3:, None]
    angle = torch.linalg.vector_norm(rotation, dim=1)[:, None, None]
    axis = rotation[..., None] / (angle + 1e-7)
    identity = torch.eye(3, dtype=vector.dtype, device=vector.device).expand(len(vector), 3, 3)
    cross = torch.linalg.cross(axis.expand_as(identity), identity, dim=1)
    matrix = angle.cos() * identity + angle.sin() * cross + (1 - angle.cos()) * axis * axis.mT
    if invert:
        return torch.cat([matrix.mT, -_product(matrix.mT, translation)], 2)
    return torch.cat([matrix, translation], 2)


def sideways_motion(distance: Tensor) -> Tensor:
    """[B] -> [B, 3, 4]: the step from one camera of a rectified pair to the other."""
    return rigid_motion(F.pad(distance[:, None], (3, 2)))


class Warp:
    """Rebuilds the target view from a source image, with all but the depth worked out once."""

    def __init__(
        self, source: Tensor, intrinsics: Tensor, motion: Tensor, epsilon: float = 1e-7
    ) -> None:
        """Take source [B, C, H, W], K [B, 3, 3] in pixels, and motion [B, 3, 4] to the source."""
        self.source, self.epsilon = source, epsilon
        height, width = source.shape[-2:]

        # The projection into the source, in the -1 to 1 of `grid_sample`.
        x, y, z = intrinsics.unbind(1)
        to_grid = torch.stack([x * (2 / (width - 1)) - z, y * (2 / (height - 1)) - z, z], 1)
        project = _product(to_grid, motion)

        # `inv` would wait for the device, to look for errors.
        inverse = torch.linalg.inv_ex(intrinsics).inverse
        pixels = pixel_grid(height, width, source).flatten(1)
        rays = _product(_product(project[..., :3], inverse), pixels)
        self.rays = rays.unflatten(2, (-1, width))
        self.origin = project[..., 3:, None]

    def grid(self, depth: Tensor) -> Tensor:
        """The target's depth [B, 1, H, W] -> its places [B, H, W, 2] in the source, in -1 to 1."""
        plane, z = torch.addcmul(self.origin, self.rays, depth).split([2, 1], 1)
        return (plane / (z + self.epsilon)).permute(0, 2, 3, 1)

    def __call__(self, depth: Tensor, aligned: bool = True) -> Tensor:
        """The target's depth [B, 1, H, W] -> [B, C, H, W]. Unaligned, it is half a pixel off."""
        grid = self.grid(depth)
        return F.grid_sample(self.source, grid, padding_mode="border", align_corners=aligned)


def move(features: Tensor, offsets: Tensor) -> Tensor:
    """Sample [B, C, H, W] at (x, y) + offsets [B, 2, H, W], with zeros outside."""
    height, width = features.shape[-2:]
    offsets = offsets.float()
    x, y = (offsets + pixel_grid(height, width, offsets)[:2]).unbind(1)
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)
    return F.grid_sample(features.float(), grid, align_corners=False)


def shift_rows(values: Tensor, shift: Tensor, zero_outside: bool = False) -> Tensor:
    """Return values(x + shift), interpolated. [B, C or 1, H, W] and `shift` are broadcast."""
    width = values.shape[-1]
    position = torch.arange(width, device=shift.device) + shift
    before = position.detach().floor()
    shape = torch.broadcast_shapes(values.shape, position.shape)
    result = []
    for column, weight in ((before, before + 1 - position), (before + 1, position - before)):
        if zero_outside:
            weight = weight * ((column >= 0) & (column < width))
        index = column.long().clamp(0, width - 1)
        result.append((values.expand(shape).gather(-1, index.expand(shape)), weight))
    return torch.addcmul(result[0][0] * result[0][1], *result[1])


def synthesise(image: Tensor, logits: Tensor, shifts: Tensor) -> Tensor:
    """Return the other view of image [B, 3, H, W], from logits [B, N, H, W] over shifts [B, N]."""
    return blend_shifted(image, synthesis_weights(logits, shifts), shifts)


def synthesis_weights(logits: Tensor, shifts: Tensor) -> Tensor:
    """Logits [B, N, H, W] over shifts [B, N] -> the other view's distribution [B, N, H, W]."""
    return shift_rows(logits, shifts[..., None, None], zero_outside=True).softmax(1)


def coverage(distribution: Tensor, shifts: Tensor) -> Tensor:
    """Return how much of a distribution [B, N, H, W] over shifts [B, N] lands on each pixel.

    The result [B, 1, H, W] is near 0 where the distribution's own view cannot see the pixel.
    """
    moved = shift_rows(distribution.detach(), shifts[..., None, None], zero_outside=True)
    return moved.sum(1, keepdim=True)


def blend_shifted(image: Tensor, weights: Tensor, shifts: Tensor) -> Tensor:
    """Return the mean of image [B, 3, H, W] at shifts [B, N], by weights [B, N, H, W]."""
    shifts = shifts[..., None, None]

    def blend(weights: Tensor, channel: Tensor) -> Tensor:
        return (weights * shift_rows(channel, shifts)).sum(1)

    # Shifting again in the backward pass is cheaper than keeping N copies of the picture.
    channels = [
        checkpoint(blend, weights, c, use_reentrant=False, preserve_rng_state=False)
        for c in image.split(1, 1)
    ]
    return torch.stack(channels, 1)


def row_correlation(query: Tensor, key: Tensor, shifts: Tensor) -> Tensor:
    """Two of [B, C, H, W] -> [B, N, H, W]: query(x) . key(x + shift), with row ends repeated."""
    width = query.shape[-1]
    position = (torch.arange(width, device=shifts.device)[:, None] + shifts).clamp(0, width - 1)
    before = position.floor().clamp(max=width - 2)

    # Interpolation is linear, so it can follow one product of whole rows instead of making N copies
    # of the keys.
    def sample(query: Tensor, key: Tensor) -> Tensor:
        products = query.permute(0, 2, 3, 1) @ key.permute(0, 2, 1, 3)
        columns = torch.cat([before, before + 1], 1).long().expand(*products.shape[:2], -1, -1)
        first, second = products.gather(-1, columns).float().chunk(2, -1)
        return first.lerp(second, position - before).permute(0, 3, 1, 2)

    scores: Tensor = checkpoint(sample, query, key, use_reentrant=False, preserve_rng_state=False)
    return scores


def in_view(shift: Tensor) -> Tensor:
    """[B, 1, H, W] -> whether x + shift is inside the row."""
    position = torch.arange(shift.shape[-1], device=shift.device) + shift
    return (position >= 0) & (position <= shift.shape[-1] - 1)


def visibility(disparity: Tensor, first: int, last: int, slack: int) -> Tensor:
    """A left disparity [B, 1, H, W] -> 0 to 1.

    It is near 0 where a pixel `first` to `last` columns further right hides this one.
    """
    width = disparity.shape[-1]
    padded = F.pad(disparity.detach(), (0, last, 1, 1), mode="replicate")
    rows = (padded[..., :-2, :] + padded[..., 1:-1, :] + padded[..., 2:, :]) / 3
    own = (rows[..., :width] + rows[..., 1 : width + 1]) / 2 - slack
    steps = torch.arange(first, last + 1, device=disparity.device)[:, None]
    further = rows[..., first:].unfold(-1, width, 1)
    return (own[..., None, :] + steps).sub_(further).abs_().amin(-2).clamp_(max=1)


def back_project(depth: Tensor, intrinsics: Tensor) -> Tensor:
    """Depth [H, W] and K [3, 3] -> points [3, H, W]: x right, y down, z forward."""
    pixels = pixel_grid(depth.shape[0], depth.shape[1], depth).flatten(1)
    rays = _product(intrinsics.to(depth).inverse(), pixels)
    return rays.view(3, *depth.shape) * depth
