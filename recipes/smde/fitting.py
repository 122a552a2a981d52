"""The scale and shift that turn relative inverse depth into metres, searched on a few samples."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .geometry import in_view, shift_rows
from .loss import ColourError
from .stages import Batch

Cost = Callable[[Tensor], Tensor]  # of relative inverse depth times a scale, in 1 / metres

_SIZE = 96, 320  # at which pairs are compared
_DISPARITIES = 97  # in steps of half a pixel at that size


def fit_to_measurements(relative: Tensor, measured: Tensor) -> tuple[float, float]:
    """Return the scale and shift for `relative` [N, 1, H, W], whose mean is 1.

    Inverse depth is then scale * (relative + shift). `measured` is in metres, and 0 if unknown.
    """
    known = measured > 0
    relative, measured = relative[known], measured[known]

    def cost(inverse: Tensor) -> Tensor:
        return (inverse * measured).clamp(min=1e-3).log().abs().mean()

    return _search(relative, cost, 1 / float(measured.median()))


def fit_to_pairs(relative: Tensor, batch: Batch) -> tuple[float, float]:
    """Return the scale and shift with which each image's other view rebuilds it best."""
    zoom = _SIZE[1] / relative.shape[-1]
    relative, image, other = (
        F.interpolate(maps, _SIZE, mode="bilinear", antialias=True)
        for maps in (relative, batch["image"], batch["other"])
    )
    per_inverse = (zoom * batch["intrinsics"][:, 0, 0] * batch["baseline"]).view(-1, 1, 1, 1)
    direction = per_inverse.sign()

    # Each disparity's error is worked out once, and the search interpolates between them.
    error_of = ColourError(image)
    errors = torch.cat(
        [error_of(shift_rows(other, direction * step / 2)) for step in range(_DISPARITIES)], 1
    )

    def cost(inverse: Tensor) -> Tensor:
        steps = (2 * per_inverse.abs() * inverse).clamp(0, _DISPARITIES - 1.001)
        below = steps.long()
        error = errors.gather(1, below).lerp(errors.gather(1, below + 1), steps - below)
        return error[in_view(direction * steps / 2)].mean()

    usual_disparity = 6
    return _search(relative, cost, usual_disparity / float(per_inverse.abs().mean()))


def _search(relative: Tensor, cost: Cost, guess: float) -> tuple[float, float]:
    """Search a grid, and ever finer ones around its best point: gradients would stop too soon."""
    mean, shift = guess, 0.1
    for reach in (1, 1 / 4, 1 / 16, 1 / 64):
        # The mean inverse depth stays put as the shift varies, so the two hardly interact.
        means = mean * torch.linspace(-2 * reach, 2 * reach, 15).exp()
        shifts = shift + torch.linspace(-0.5 * reach, 0.5 * reach, 9)
        grid = torch.cartesian_prod(means, shifts).tolist()
        mean, shift = min(grid, key=lambda at: cost(at[0] * (relative + at[1]) / (1 + at[1])))
    return mean / (1 + shift), shift
