"""Scores of one picture, and the protocols that say which of its pixels count."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import UserError

HIGHER_IS_BETTER = frozenset({"a1", "a2", "a3", "psnr", "ssim", "psnr_ssim"})
DEPTH_METRICS = ("abs_rel", "sq_rel", "rmse", "rmse_log", "a1", "a2", "a3")
VIEW_METRICS = ("colour_rmse", "psnr", "ssim", "psnr_ssim")


def _garg_crop(height: int, width: int) -> tuple[slice, slice]:
    rows = 0.40810811 * height, 0.99189189 * height
    columns = 0.03594771 * width, 0.96405229 * width
    return slice(*map(int, rows)), slice(*map(int, columns))


@dataclass(frozen=True)
class Protocol:
    valid: tuple[float, float] = (0, math.inf)  # truth strictly between these counts
    clamp: tuple[float, float] = (0, math.inf)  # for the prediction
    crop: Callable[[int, int], tuple[slice, slice]] | None = None
    cap_truth: bool = False
    niantic: bool = False  # resize inverse depth, and average the two middle values in a median
    nearest: bool = False
    always_scaled: bool = False
    extra: str = ""


PROTOCOLS = {
    "plain": Protocol(),
    "kitti": Protocol(clamp=(0, 80), crop=_garg_crop, cap_truth=True),
    "kitti_niantic": Protocol((1e-3, 80), (1e-3, 80), _garg_crop, niantic=True),
    "kitti_niantic_improved": Protocol(clamp=(1e-3, 80), niantic=True),
    "kitti2015": Protocol((0, 80), (0, 80)),
    "cityscapes": Protocol(
        (0, 80), (0, 80), lambda height, width: (slice(256, 768), slice(192, 1856))
    ),
    "nyu": Protocol(clamp=(0.1, 10), always_scaled=True, extra="log10"),
    "make3d": Protocol((0, 70), (1e-3, 70), nearest=True, always_scaled=True, extra="rmse_log10"),
    "ddad": Protocol((0, 200), (0, 200)),
    "vkitti2": Protocol((0, 100), (0, 100)),
    "middlebury": Protocol(),
}


def resize(values: Tensor, size: tuple[int, ...], nearest: bool = False) -> Tensor:
    """[h, w] -> [H, W]."""
    return F.interpolate(values[None, None], size, mode="nearest" if nearest else "bilinear")[0, 0]


def valid_pixels(truth: Tensor, protocol: Protocol) -> Tensor:
    valid = (truth > protocol.valid[0]) & (truth < protocol.valid[1])
    if protocol.crop:
        inside = torch.zeros_like(valid)
        inside[protocol.crop(*truth.shape)] = True
        valid &= inside
    if not valid.any():
        raise UserError("its ground truth has no measured pixel where the protocol looks")
    return valid


def depth_errors(
    depth: Tensor, truth: Tensor, protocol: Protocol, median_scaling: bool
) -> dict[str, float]:
    """Score depth [h, w] against ground truth [H, W]. `scale` is the ratio of their medians."""
    # The CPU has float64 everywhere, and no waits for each score.
    depth, truth = depth.cpu(), truth.cpu()
    valid = valid_pixels(truth, protocol)
    if protocol.niantic:
        depth = 1 / resize(1 / depth, truth.shape)
    else:
        depth = resize(depth, truth.shape, protocol.nearest)
    p, g = depth[valid], truth[valid]

    def median(values: Tensor) -> Tensor:
        return (values.median() - (-values).median()) / 2 if protocol.niantic else values.median()

    scale = median(g) / median(p)
    p = (p * scale if median_scaling else p).clamp(*protocol.clamp).double()
    g = (g.clamp(max=protocol.clamp[1]) if protocol.cap_truth else g).double()
    error, log_ratio, ratio = p - g, (p / g).log(), torch.maximum(p / g, g / p)
    scores = {
        "abs_rel": (error.abs() / g).mean(),
        "sq_rel": (error.square() / g).mean(),
        "rmse": error.square().mean().sqrt(),
        "rmse_log": log_ratio.square().mean().sqrt(),
        **{f"a{power}": (ratio < 1.25**power).double().mean() for power in (1, 2, 3)},
    }
    if protocol.extra:  # what Make3D's tables call log10 is a root mean square
        natural = log_ratio.abs().mean() if protocol.extra == "log10" else scores["rmse_log"]
        scores[protocol.extra] = natural / math.log(10)
    return {name: float(value) for name, value in (scores | {"scale": scale}).items()}


def disparity_errors(disparity: Tensor, truth: Tensor) -> dict[str, float]:
    """Score [h, w] against [H, W], each in pixels of its own width. `d1` is a fraction."""
    valid = valid_pixels(truth, Protocol())
    enlarged = resize(disparity, truth.shape) * (truth.shape[1] / disparity.shape[1])
    error = (enlarged - truth)[valid].abs()
    outliers = (error > 3) & (error > 0.05 * truth[valid])
    return {"epe": float(error.mean()), "d1": float(outliers.float().mean())}


def view_errors(image: Tensor, target: Tensor) -> dict[str, float]:
    """Score a synthesised view against the real one, both [3, H, W] from 0 to 1."""
    # On a GPU, TF32 and autocast would round these convolutions enough to move SSIM.
    x, y = image.clamp(0, 1).cpu(), target.cpu()
    bell = (-(torch.arange(-5, 6) ** 2) / (2 * 1.5**2)).softmax(0)
    moments = torch.cat([x, y, x * x, y * y, x * y])[:, None]
    moments = F.conv2d(moments, bell.view(1, 1, 1, 11), padding=(0, 5))
    moments = F.conv2d(moments, bell.view(1, 1, 11, 1), padding=(5, 0))

    mx, my, xx, yy, xy = moments.chunk(5)
    numerator = (2 * mx * my + 1e-4) * (2 * (xy - mx * my) + 9e-4)
    ssim = numerator / (mx**2 + my**2 + 1e-4) / (xx - mx**2 + yy - my**2 + 9e-4)
    rmse = float((x - y).square().mean().sqrt())
    return {
        "colour_rmse": 255 * rmse,
        "psnr": -20 * math.log10(max(rmse, 1e-6)),
        "ssim": float(ssim.mean()),
    }


def with_combined(means: dict[str, float]) -> dict[str, float]:
    """Add geometric means, which improve when the sum of their parts' relative changes does."""
    combined = {}
    if "abs_rel" in means:
        parts = [
            max(means[name], 1e-9) ** (-1 if name in HIGHER_IS_BETTER else 1)
            for name in DEPTH_METRICS
        ]
        combined["depth_score"] = math.prod(parts) ** (1 / len(parts))
    if "psnr" in means:
        combined["psnr_ssim"] = math.sqrt(max(0, means["psnr"] * means["ssim"]))
    return means | combined
